"""The least time that an exchange can take, in units of one whole gradient over one link."""

from collections.abc import Sequence


def ring(ranks_per_node: Sequence[int]) -> float:
    """A ring enters and leaves each node once."""
    ranks = sum(ranks_per_node)
    return 2 * (ranks - 1) / ranks if len(ranks_per_node) > 1 else 0


def parameter_server(senders: Sequence[int], server_hosts: Sequence[int], shares: Sequence[float]) -> float:
    """The busiest link's load, when node n pushes `senders[n]` gradients and each server sums its share."""
    loads = []
    for host in {*range(len(senders)), *server_hosts}:
        own = senders[host] if host < len(senders) else 0
        served = sum(share for where, share in zip(server_hosts, shares, strict=True) if where == host)
        loads.append(own * (1 - served) + (sum(senders) - own) * served)
    return max(loads)
