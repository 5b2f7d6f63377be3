"""Intervals, against SciPy's and against every way to deal the launches."""

import itertools

import numpy as np
import pytest
from scipy import stats

from bench.report.statistics import estimate, ratio, spread, unpaired_ratio


@pytest.mark.parametrize("count", [6, 8, 9, 12, 30, 101])
def test_the_interval_is_scipys(count):
    samples = np.random.RandomState(count).lognormal(size=count)
    ours, theirs = estimate(samples.tolist()), stats.quantile_test(samples).confidence_interval(0.95)
    assert (ours.low, ours.median, ours.high) == (theirs.low, np.median(samples), theirs.high)
    assert ours.confidence >= 0.95


def test_few_launches_do_not_claim_95_percent():
    assert (estimate([1, 5, 2]).confidence, f"{estimate([1, 5, 2]):.0f}") == (0.75, "2 [1, 5]")
    assert f"{estimate([4]):.0f}" == "4"


def test_a_spread_leaves_out_seeds_without_a_value_and_can_say_so():
    assert spread([None, float("nan")]) is None
    assert (float(spread([1, None, 5])), f"{spread([1, None, 5]):.0f}") == (3, "3 [1, 5]")
    assert f"{spread([2, None], out_of=2):.0f}" == "2, in 1 of 2"


def test_a_ratio_is_taken_round_by_round():
    assert f"{ratio([2, 30, 400], [1, 10, 100]):.1f}" == "3.0 [2.0, 4.0]"


@pytest.mark.parametrize(("n", "m"), [(4, 4), (6, 6), (3, 11), (20, 9), (60, 70)])
def test_the_unpaired_interval_ends_where_scipys_rank_sum_test_turns(n, m):
    above, below = np.split(np.random.RandomState(n).lognormal(size=n + m), [n])
    ours = unpaired_ratio(above.tolist(), below.tolist())
    method = "exact" if n < 50 else "asymptotic"
    factors = (ours.low * (1 - 1e-9), ours.low * (1 + 1e-9), ours.high * (1 - 1e-9), ours.high * (1 + 1e-9))
    chances = [stats.mannwhitneyu(above / factor, below, method=method).pvalue for factor in factors]
    assert [chance <= 0.05 for chance in chances] == [True, False, False, True]
    assert ours.confidence == pytest.approx(1 - chances[0])


def test_equal_configs_differ_detectably_at_most_one_time_in_twenty():
    """Over every way to deal twelve launches to two sides, so whatever their distribution."""
    speeds = set(np.random.RandomState(0).lognormal(size=12))
    ratios = [unpaired_ratio(side, list(speeds - set(side))) for side in itertools.combinations(speeds, 6)]
    assert 0.04 < np.mean([not side.low <= 1 <= side.high for side in ratios]) <= 0.05
