from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from leaf_jax.evaluation.statistics import compute_accuracy_interval, compute_paired_p_value


@pytest.mark.parametrize(("correct_count", "count"), [(209, 217), (30, 30), (0, 12), (1, 1), (5, 10)])
def test_ungrouped_images_get_the_exact_binomial_interval(correct_count, count):
    exact = binomtest(correct_count, count).proportion_ci()
    assert compute_accuracy_interval(np.arange(count) < correct_count) == pytest.approx(
        (exact.low, exact.high), abs=0.005
    )


@pytest.mark.parametrize("groups", [1, 2, 8])
def test_more_frames_of_the_same_runs_do_not_narrow_a_perfect_score(groups):
    low, high = compute_accuracy_interval(np.ones(1000 * groups, bool), np.arange(1000 * groups) % groups)
    assert (low, high) == pytest.approx((0.025 ** (1 / groups), 1), abs=0.01)


@pytest.mark.parametrize("runs", [2, 10])
def test_the_interval_covers_the_truth_when_errors_are_correlated(runs):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(60):
        groups = np.repeat(np.arange(runs), rng.integers(20, 100, runs))
        low, high = compute_accuracy_interval(rng.random(len(groups)) < rng.beta(1.8, 0.2, runs)[groups], groups)
        covered += low <= 0.9 <= high
    assert covered >= 57


@given(st.integers(0, 40), st.integers(1, 40))
def test_ungrouped_images_get_mcnemars_exact_test(only_first, only_second):
    first = np.repeat([True, False, True], [only_first, only_second, 50])
    second = np.repeat([False, True, True], [only_first, only_second, 50])
    assert compute_paired_p_value(first, second) == pytest.approx(
        binomtest(only_second, only_second + only_first).pvalue
    )


@given(st.integers(0, 1000))
def test_the_paired_test_enumerates_every_exchange_of_whole_groups(seed):
    rng = np.random.default_rng(seed)
    first, second, groups = rng.integers(3, size=60), rng.integers(4, size=60), rng.integers(7, size=60)
    differences = np.array([np.sum((second - first)[groups == group]) for group in range(7)])
    totals = np.array(list(product((-1, 1), repeat=7))) @ differences
    assert compute_paired_p_value(first, second, groups) == pytest.approx(
        np.mean(abs(totals) >= abs(differences.sum()))
    )


def test_few_groups_bound_the_p_value_whatever_their_size():
    incorrect, correct = np.zeros(500, bool), np.ones(500, bool)
    assert [compute_paired_p_value(incorrect, correct, np.arange(500) % groups) for groups in (1, 2)] == [1, 0.5]
    assert compute_paired_p_value(correct, correct) == 1
