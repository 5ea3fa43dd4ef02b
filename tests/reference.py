"""Writes docs/reference.md from the docstrings of the public names: `python tests/reference.py`."""

import ast
import inspect
import re
import textwrap

from examples import ROOT

import excite

PAGE = ROOT / "docs/reference.md"


def _outline(thing):
    """A function's or a layer's signature, or the fields of a record with their comments."""
    source = textwrap.dedent(inspect.getsource(thing))
    (node,) = ast.parse(source).body
    function = next((part for part in [node, *node.body] if getattr(part, "name", "") == "__init__"), node)
    if isinstance(function, ast.FunctionDef):
        for argument in ast.walk(function.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        signature = f"excite.{node.name}({ast.unparse(function.args).removeprefix('self, ')})"
        return textwrap.fill(signature, 110, subsequent_indent="    ")
    lines = source.splitlines()
    return "\n".join(lines[part.lineno - 1].strip() for part in node.body if isinstance(part, ast.AnnAssign))


def _markdown(docstring):
    def arguments(match):
        items = re.findall(r"^    (\S.*?): (.*(?:\n        .*)*)", match[1], re.MULTILINE)
        return "".join(f"- **{name}**: {' '.join(text.split())}\n" for name, text in items)

    def example(match):
        code = re.sub(r"  # doctest.*", "", textwrap.dedent(match[1]))
        return f"```pycon\n{code}```\n"

    text = re.sub(r"^Args:\n((?:    .*\n)+)", arguments, docstring + "\n", flags=re.MULTILINE)
    return re.sub(r"^Example:\n((?:    .*\n)+)", example, text, flags=re.MULTILINE).replace(
        "Returns:\n    ", "Returns: "
    )


def page():
    parts = ["# Reference\n\nEvery public name. `python tests/reference.py` makes this page from the docstrings.\n"]
    for name in sorted(excite.__all__, key=lambda name: (name[0].isupper(), name)):
        thing = getattr(excite, name)
        parts.append(f"## {name}\n\n```\n{_outline(thing)}\n```\n\n{_markdown(inspect.getdoc(thing))}")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page())
