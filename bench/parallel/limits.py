"""The least time that an exchange can take, in units of one whole gradient over one link."""

from collections.abc import Sequence

FRAME_BYTES = 1514
PAYLOAD_SHARE = 1448 / FRAME_BYTES  # TCP's
_BURST_SECONDS = 0.004


def ring(ranks_per_node: Sequence[int]) -> float:
    """Return the load of a ring all-reduce on a node's link. The ring enters and leaves each node once."""
    ranks = sum(ranks_per_node)
    return 2 * (ranks - 1) / ranks if len(ranks_per_node) > 1 else 0


def parameter_server(senders: Sequence[int], server_hosts: Sequence[int], shares: Sequence[float]) -> float:
    """Return the busiest link's load, if node n pushes `senders[n]` gradients to servers of these shares."""
    loads = []
    for host in {*range(len(senders)), *server_hosts}:
        sent = senders[host] if host < len(senders) else 0
        served = sum(share for where, share in zip(server_hosts, shares, strict=True) if where == host)
        loads.append(sent * (1 - served) + (sum(senders) - sent) * served)
    return max(loads)


def best_split(nodes: int, server_hosts: int) -> float:
    """Return the least load that a server on each node, and more on hosts of their own, can reach."""
    extra = min(server_hosts, nodes)
    return 2 * nodes * (nodes - 1) / (nodes**2 + extra * nodes - 2 * extra)


def best_shares(nodes: int, server_hosts: Sequence[int]) -> list[float]:
    """Return each server's share of the gradient, such that the busiest link carries least."""
    apart = sum(host >= nodes for host in server_hosts)
    weights = [2 * (nodes - 1) if host >= nodes else max(0, nodes - apart) for host in server_hosts]
    if not any(weights):
        weights = [1] * len(server_hosts)
    return [weight / sum(weights) for weight in weights]


def burst_bytes(bits_per_second: float) -> int:
    """Return what an emulated link passes at once after a pause. With less, a late timer would slow it."""
    return max(int(_BURST_SECONDS * bits_per_second / 8), 2 * FRAME_BYTES)
