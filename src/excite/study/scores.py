"""Users' scores, as arrays."""

from typing import Any

import numpy as np
import torch

from .summary import Design, Metric, Outcome, TestSet

MAX_SAMPLES = 10_000_000


def as_array(scores: Any) -> np.ndarray:
    """From numbers, truth values and tensors on any device, in sequences of any depth."""
    if isinstance(scores, torch.Tensor):
        return scores.detach().cpu().double().numpy()
    if isinstance(scores, list | tuple) and scores and not isinstance(scores[0], int | float | np.generic):
        scores = list(map(as_array, scores))
    try:
        if (array := np.asarray(scores)).dtype.kind in "biuf":
            return array.astype(float)
    except ValueError:
        raise ValueError("the scores are sequences of different lengths") from None
    raise TypeError(f"a score is a number, or one for each test sample, not {scores!r:.60}")


def outcome_of(scores: Any, seed: int) -> Outcome:
    """Of a run that gave these."""
    array = as_array(scores).squeeze()
    if array.ndim > 1 or not 0 < array.size <= MAX_SAMPLES:
        raise ValueError(f"a run has one score, or one for each of up to {MAX_SAMPLES:,} samples, not {array.shape}")
    if count := int((~np.isfinite(array)).sum()):
        error = f"{count:,} of its {array.size:,} scores are not finite"
        return Outcome({"seed": seed, "status": "diverged", "error": error}, failure="gave NaN or infinity")
    return Outcome({"seed": seed, "status": "finished"}, array)


def design_of(metric: str, higher_is_better: bool, groups: Any) -> Design:
    if groups is None:
        return Design(Metric(str(metric), bool(higher_is_better)))
    numbers: dict[Any, int] = {}
    names = groups.tolist() if hasattr(groups, "tolist") else groups
    numbered = np.array([numbers.setdefault(name, len(numbers)) for name in names])
    if len(numbers) < 2:
        raise ValueError("groups names the group of each test sample, and needs at least two groups")
    return Design(Metric(str(metric), bool(higher_is_better)), [TestSet(groups=numbered)])


def check_groups(outcome: Outcome, design: Design) -> None:
    groups, scores = design.test_sets[0].groups, outcome.scores
    if groups is not None and scores is not None and groups.shape != scores.shape:
        raise ValueError(f"groups has {len(groups):,} entries, but a run has {scores.size:,} scores")
