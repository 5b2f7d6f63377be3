"""Finds the hosts that stand out in a network test's figures.

A pair is only as good as its worse end, so a host is judged by its best pair. Bandwidth and latency are both
turned into costs, of which less is better, and so are judged alike.
"""

from collections.abc import Callable, Iterator, Sequence
from statistics import median, median_high, median_low

from bench.records import Outlier
from bench.records.network import Links, Matrix

LEAST_HOSTS = 3  # between two, a slow pair could be either's fault
_LINK, _COMPUTE, _PAIR = 0.75, 0.8, 0.6  # the shares of the median below which each stands out
# By how much a latency must pass the median: by these seconds and this share. Less does where the median is
# so low that it is passed many times over, as on RDMA.
_MORE_SECONDS, _MORE_SHARE, _MORE_TIMES, _NOISE = 0.0005, 0.1, 5, 0.0002
# With so much in flight, TCP's window may be what limits a delayed host's bandwidth, and not its link.
_WINDOW_BYTES = 2**20

Costs = dict[tuple[int, int], float]  # by sender and receiver
_DIRECTIONS = ("send", "receive")  # by a host's end of the pair


def link_outliers(links: Links, names: Sequence[str]) -> list[Outlier]:
    """Return the hosts with a slow link, the slowest first, and then those with a long delay."""
    slowness, latencies = _slowness(links), _known(links.latency)
    delayed = [
        Outlier(host, names[host], "latency", min(ends.values()), seconds=min(_of(host, latencies)))
        for host, ends in _stand_out(latencies, _is_delayed).items()
    ]
    in_flight = {one.host: 2 * (one.seconds or 0) / 8 / max(_of(one.host, slowness)) for one in delayed}
    slow = []
    for host, ends in _stand_out(slowness, _is_slow).items():
        direction = "both" if len(ends) == 2 else _DIRECTIONS[min(ends)]
        if in_flight.get(host, 0) < _WINDOW_BYTES:
            slow.append(Outlier(host, names[host], "link", 1 / max(ends.values()), direction))
    return sorted(slow, key=lambda outlier: outlier.ratio) + delayed


def compute_outliers(
    speeds: Sequence[float], worker_hosts: Sequence[int], names: Sequence[str]
) -> Iterator[Outlier]:
    """Yield each rank that computes far more slowly than the median."""
    typical = median_high(speeds)
    for rank, (speed, host) in enumerate(zip(speeds, worker_hosts, strict=True)):
        if speed < _COMPUTE * typical:
            yield Outlier(host, names[host], "compute", speed / typical, rank=rank)


def bad_paths(links: Links, outliers: Sequence[Outlier]) -> dict[str, Costs]:
    """Return the bad pairs that no host explains, with their cost over that of a usual host's best pair.

    The median of all pairs would not do: between two racks, most of them are slow.
    """
    named = {outlier.host for outlier in outliers if outlier.what != "compute"}
    found = {}
    kinds = {"link": (_slowness(links), _is_far_slower), "latency": (_known(links.latency), _is_delayed)}
    for what, (every, is_worse) in kinds.items():
        costs = {pair: cost for pair, cost in every.items() if named.isdisjoint(pair)}
        usual = median_low(_bests(costs, 0).values()) if costs else 0
        found[what] = {pair: cost / usual for pair, cost in costs.items() if is_worse(cost, usual)}
    return {what: paths for what, paths in found.items() if paths}


def _stand_out(costs: Costs, is_worse: Callable[[float, float], bool]) -> dict[int, dict[int, float]]:
    """Return, by host, each end of a pair at which it stands out, with its cost over that of the sound pairs.

    A host is a suspect if even its best pair is bad. It is named only if its pairs with hosts that are no
    suspects are all bad too, since the others may be the ones at fault.
    """
    suspects = []
    for end in (0, 1):
        bests = _bests(costs, end)
        typical = median_low(bests.values())
        suspects.append({host for host, cost in bests.items() if is_worse(cost, typical)})
    sound = [cost for (a, b), cost in costs.items() if a not in suspects[0] and b not in suspects[1]]
    if not sound:
        return {}
    usual = median_high(sound)
    found: dict[int, dict[int, float]] = {}
    for end, other in ((0, 1), (1, 0)):
        for host in sorted(suspects[end]):
            fair = [
                c for pair, c in costs.items() if pair[end] == host and pair[other] not in suspects[other]
            ]
            if fair and is_worse(min(fair), usual):
                found.setdefault(host, {})[end] = median(fair) / usual
    return found


def _bests(costs: Costs, end: int) -> dict[int, float]:
    """Return the cost of each host's best pair, among those that have it at this end."""
    bests: dict[int, float] = {}
    for pair, cost in costs.items():
        bests[pair[end]] = min(cost, bests.get(pair[end], cost))
    return bests


def _is_slow(slowness: float, usual: float) -> bool:
    return _LINK * slowness > usual


def _is_delayed(latency: float, usual: float) -> bool:
    return latency - usual > max(_MORE_SHARE * usual, min(_MORE_SECONDS, max(_MORE_TIMES * usual, _NOISE)))


def _is_far_slower(slowness: float, usual: float) -> bool:
    return _PAIR * slowness > usual


def _of(host: int, costs: Costs) -> list[float]:
    return [cost for pair, cost in costs.items() if host in pair]


def _known(matrix: Matrix) -> Costs:
    return {(a, b): value for a, row in enumerate(matrix) for b, value in enumerate(row) if value is not None}


def _slowness(links: Links) -> Costs:
    return {pair: 1 / rate for pair, rate in _known(links.bits_per_second).items()}
