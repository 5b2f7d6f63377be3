"""How BytePS's keys are split between servers, against the formula in its paper."""

import pytest

from bench.parallel import limits
from bench.parallel.limits import best_shares


@pytest.mark.parametrize("nodes", range(2, 9))
def test_the_split_between_servers_reaches_the_published_limit(nodes):
    for extra in range(nodes + 1):
        hosts = list(range(nodes + extra))
        load = limits.parameter_server([1] * nodes, hosts, best_shares(nodes, hosts))
        assert load == pytest.approx(2 * nodes * (nodes - 1) / (nodes**2 + extra * nodes - 2 * extra))
    for apart in (1, nodes, 2 * nodes):
        hosts = list(range(nodes, nodes + apart))
        assert limits.parameter_server([1] * nodes, hosts, best_shares(nodes, hosts)) == pytest.approx(
            max(1, nodes / apart)
        )
