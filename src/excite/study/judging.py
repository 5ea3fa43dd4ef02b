"""`judge`: a verdict on scores from any source."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from .advice import advise
from .conducting import MAX_SEEDS
from .results import Study
from .scores import as_array, check_groups, design_of, outcome_of
from .summary import Entry, summarise


def judge(
    scores: Mapping[str, Any],
    *,
    metric: str = "score",
    higher_is_better: bool = True,
    groups: Sequence[Any] | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Study:
    """Tell whether each variant differs from the first.

    Args:
        scores: For each variant `[seed]`, or `[seed, sample]` with the samples in one order. Runs are paired by their
            position. With a score for each sample, the intervals also cover the sampling of the test set.
        metric: The name of the score.
        higher_is_better: False for a loss or an error.
        groups: Each sample's group, such as its patient, where samples are not independent.
        out: A folder for `results.json` and `report.html`.

    Example:
        >>> study = excite.judge({"none": [0.71, 0.72, 0.70], "se": [0.75, 0.77, 0.74]}, metric="Dice")
        >>> study["se"].verdict
        'better'
    """
    if not isinstance(scores, Mapping) or len(scores) < 2:
        raise ValueError("judge takes a dict with the scores of two or more variants, the baseline first")
    design, entries = design_of(metric, higher_is_better, groups), []
    for name, given in scores.items():
        runs = as_array(given)
        if runs.ndim not in (1, 2) or not 1 <= len(runs) <= MAX_SEEDS:
            raise ValueError(
                f"{name}'s scores must be [seed] or [seed, sample], of up to {MAX_SEEDS} seeds: {runs.shape}"
            )
        entries.append(Entry(str(name), [outcome_of(run, seed) for seed, run in enumerate(runs)]))
        if len(runs) != len(entries[0].outcomes):
            raise ValueError(
                f"runs are paired by seed, but {name} has {len(runs)} and the first {len(entries[0].outcomes)}"
            )
        for outcome in entries[-1].outcomes:
            check_groups(outcome, design)
    results = summarise(entries, design)
    study = Study(results | advise(results) | {"notes": [], "settings": {"command": "excite.judge", "metric": metric}})
    if out is not None:
        study.save(out)
    return study
