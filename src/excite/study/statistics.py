"""Intervals for variants against a baseline, which cover training noise and the sampling of the test set.

docs/comparisons.md gives the method, and `tests/test_statistics.py` the simulations that it answers to.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special, stats

MIN_SEEDS = 3
CONFIDENCE = 0.95
POWER = 0.8
# The comparisons share the baseline's noise, so their mean variance has at most the freedom of this many.
_MOST_POOLED = 2.5


class Fold(NamedTuple):
    """One test set, and the runs that were scored on it."""

    scores: np.ndarray  # [seed, variant, sample]
    weights: np.ndarray | None = None  # of the samples in a run's score; they sum to 1
    groups: np.ndarray | None = None  # samples with the same value were drawn together


@dataclass(frozen=True)
class Contrast:
    """One variant less the baseline. All but the difference are None if there can be no verdict."""

    difference: float
    interval: tuple[float, float] | None = None
    detectable: float | None = None  # the true difference that would get a verdict four times in five
    floor: float | None = None  # how far more seeds could bring that down, at best


class _Sampling(NamedTuple):
    """What the samples show about each comparison's variance."""

    of_mean: np.ndarray  # of its difference, over all runs
    between_runs: np.ndarray  # how much they alone make the runs' differences vary
    lasting: np.ndarray  # the part of `of_mean` that is the same under every seed
    freedom: float


def _errors(fold: Fold) -> tuple[np.ndarray, float]:
    """What each group adds to the error of each run's differences, `[seed, comparison, group]`; and their freedom."""
    differences, count = fold.scores[:, 1:] - fold.scores[:, :1], fold.scores.shape[2]
    weights = np.full(count, 1 / count) if fold.weights is None else fold.weights
    groups = np.arange(count) if fold.groups is None else np.unique(fold.groups, return_inverse=True)[1]
    members = sparse.csr_array((weights, (np.arange(count), groups)))
    centred = differences - (differences @ weights)[..., None]
    sums, shares = (centred.reshape(-1, count) @ members).reshape(*differences.shape[:2], -1), members.sum(0)
    # Centring takes most from the largest groups. A few large ones also leave little freedom.
    return sums / np.sqrt(np.maximum(1 - shares, 1e-9)), (shares**2).sum() ** 2 / (shares**4).sum() - 1


def _sampling(folds: Sequence[Fold], seeds: int, comparisons: int) -> _Sampling:
    singly, together, pairs, freedom = np.zeros(comparisons), np.zeros(comparisons), 0, 0.0
    for fold in folds:
        errors, own_freedom = _errors(fold)
        singly += (errors**2).sum((0, 2))
        together += (errors.sum(0) ** 2).sum(1)
        pairs, freedom = pairs + len(errors) * (len(errors) - 1), freedom + own_freedom
    lasting = (together - singly).clip(0) / max(pairs, 1) / max(len(folds), 1)
    return _Sampling(together / seeds**2, (singly - together / seeds) / (seeds - 1), lasting, max(freedom, 1))


def contrasts(
    table: np.ndarray, folds: Sequence[Fold] = (), overlap: float = 0.0, confidence: float = CONFIDENCE
) -> list[Contrast]:
    """From the runs' scores, `[seed, variant]`, whose first column is the baseline's.

    The intervals hold together. Without `folds`, they cover training noise only. `overlap` is the size of a fold
    over that of its training set, where the runs rotate through folds.
    """
    differences = table[:, 1:] - table[:, :1]
    (seeds, comparisons), means = differences.shape, differences.mean(0).tolist()
    if seeds < MIN_SEEDS or not comparisons:
        return list(map(Contrast, means))
    sampling = _sampling(folds, seeds, comparisons)
    by_samples = _Quantiles.of(comparisons, sampling.freedom, confidence)
    by_seeds = _Quantiles.of(comparisons, (seeds - 1) * min(comparisons, _MOST_POOLED), confidence)

    # The runs vary by more than their samples explain. Taking off all that those explain would be too sure of a small
    # rest, so this goes a quarter of the way from a plain t interval to that.
    explained = sampling.between_runs * (1 + 3 * min(1, by_samples.critical / by_seeds.critical) ** 2) / 4
    rest = differences.var(0, ddof=1) - explained
    rest = np.maximum(rest, rest.mean()).clip(0)  # its own, as it may be noisier; or the mean, which is steadier
    # Folds share training data, so their errors go together. For the runs, this is Nadeau and Bengio's allowance.
    shared = 1 + overlap
    of_samples, of_seeds = shared * sampling.of_mean, rest * (1 / seeds + overlap)

    reach = np.sqrt(by_samples.critical**2 * of_samples + by_seeds.critical**2 * of_seeds)
    detectable = np.sqrt(by_samples.detectable**2 * of_samples + by_seeds.detectable**2 * of_seeds)
    floor = np.minimum(by_samples.detectable * np.sqrt(shared * sampling.lasting + overlap * rest), detectable)
    varies = differences.std(0) + np.sqrt(sampling.of_mean) > 1e-12 * np.abs(table).max()
    return [
        Contrast(d, (d - float(reach[i]), d + float(reach[i])), float(detectable[i]), float(floor[i]))
        if varies[i]
        else Contrast(d)
        for i, d in enumerate(means)
    ]


class _Quantiles(NamedTuple):
    """In standard errors."""

    critical: float
    detectable: float

    @staticmethod
    def of(comparisons: int, freedom: float, confidence: float) -> "_Quantiles":
        return _quantiles(comparisons, float(f"{freedom:.2g}"), confidence)


@functools.cache
def _quantiles(comparisons: int, freedom: float, confidence: float) -> _Quantiles:
    critical = critical_value(comparisons, freedom, confidence)
    power = functools.partial(stats.nct.sf, critical, freedom)
    return _Quantiles(critical, optimize.brentq(lambda gain: power(gain) - POWER, 0, 2 * critical + 2))


def critical_value(comparisons: int, freedom: float, confidence: float = CONFIDENCE) -> float:
    """Dunnett's two-sided critical value for groups of one size.

    Given the baseline's error z and the estimated deviation s, the comparisons are independent; integrate over both.
    """
    z, z_weights = special.roots_hermitenorm(64)
    quantiles, s_weights = special.roots_sh_legendre(400)
    s = stats.chi.ppf(quantiles, freedom)[:, None] / math.sqrt(freedom)

    def coverage(critical: float) -> float:
        reach = math.sqrt(2) * critical * s
        inside = special.ndtr(z + reach) - special.ndtr(z - reach)
        return s_weights @ inside**comparisons @ z_weights / z_weights.sum()

    return optimize.brentq(lambda critical: coverage(critical) - confidence, 1, 10_000)
