"""The message sizes of the collectives that `network` times."""

import pytest

from bench.network.collectives import shares


@pytest.mark.parametrize(("ranks", "first"), [(2, 512), (3, 340), (6, 168), (24, 40), (128, 8)])
def test_a_ranks_share_is_the_most_that_is_a_multiple_of_16_bytes(ranks, first):
    assert shares(ranks)[0] == first
    assert not any(4 * share % 16 for share in shares(ranks))
