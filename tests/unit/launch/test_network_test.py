"""Which host a run's slowdown is blamed on."""

import pytest

from bench.launch.network_test import with_outliers
from bench.records import Outlier, Shift


@pytest.mark.parametrize(("ratio", "blamed"), [(0.6, None), (0.1, "node1")])
def test_a_slowdown_is_blamed_only_on_a_link_that_explains_it(ratio, blamed):
    shift = Shift(15, "network", None, seconds_before=0.12, seconds_after=0.8)
    assert with_outliers(shift, [Outlier(1, "node1", "link", ratio, "both")]).host == blamed
