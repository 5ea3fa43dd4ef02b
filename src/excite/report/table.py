"""A study's table, in the same words on the terminal, in a notebook and in the report."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

type Row = dict[str, Any]
type Columns = dict[str, list[str]]

BETTER, WORSE, UNDECIDED = "better", "worse", "no detectable difference"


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
