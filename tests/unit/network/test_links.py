"""The order in which hosts meet."""

import itertools

import pytest

from bench.network.links import rounds


@pytest.mark.parametrize("hosts", [1, 2, 3, 4, 7, 16, 1024])
def test_all_hosts_meet_once_in_disjoint_pairs_in_as_few_rounds_as_can_be(hosts):
    schedule = list(rounds(hosts))
    assert len(schedule) == (0 if hosts == 1 else hosts if hosts % 2 else hosts - 1)
    assert all(len({host for pair in pairs for host in pair}) == 2 * len(pairs) for pairs in schedule)
    met = sorted(tuple(sorted(pair)) for pairs in schedule for pair in pairs)
    assert met == list(itertools.combinations(range(hosts), 2))
