import numpy as np
import pytest
from scipy import stats

from bench.analysis.statistics import estimate, ratio


@pytest.mark.parametrize("count", [6, 8, 9, 12, 30, 101])
def test_the_interval_is_scipys(count):
    samples = np.random.RandomState(count).lognormal(size=count)
    ours, theirs = estimate(samples.tolist()), stats.quantile_test(samples).confidence_interval(0.95)
    assert (ours.low, ours.median, ours.high) == (theirs.low, np.median(samples), theirs.high)
    assert ours.confidence >= 0.95


def test_few_launches_do_not_claim_95_percent():
    assert (estimate([1, 5, 2]).confidence, f"{estimate([1, 5, 2]):.0f}") == (0.75, "2 [1, 5]")
    assert f"{estimate([4]):.0f}" == "4"


def test_a_ratio_is_taken_round_by_round():
    assert f"{ratio([2, 30, 400], [1, 10, 100]):.1f}" == "3.0 [2.0, 4.0]"
