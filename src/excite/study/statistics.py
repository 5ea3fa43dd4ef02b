"""Dunnett's intervals for variants against a baseline, paired by seed."""

import functools
import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import optimize, special, stats

MIN_SEEDS = 3
CONFIDENCE = 0.95
POWER = 0.8

Verdict = Literal["better", "worse", "no detectable difference"]


@dataclass(frozen=True)
class Contrast:
    """One variant less the baseline. All but the difference are None if there can be no verdict."""

    difference: float
    interval: tuple[float, float] | None = None
    verdict: Verdict | None = None
    detectable: float | None = None  # the true gain that would be called better four times in five


def contrasts(scores: np.ndarray, resolution: float = 0.0) -> list[Contrast]:
    """From a table `[seed, variant]` whose first column is the baseline.

    The error variance is what is left after the effects of seed and variant. The intervals hold together: if no
    variant differs, the chance of any verdict but "no detectable difference" is 5%. `resolution` is the step between
    two possible scores; the variance is taken to be at least that of rounding to it.
    """
    seeds, variants = scores.shape
    differences = (scores[:, 1:] - scores[:, :1]).mean(0).tolist()
    residuals = scores - scores.mean(0) - scores.mean(1, keepdims=True) + scores.mean()
    if seeds < MIN_SEEDS or np.abs(residuals).max() < 1e-12:
        return [Contrast(difference) for difference in differences]
    freedom = (seeds - 1) * (variants - 1)
    error = math.sqrt(2 * max(float((residuals**2).sum()) / freedom, resolution**2 / 12) / seeds)
    reach, detectable = error * critical_value(variants - 1, freedom), error * _detectable(variants - 1, freedom)
    return [
        Contrast(
            d,
            (d - reach, d + reach),
            "better" if d > reach else "worse" if d < -reach else "no detectable difference",
            detectable,
        )
        for d in differences
    ]


@functools.cache
def critical_value(comparisons: int, freedom: int) -> float:
    """Dunnett's two-sided critical value for groups of one size.

    Given the baseline's error z and the estimated deviation s, the comparisons are independent; integrate over both.
    """
    z, z_weights = special.roots_hermitenorm(64)
    quantiles, s_weights = special.roots_sh_legendre(400)
    s = stats.chi.ppf(quantiles, freedom)[:, None] / math.sqrt(freedom)

    def coverage(critical: float) -> float:
        reach = math.sqrt(2) * critical * s
        return (
            s_weights @ (special.ndtr(z + reach) - special.ndtr(z - reach)) ** comparisons @ z_weights / z_weights.sum()
        )

    return optimize.brentq(lambda critical: coverage(critical) - CONFIDENCE, 1, 100)


@functools.cache
def _detectable(comparisons: int, freedom: int) -> float:
    critical = critical_value(comparisons, freedom)
    return optimize.brentq(lambda gain: stats.nct.sf(critical, freedom, gain) - POWER, 0, 2 * critical + 2)


def accuracy_sampling_error(accuracy: float, images: int) -> float:
    """Half the width of Wilson's 95% interval: how far another test set of this size might score."""
    low, high = stats.binomtest(round(accuracy * images), images).proportion_ci(CONFIDENCE, "wilson")
    return float(high - low) / 2


def difference_sampling_error(variant: np.ndarray, baseline: np.ndarray) -> float:
    """The same for a difference, from whether each image was right, `[seed, image]`.

    One image each way is added, so that a test set on which two models agree does not show an error of zero.
    """
    gains = np.append(variant.mean(0) - baseline.mean(0), [-1, 1])
    return float(stats.norm.ppf((1 + CONFIDENCE) / 2) * gains.std() / math.sqrt(len(gains)))
