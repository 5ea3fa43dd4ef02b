"""Tables as text, for a terminal."""

import textwrap
from typing import Any

from .._text import safe
from .table import Columns, caveat, tables

WIDTH = 80
_TEXT = ("variant", "model", "verdict")  # the columns that are set to the left
_DISPENSABLE = ("FLOPs", "top-5 %", "top-1 %", "balanced %", "params", "ms/image", "ms/input")  # the first goes first


def aligned(table: Columns, left: tuple[str, ...] = _TEXT) -> list[str]:
    cells = [[safe(name), *map(safe, values)] for name, values in table.items()]
    padded = [
        [f"{cell:{'<' if name in left else '>'}{max(map(len, column))}}" for cell in column]
        for name, column in zip(table, cells, strict=True)
    ]
    return ["  ".join(line).rstrip() for line in zip(*padded, strict=True)]


def _fitted(table: Columns) -> list[str]:
    """In `WIDTH` columns: long names get a line of their own, and the least needed columns go."""
    (first, names), (score, scores), *rest = table.items()
    for longest in (WIDTH, 12):
        short = {first: [name if len(safe(name)) <= longest else "" for name in names]}
        short[safe(score)[:longest]] = scores  # a control character is written as four
        short |= rest
        spare = [name for name in _DISPENSABLE if name in short and name != score]
        while max(map(len, lines := aligned(short))) > WIDTH and spare and (longest < WIDTH or len(spare) > 1):
            del short[spare.pop(0)]
        if max(map(len, lines)) <= WIDTH:
            break
    rows = zip(names, short[first], lines[1:], strict=True)
    return [lines[0], *(part for name, kept, line in rows for part in [*_wrapped("" if kept else name), line])]


def _wrapped(text: str) -> list[str]:
    return textwrap.wrap(safe(text), WIDTH, break_on_hyphens=False)


def as_text(results: dict[str, Any], has_notes: bool = True) -> str:
    """The tables, the verdict and the next step. Only a command may be wider than `WIDTH`."""
    parts = [[*_wrapped(title), *_fitted(table)] for title, table in tables(results).items()]
    parts.append(_wrapped(results["headline"]) + _wrapped(caveat(results)))
    parts += [[line for note in results["notes"] for line in _wrapped(note)]] * (has_notes and bool(results["notes"]))
    parts.append(_wrapped(" ".join(results["advice"])) + [f"  {safe(line)}" for line in results.get("commands", ())])
    return "\n\n".join(map("\n".join, parts))
