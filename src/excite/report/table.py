"""A study's table, in the same words on the terminal, in a notebook and in the report."""

import math
import textwrap
from collections.abc import Callable
from typing import Any, NamedTuple

from .._text import safe

type Row = dict[str, Any]
type Columns = dict[str, list[str]]

BETTER, WORSE, UNDECIDED = "better", "worse", "no detectable difference"
WIDTH = 80
_TEXT = ("variant", "model", "verdict")  # the columns that are set to the left
_DISPENSABLE = ("FLOPs", "top-5 %", "top-1 %", "balanced %", "params", "ms/image", "ms/input")  # the first goes first


class Units(NamedTuple):
    """How a study's numbers are written."""

    scale: float
    digits: int
    suffix: str

    @classmethod
    def of(cls, results: dict[str, Any]) -> "Units":
        """With two or three digits of the narrowest interval."""
        if results["metric"]["is_share"]:
            return cls(100, 2, " points")
        rows = results["variants"]
        sizes = [row["interval"][1] - row["interval"][0] for row in rows if row["interval"]]
        size = min(sizes or [abs(row["score"]) / 100 for row in rows if row["score"]] or [1])
        return cls(1, max(0, 2 - math.floor(math.log10(size))), "")

    def number(self, value: float | None, sign: str = "") -> str:
        if value is None:
            return "–"
        text = f"{self.scale * value:{sign}.{self.digits}f}"
        return text if len(text) <= 11 else f"{self.scale * value:{sign}.3e}"

    def amount(self, value: float) -> str:
        return self.number(value) + self.suffix

    def change(self, value: float) -> str:
        return self.number(value, "+") + self.suffix


def _count(value: int) -> str:
    unit, scale = next((u, s) for u, s in (("G", 1e9), ("M", 1e6), ("k", 1e3), ("", 1)) if value >= s or s == 1)
    return f"{value / scale:.4g}{unit}"


def columns(results: dict[str, Any], rows: list[Row], first: str = "variant") -> Columns:
    """The first of the rows is their baseline."""
    units, metric = Units.of(results), results["metric"]
    heading = f"{metric['name'].removesuffix(' accuracy')} %" if metric["is_share"] else metric["name"]
    names = [row["attention" if first == "variant" and "attention" in row else "name"] for row in rows]
    # The space keeps a user's metric apart from the other columns' names.
    table: Columns = {
        first: names,
        heading + " " * (not metric["is_share"]): [units.number(row["score"]) for row in rows],
    }
    others = {"top-1 %": "top1", "top-5 %": "top5"}
    others |= {} if results.get("data", {}).get("balanced", True) else {"balanced %": "balanced_accuracy"}
    for name, key in others.items():
        if any(row.get(key) is not None for row in rows):
            table.setdefault(name, [units.number(row[key]) for row in rows])
    intervals = [" to ".join(units.number(end, "+") for end in row["interval"] or [None]) for row in rows[1:]]
    table["change"] = ["", *(units.number(row["difference"], "+") for row in rows[1:])]
    table["95% interval"] = ["", *intervals]
    costs: dict[str, tuple[str, Callable[[Any], str]]] = {
        "parameters": ("params", _count),
        "flops": ("FLOPs", _count),
        "step_ms": ("ms/step", "{:.1f}".format),
        "inference_ms": ("ms/image" if "data" in results else "ms/input", "{:.2f}".format),
    }
    table |= {name: [write(row[key]) for row in rows] for key, (name, write) in costs.items() if key in rows[0]}
    verdicts = (row["explanation"].partition(":")[0] for row in rows)
    return table | {"verdict": ["undecided" if verdict == UNDECIDED else verdict for verdict in verdicts]}


def tables(results: dict[str, Any]) -> dict[str, Columns]:
    """By their titles: one for each model's variants, and one of the models if there are several."""
    rows = results["variants"]
    if not results["models"]:
        return {"": columns(results, rows)}
    families = {model["model"]: [row for row in rows if row["model"] == model["model"]] for model in results["models"]}
    found = {f"Attention on {model}": columns(results, own) for model, own in families.items() if len(own) > 1}
    return found | {"The models": columns(results, results["models"], "model")}


def caveat(results: dict[str, Any]) -> str:
    metric = results["metric"]
    covered = {
        "training": "training noise only: with a score for each test sample, they would cover their sampling too",
        "samples": "training noise and the sampling of the test set",
        "groups": "training noise and the sampling of the test set's groups",
    }[results["covers"]]
    unit = f"points of {metric['name']}" if metric["is_share"] else metric["name"]
    direction = "" if metric["higher_is_better"] else ", where lower is better"
    return f"Changes are in {unit}{direction}. The intervals hold together with 95% confidence, and cover {covered}."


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
