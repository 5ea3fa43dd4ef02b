"""The next step after a study: what to use, and what would decide it."""

import math
from typing import Any

from ..report.table import BETTER, UNDECIDED, WORSE, Row, Units
from .statistics import MIN_SEEDS

_COSTS = {"step_ms": "time a training step", "inference_ms": "time in inference", "parameters": "parameters"}
_MOST_SEEDS = 50  # that are worth suggesting


def advise(results: dict[str, Any]) -> dict[str, Any]:
    """`use` names a variant, or is None if all failed. `more_seeds` is how many would decide the study, if any."""
    advisor = _Advisor(results)
    models = results["models"]
    model = advisor.among_models(models)["model"] if any(row["score"] is not None for row in models) else None
    family = [row for row in results["variants"] if model in (None, row["model"])]
    chosen = advisor.among_variants(family)
    seeds = None if any(row["verdict"] == BETTER for row in family) else advisor.to_decide(family)
    return {"use": chosen and chosen["name"], "more_seeds": seeds, "advice": advisor.sentences}


def _cost(row: Row) -> float:
    """One number to rank variants by. Time decides, and parameters count for little beside it."""
    return math.prod(row.get(key) or 1 for key in ("step_ms", "inference_ms")) * (row.get("parameters") or 1) ** 0.1


class _Advisor:
    def __init__(self, results: dict[str, Any]) -> None:
        self.results, self.units = results, Units.of(results)
        self.sign = 1 if results["metric"]["higher_is_better"] else -1
        self.sentences: list[str] = []

    def gain(self, row: Row) -> float:
        return self.sign * row["difference"]

    def cheapest_of_the_best(self, rows: list[Row]) -> Row:
        """Cost decides among those that the study cannot tell from the best."""
        best = max(rows, key=lambda row: self.sign * row["score"])
        reach = max((row["interval"][1] - row["difference"] for row in rows if row["interval"]), default=0)
        level = [row for row in rows if self.sign * (best["score"] - row["score"]) <= reach]
        chosen = min(level, key=lambda row: (_cost(row), -self.sign * row["score"]))
        if chosen is not best:
            ahead = self.units.amount(abs(best["score"] - chosen["score"]))
            self.sentences.append(
                f"{best['name']} is {ahead} ahead of {chosen['name']}, within the noise, and costs more."
            )
        return chosen

    def among_models(self, models: list[Row]) -> Row:
        better = [row for row in models if row["verdict"] == BETTER]
        return self.cheapest_of_the_best(
            better or [r for r in models if r["score"] is not None and r["verdict"] != WORSE]
        )

    def among_variants(self, rows: list[Row]) -> Row | None:
        baseline = rows[0]
        if baseline["score"] is None:
            self.sentences.insert(0, f"Nothing can be advised while runs of {baseline['name']} fail.")
            return None
        if not (better := [row for row in rows if row["verdict"] == BETTER]):
            name = "the plain network" if baseline["name"] == "none" else baseline["name"]
            self.sentences.insert(0, f"Use {name}: nothing has been shown to be better.")
            return baseline
        chosen = self.cheapest_of_the_best(better)
        ratios = {words: chosen[key] / baseline[key] for key, words in _COSTS.items() if baseline.get(key)}
        costs = ", ".join(f"{ratio - 1:+.0%} {words}" for words, ratio in ratios.items())
        gained = self.units.amount(self.gain(chosen))
        self.sentences.insert(0, f"Use {chosen['name']}: it gains {gained}" + (f", for {costs}." if costs else "."))
        return chosen

    def to_decide(self, rows: list[Row]) -> int | None:
        seeds, folds = self.results["seeds"], self.results["folds"]
        if seeds < max(MIN_SEEDS, folds):
            enough = max(MIN_SEEDS, folds)
            reason = " score every image" if folds > 1 else ""
            self.sentences.append(f"To decide, run more seeds: {enough}{reason}.")
            return enough
        if not (undecided := [row for row in rows if row["verdict"] == UNDECIDED]):
            return None
        row = max(undecided, key=self.gain)
        gain, now, floor = self.gain(row), row["detectable"], row["floor"]
        # What is to be seen: the best gain so far or, without one, half of what can be seen now.
        aim = min(gain if gain > 0 else now / 2, 0.9 * now)
        what = f"a gain of {self.units.amount(aim)}" + f", as {row['name']} may have," * (gain > 0)
        needed = seeds * (now**2 - floor**2) / (aim**2 - floor**2) if aim > floor else math.inf
        if needed <= _MOST_SEEDS:
            count = folds * math.ceil(needed / folds)
            about = "at least" if seeds == folds else "about"  # no image was scored twice, which would show the floor
            self.sentences.append(f"To detect {what} takes more seeds: {about} {count}. Fix their number beforehand.")
            return count
        times = (now / aim) ** 2
        if self.results["covers"] == "training":
            self.sentences.append(f"To detect {what} takes more seeds than are worth running: over {_MOST_SEEDS}.")
        else:
            size = (
                f"about {times:.0f} times" if 2 <= times <= 100 else "over 100 times" if times > 100 else "up to twice"
            )
            self.sentences.append(f"To detect {what} takes more data, not just more seeds: {size} the test set.")
        return None
