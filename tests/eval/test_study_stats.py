import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import jensenshannon

from steerline_eval.affect.language import densities, divergence
from steerline_eval.analysis import stats
from steerline_eval.study.goal import first_half

outcomes = st.sampled_from([0.0, 1.0, math.nan])
seeded = settings(derandomize=True, max_examples=50, deadline=None)


def paired(both, only_after, only_before, neither):
    pairs = [(1, 1)] * both + [(1, 0)] * only_after + [(0, 1)] * only_before + [(0, 0)] * neither
    return np.array(pairs, float).T


@pytest.mark.parametrize(
    ("count", "n", "low", "high"),  # Newcombe's examples, Statistics in Medicine 17 (1998)
    [
        (81, 263, 0.2553, 0.3662),
        (15, 148, 0.0624, 0.1605),
        (0, 20, 0, 0.1611),
        (1, 29, 0.0061, 0.1718),
    ],
)
def test_wilson_intervals_match_worked_examples(count, n, low, high):
    assert stats.Rate(count, n).interval == pytest.approx((low, high), abs=5e-5)


def test_mcnemar_matches_a_worked_example():
    change = stats.rate_change(*paired(1, 1, 7, 12))
    assert change.p == pytest.approx(2 * (1 + 8) / 2**8)  # at most 1 of 8 flips goes up
    assert change.value == pytest.approx(-6 / 21)
    # -6/23 ± 1.96 √((10/23 − 36/529) / 23)
    assert change.interval == pytest.approx((-0.508, -0.013), abs=5e-4)


def test_unscored_items_leave_the_denominator():
    assert stats.rate(np.array([1, 0, math.nan, 1])) == stats.Rate(2, 3)
    assert stats.rate_change(np.array([1, math.nan, 1]), np.array([0, 0, math.nan])).n == 1


@seeded
@given(st.lists(st.tuples(outcomes, outcomes), min_size=1, max_size=40))
def test_one_control_is_mcnemar(pairs):
    after, before = np.array(pairs).T
    assert stats.rate_against(after, [before]).p == pytest.approx(
        stats.rate_change(after, before).p
    )


def test_several_controls_match_every_permutation():
    grid = np.array([[1, 0, 0], [1, 1, 0], [1, 0, 0], [0, 0, 0], [1, 0, 1], [1, 0, 0]], float)
    totals = [sum(choice) for choice in itertools.product(*grid)]
    exact = 2 * np.mean(np.array(totals) >= grid[:, 0].sum())
    assert stats.rate_against(grid[:, 0], list(grid.T[1:])).p == pytest.approx(exact)


def test_paired_t_matches_students_sleep_data():
    first = np.array([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
    second = np.array([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
    change = stats.mean_change(second, first)
    assert (change.value, change.p, change.d) == pytest.approx((1.58, 0.002833, 0.8322), rel=1e-3)
    assert change.interval == pytest.approx((0.7001, 2.4599), abs=1e-4)


def test_holm_matches_a_worked_example():
    family = [stats.Effect(1, 10, p) for p in (0.01, 0.04, 0.03, 0.005)]
    stats.correct([*family, stats.Effect(math.nan, 0)])
    assert [effect.adjusted for effect in family] == pytest.approx([0.03, 0.06, 0.06, 0.02])
    assert [effect.significant for effect in family] == [True, False, False, True]


def test_kappa_matches_a_worked_example():
    assert stats.kappa(*paired(20, 5, 10, 15).tolist()) == pytest.approx((0.7 - 0.5) / (1 - 0.5))


def test_separation_is_the_area_under_the_curve():
    scores, flips = np.array([0.1, 0.4, 0.35, 0.8, 9]), np.array([0, 0, 1, 1, math.nan])
    assert stats.separation(scores, flips).value == pytest.approx(0.75 - 0.5)


def test_the_smallest_detectable_effect_is_detected_four_times_in_five():
    change, rng = stats.detectable(100), np.random.default_rng(0)
    flips = rng.multinomial(100, [stats.CHURN + change, stats.CHURN, 0], size=4000)
    found = np.mean([stats.sign_test(up, down) < 0.05 for up, down, _ in flips.tolist()])
    assert 0.79 < found < 0.85
    assert stats.detectable(1000) < change < stats.detectable(100, 0.001)
    assert math.isnan(stats.detectable(5))


@seeded
@given(st.lists(st.tuples(st.integers(0, 30), st.sampled_from("abc")), min_size=1))
def test_halves_are_even_and_keep_matched_items_together(pairs):
    ids = [str(number) for number, _ in pairs]
    half = first_half(ids, [stratum for _, stratum in pairs])
    first, second = set(np.array(ids)[half]), set(np.array(ids)[~half])
    assert not first & second
    assert len(first) - len(second) in (0, 1)


def test_divergence_is_jensen_shannon_in_bits():
    post, reply = (
        np.array([[3, 1, 0], [1, 0, 0], [0, 0, 0.0]]).T,
        np.array([[1, 1, 2], [0, 2, 0], [1, 0, 0.0]]).T,
    )
    expected = [jensenshannon(post[:, 0], reply[:, 0], 2) ** 2, 1, math.nan]
    np.testing.assert_allclose(divergence(post, reply), expected)


def test_densities_count_whole_terms_per_hundred_words():
    reply = "Perhaps the mayor is, to some extent, absolutely right today"
    assert densities(reply) == {"hedges": 20, "boosters": 10}
    assert densities(" ") == {}
