import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from excite.study.statistics import contrasts, critical_value, difference_sampling_error
from excite.study.summary import headline, summarise
from excite.training.variants import Variant


@pytest.mark.parametrize(("comparisons", "freedom"), [(2, 4), (4, 8), (9, 90)])
def test_critical_values_against_the_multivariate_t(comparisons, freedom):
    critical = np.full(comparisons, critical_value(comparisons, freedom))
    law = stats.multivariate_t(shape=0.5 + 0.5 * np.eye(comparisons), df=freedom, seed=0)
    assert law.cdf(critical, lower_limit=-critical, maxpts=200_000) == pytest.approx(0.95, abs=3e-4)


@given(st.integers(0, 2**31), st.integers(3, 9))
def test_two_variants_give_the_paired_t_interval(seed, seeds):
    scores = np.random.default_rng(seed).normal(size=(seeds, 2))
    expected = stats.ttest_rel(scores[:, 1], scores[:, 0]).confidence_interval()
    assert contrasts(scores)[0].interval == pytest.approx(tuple(expected), abs=1e-3)


@pytest.mark.parametrize(
    ("images", "seeds", "variants", "lowest"),
    [(10_000, 3, 5, 0.04), (300, 3, 5, 0.04), (30, 3, 5, 0.03), (30, 5, 2, 0.03), (20, 3, 2, 0)],
)
def test_false_verdicts_are_near_five_percent(images, seeds, variants, lowest):
    """No variant differs. Seeds have an effect of their own, and scores are counts of a test set's images."""
    draw, trials = np.random.default_rng(0), 4000
    chances = (0.8 + draw.normal(0, 0.02, (trials, seeds, 1)) + draw.normal(0, 0.005, (trials, seeds, variants))).clip(
        0, 1
    )
    tables = draw.binomial(images, chances) / images
    false = [any(c.verdict in ("better", "worse") for c in contrasts(table, 1 / images)) for table in tables]
    assert lowest <= np.mean(false) <= 0.06


def test_the_detectable_gain_is_detected_four_times_in_five():
    tables = np.random.default_rng(0).normal(size=(3000, 3, 5))
    tables[:, :, 1] += np.sqrt(np.mean([contrasts(table)[0].detectable ** 2 for table in tables]))
    assert np.mean([contrasts(table)[0].verdict == "better" for table in tables]) == pytest.approx(0.8, abs=0.025)


@pytest.mark.parametrize("table", [[[0.1, 0.9], [0.2, 0.8]], [[0.5, 0.5]] * 3, [[0.1, 0.2], [0.2, 0.3], [0.6, 0.7]]])
def test_no_verdict_below_three_seeds_or_at_zero_variance(table):
    (contrast,) = contrasts(np.array(table))
    assert contrast.verdict is contrast.interval is None


def test_sampling_error_of_a_difference():
    first, second = np.random.default_rng(0).random((2, 1, 10_000)) < 0.5
    assert difference_sampling_error(first, second) == pytest.approx(1.96 * np.sqrt(0.5 / 10_000), rel=0.02)
    assert difference_sampling_error(first, first) > 0


def test_diverged_and_repeated_variants_stay_out_of_the_statistics():
    def runs(*scores):
        shared = {
            "parameters": 1,
            "flops": 1,
            "top5": None,
            "balanced_accuracy": 0,
            "step_ms": 1,
            "predictions": [0] * 100,
        }
        return [{**shared, "top1": score, "status": "finished" if score else "diverged"} for score in scores]

    none, se, sk = (Variant("m", kind) for kind in ("none", "se", "sk"))
    table = {none: runs(0.5, 0.52, 0.51), se: runs(0.7, 0.71, 0.73), sk: runs(0.9, None, 0.9)}
    rows = summarise([none, se, sk, none], table, np.zeros(100))
    assert rows[1]["interval"] == summarise([none, se], table, np.zeros(100))[1]["interval"]
    assert [(row["verdict"], row["difference"]) for row in rows[2:]] == [(None, None), (None, 0)]
    assert rows[2]["top1"] is None
    assert headline(rows).startswith(
        "Better than the plain network: se (+20.33 points). No verdict for sk: diverged in 1 of 3"
    )
