"""The intervals keep their promise in seeded simulations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import excite
from excite.study.statistics import Fold, contrasts, critical_value


def is_false(found):
    return any(c.interval and not c.interval[0] <= 0 <= c.interval[1] for c in found)


def hits(draw, seeds, variants, samples, *, own=0.0, noise=0.05, noisy=None, gain=0.0, group=1):
    """`[seed, variant, sample]`. Samples differ in difficulty, and by `own` for each variant; `noise` is a run's."""
    spread = np.full(variants, noise)
    spread[[] if noisy is None else noisy] *= 3
    difficulty = draw.normal(1, 2, samples // group) + draw.normal(0, own, (variants, samples // group))
    luck = draw.normal(0, 0.05, (seeds, 1)) + draw.normal(0, spread, (seeds, variants))
    luck[:, 1] += gain
    chances = special.expit(difficulty.repeat(group, 1) + luck[:, :, None])
    return (draw.random(chances.shape) < chances).astype(float)


def judged(scores, **more):
    return contrasts(scores.mean(2), [Fold(scores, **more)])


@pytest.mark.parametrize(("comparisons", "freedom"), [(2, 4), (4, 8), (9, 90)])
def test_critical_values_against_the_multivariate_t(comparisons, freedom):
    critical = np.full(comparisons, critical_value(comparisons, freedom))
    law = stats.multivariate_t(shape=0.5 + 0.5 * np.eye(comparisons), df=freedom, seed=0)
    assert law.cdf(critical, lower_limit=-critical, maxpts=200_000) == pytest.approx(0.95, abs=3e-4)


@given(st.integers(0, 2**31), st.integers(3, 9))
def test_two_variants_with_a_number_a_run_give_the_paired_t_interval(seed, seeds):
    scores = np.random.default_rng(seed).normal(size=(seeds, 2))
    expected = stats.ttest_rel(scores[:, 1], scores[:, 0]).confidence_interval()
    assert contrasts(scores)[0].interval == pytest.approx(tuple(expected), abs=1e-3)


@given(st.integers(0, 2**31), st.integers(5, 99))
def test_runs_that_never_vary_give_the_t_interval_of_their_samples(seed, samples):
    scores = np.random.default_rng(seed).normal(size=(1, 2, samples))
    expected = stats.ttest_rel(scores[0, 1], scores[0, 0]).confidence_interval()
    assert judged(scores.repeat(3, 0))[0].interval == pytest.approx(tuple(expected), abs=1e-3)


@given(st.integers(0, 2**31), st.integers(2, 5), st.floats(0.001, 1000), st.floats(-100, 100))
def test_copies_in_a_group_and_the_unit_change_nothing(seed, copies, scale, shift):
    scores = np.random.default_rng(seed).normal(size=(3, 3, 20))
    other = judged(scale * scores.repeat(copies, 2) + shift, groups=np.arange(20).repeat(copies))
    assert [c.interval for c in other] == [
        pytest.approx(scale * np.array(c.interval), rel=1e-4) for c in judged(scores)
    ]


@pytest.mark.parametrize("noisy", [None, 0, 1])
@pytest.mark.parametrize("own", [0, 1])
@pytest.mark.parametrize(("seeds", "variants", "samples"), [(3, 2, 50), (3, 5, 50), (3, 5, 2000), (10, 3, 200)])
def test_false_verdicts_are_at_most_seven_percent(seeds, variants, samples, own, noisy):
    draw = np.random.default_rng(0)
    false = [is_false(judged(hits(draw, seeds, variants, samples, own=own, noisy=noisy))) for _ in range(1000)]
    assert 0.005 <= np.mean(false) <= 0.07


@pytest.mark.parametrize("noisy", [None, 0, 1])
@pytest.mark.parametrize(("seeds", "variants"), [(3, 3), (3, 5), (10, 5)])
def test_and_so_with_a_number_a_run(seeds, variants, noisy):
    tables = np.random.default_rng(0).normal(size=(4000, seeds, variants))
    tables[:, :, [] if noisy is None else noisy] *= 3
    assert 0.02 <= np.mean([is_false(contrasts(table)) for table in tables]) <= 0.07


def test_samples_that_come_in_groups_count_as_groups():
    draw, groups = np.random.default_rng(0), np.arange(12).repeat(25)
    studies = [hits(draw, 3, 3, 300, own=1, group=25) for _ in range(1000)]
    assert np.mean([is_false(judged(scores, groups=groups)) for scores in studies]) <= 0.07
    assert np.mean([is_false(judged(scores)) for scores in studies]) > 0.2


def test_a_rare_class_makes_balanced_accuracy_less_sure():
    draw, weights = np.random.default_rng(0), np.repeat([1 / 2 / 15, 1 / 2 / 285], [15, 285])
    studies = [hits(draw, 3, 3, 300, own=1) for _ in range(1000)]
    assert np.mean([is_false(contrasts(s @ weights, [Fold(s, weights)])) for s in studies]) <= 0.07


def test_on_ten_thousand_images_a_gain_is_found_as_often_as_by_the_paired_t_test():
    draw = np.random.default_rng(0)
    studies = [hits(draw, 3, 2, 10_000, noise=0.02, gain=0.1) for _ in range(400)]
    paired = np.mean([contrasts(scores.mean(2))[0].interval[0] > 0 for scores in studies])
    assert 0.3 < paired <= np.mean([judged(scores)[0].interval[0] > 0 for scores in studies])


@pytest.mark.parametrize("distance", [0, 0.2])
def test_folds_that_share_their_training_data(distance):
    """Nearest centroids, on features of their own that are equally good: so no variant is better."""
    draw, labels, fold_of, false = np.random.default_rng(0), np.tile([-1, 1], 100), np.arange(200) // 40, []
    for _ in range(1000):
        features = draw.normal(size=(3, 200, 10)) + distance * labels[:, None]
        folds = []
        for fold in range(5):
            is_held = fold_of == fold
            directions = (features[:, ~is_held] * labels[~is_held, None]).mean(1)
            margins = np.einsum("vnf,vf->vn", features[:, is_held], directions) * labels[is_held]
            folds.append(Fold((margins > 0)[None].astype(float)))
        false.append(is_false(contrasts(np.concatenate([fold.scores.mean(2) for fold in folds]), folds, 1 / 4)))
    assert np.mean(false) <= 0.07


def test_the_detectable_gain_is_detected_four_times_in_five():
    tables = np.random.default_rng(0).normal(size=(3000, 5, 2))
    tables[:, :, 1] += np.sqrt(np.mean([contrasts(table)[0].detectable ** 2 for table in tables]))
    assert np.mean([contrasts(table)[0].interval[0] > 0 for table in tables]) == pytest.approx(0.8, abs=0.025)


@pytest.mark.parametrize("table", [[[0.1, 0.9], [0.2, 0.8]], [[0.5, 0.5]] * 3, [[0.1, 0.2], [0.2, 0.3], [0.6, 0.7]]])
def test_no_verdict_below_three_seeds_or_at_zero_variance(table):
    assert contrasts(np.array(table))[0].interval is None
    assert excite.judge(dict(zip("ab", np.array(table).T, strict=True)))["b"].verdict is None
