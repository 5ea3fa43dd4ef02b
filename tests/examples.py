import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def python_of(page):
    """A page's Python examples, as one program."""
    return "\n".join(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
