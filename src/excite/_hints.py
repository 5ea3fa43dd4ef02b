import difflib
from collections.abc import Collection


def suggest(word: str, choices: Collection[str]) -> str:
    """The end of an error message about a misspelt name."""
    near = difflib.get_close_matches(word, choices, 1, 0.7)
    return f"did you mean {near[0]}?" if near else f"choose from {' '.join(choices)}"
