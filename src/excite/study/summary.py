"""From the runs of a study to its rows and their verdicts."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..report.table import BETTER, UNDECIDED, WORSE, Row, Units
from .statistics import CONFIDENCE, MIN_SEEDS, Contrast, Fold, contrasts


class Metric(NamedTuple):
    name: str
    higher_is_better: bool = True
    is_share: bool = False  # shown in percent


class TestSet(NamedTuple):
    weights: np.ndarray | None = None  # as in a `Fold`
    groups: np.ndarray | None = None


class Design(NamedTuple):
    """What the runs were scored on. The seeds take the test sets in turn."""

    metric: Metric
    test_sets: Sequence[TestSet] = (TestSet(),)


class Outcome(NamedTuple):
    """Of one run."""

    record: dict[str, Any]  # for results.json
    scores: np.ndarray | None = None  # one number, or one for each sample. None if the run failed
    failure: str = ""
    detail: Any = None  # for the experiment itself


@dataclass
class Entry:
    """A variant and its runs, by seed."""

    name: str
    outcomes: list[Outcome]
    model: str = ""
    facts: dict[str, Any] = field(default_factory=dict)  # such as its costs

    @property
    def is_whole(self) -> bool:
        return all(outcome.scores is not None for outcome in self.outcomes)


def summarise(entries: list[Entry], design: Design) -> dict[str, Any]:
    """Each variant against the first of its model, and those against the first of all."""
    shapes = {
        (seed % len(design.test_sets), np.shape(outcome.scores))
        for entry in entries
        for seed, outcome in enumerate(entry.outcomes)
        if outcome.scores is not None
    }
    if len(shapes) > len(dict(shapes)):
        counts = " and ".join(str(shape[0]) if shape else "one number" for _, shape in sorted(shapes)[:2])
        raise ValueError(f"all runs must score the same samples, in the same order, but they gave {counts}")
    covers = "samples" if any(shape for _, shape in shapes) else "training"
    if covers == "samples" and all(each.groups is not None for each in design.test_sets):
        covers = "groups"

    families = [[e for e in entries if e.model == model] for model in dict.fromkeys(e.model for e in entries)]
    confidence = CONFIDENCE ** (1 / len(families))  # so that the intervals of all models hold together
    rows = [row for family in families for row in _rows(family, design, confidence)]
    models = _rows([family[0] for family in families], design, CONFIDENCE) if len(families) > 1 else []
    results = {"metric": design.metric._asdict(), "covers": covers, "folds": len(design.test_sets)}
    results |= {"seeds": len(entries[0].outcomes), "variants": rows, "models": models}
    return {"headline": headline(results), **results}


def _score(outcome: Outcome, test_set: TestSet) -> float | None:
    return None if outcome.scores is None else float(np.average(outcome.scores, weights=test_set.weights))


def _rows(entries: list[Entry], design: Design, confidence: float) -> list[Row]:
    baseline, sets = entries[0], design.test_sets
    scores = {e.name: [_score(o, sets[seed % len(sets)]) for seed, o in enumerate(e.outcomes)] for e in entries}
    whole = {entry.name: entry for entry in entries if entry.is_whole}  # one that is listed twice enters once
    found = {}
    if baseline.is_whole:
        table = np.array([scores[name] for name in whole]).T
        overlap = 1 / (len(sets) - 1) if len(sets) > 1 else 0
        others = contrasts(table, _folds(list(whole.values()), sets), overlap, confidence)
        found = dict(zip(whole, [Contrast(0.0), *others], strict=True))

    rows = []
    for entry in entries:
        contrast, own = found.get(entry.name), scores[entry.name]
        verdict = _verdict(contrast, design.metric)
        row = {"name": entry.name, "model": entry.model, "baseline": baseline.name, **entry.facts}
        row["score"] = float(np.mean(own)) if entry.is_whole else None  # type: ignore[arg-type]
        row |= dataclasses.asdict(contrast or Contrast(None))  # type: ignore[arg-type]
        row |= {"verdict": verdict, "explanation": verdict or _why_no_verdict(entry, baseline)}
        rows.append(row | {"scores": own, "runs": [outcome.record for outcome in entry.outcomes]})
    return rows


def _folds(entries: list[Entry], sets: Sequence[TestSet]) -> list[Fold]:
    by_seed: list[Any] = list(zip(*([outcome.scores for outcome in entry.outcomes] for entry in entries), strict=True))
    if not np.ndim(by_seed[0][0]):
        return []
    return [Fold(np.array(by_seed[i :: len(sets)], float), *each) for i, each in enumerate(sets[: len(by_seed)])]


def _verdict(contrast: Contrast | None, metric: Metric) -> str | None:
    if contrast is None or contrast.interval is None:
        return None
    low, high = contrast.interval
    return UNDECIDED if low <= 0 <= high else BETTER if (low > 0) == metric.higher_is_better else WORSE


def _why_no_verdict(entry: Entry, baseline: Entry) -> str:
    if failures := [outcome.failure for outcome in entry.outcomes if outcome.scores is None]:
        return f"no verdict: {' or '.join(dict.fromkeys(failures))} in {len(failures)} of {len(entry.outcomes)} runs"
    if entry is baseline:
        return "baseline"
    if not baseline.is_whole:
        return "no verdict: the baseline failed"
    if entry.name == baseline.name:
        return "no verdict: this is the baseline again"
    if len(entry.outcomes) < MIN_SEEDS:
        return f"no verdict: it takes {MIN_SEEDS} seeds"
    return "no verdict: the differences do not vary from seed to seed"


def headline(results: dict[str, Any]) -> str:
    """The outcome in a few sentences."""
    units, sentences = Units.of(results), []
    rows = [*results["variants"], *results["models"][1:]]
    for baseline in dict.fromkeys(row["baseline"] for row in rows):
        own = [row for row in rows if row["baseline"] == baseline]
        against = "the plain network" if baseline == "none" else baseline
        for verdict in (BETTER, WORSE):
            if found := [f"{r['name']} ({units.change(r['difference'])})" for r in own if r["verdict"] == verdict]:
                sentences.append(f"{verdict.capitalize()} than {against}: {', '.join(found)}.")
        if level := [row["name"] for row in own if row["verdict"] == UNDECIDED]:
            sentences.append(f"No detectable difference from {against}: {', '.join(level)}.")
    if reaches := [row["detectable"] for row in results["variants"] if row["verdict"] == UNDECIDED]:
        sentences.append(f"The study would detect a gain of {units.amount(max(reaches))} four times in five.")
    for reason in dict.fromkeys(row["explanation"] for row in rows if row["explanation"].startswith("no verdict")):
        names = ", ".join(dict.fromkeys(row["name"] for row in rows if row["explanation"] == reason))
        sentences.append(f"No verdict for {names}: {reason.removeprefix('no verdict: ')}.")
    if results["covers"] == "training" and any(row["verdict"] for row in rows):
        sentences.append("This covers training noise only, and not the choice of test samples.")
    return " ".join(sentences)
