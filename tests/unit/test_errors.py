"""Exit statuses, and the wording that messages share."""

import pytest

from bench.errors import Exit, most_serious


@pytest.mark.parametrize(("statuses", "worst"), [([0, 5], 5), ([5, 3], 3), ([5, 1], 1), ([4, 5], 4), ([], 0)])
def test_a_lack_of_checks_hides_nothing_more_serious(statuses, worst):
    assert most_serious(map(Exit, statuses)) == worst
