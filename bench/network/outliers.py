"""Which hosts stand out. A pair is only as good as its worse end, so a host is judged by its best pair."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median, median_high, median_low

from bench.records import Outlier
from bench.records.network import Links, Matrix

LEAST_HOSTS = 3  # between two, a slow pair could be either's fault
_LINK, _COMPUTE, _PAIR = 0.75, 0.8, 0.6  # of the median
# By how much a latency must pass the median: by these seconds and this share. Less does where the median is
# so low that it is passed many times over, as on RDMA.
_MORE_SECONDS, _MORE_SHARE, _MORE_TIMES, _NOISE = 0.0005, 0.1, 5, 0.0002
# With so much in flight, TCP's window may be what limits a delayed host's bandwidth, and not its link.
_WINDOW_BYTES = 2**20

Costs = dict[tuple[int, int], float]  # by sender and receiver; less is better
_SENDING, _RECEIVING = 0, 1


def link_outliers(links: Links, names: Sequence[str]) -> list[Outlier]:
    """The slowest link first, and delays last."""
    slowness, latencies = _slowness(links), _known(links.latency)
    delayed = [
        Outlier(host, names[host], "latency", min(ends.values()), seconds=min(_of(host, latencies)))
        for host, ends in _stand_out(latencies, _is_delayed).items()
    ]
    in_flight = {one.host: 2 * (one.seconds or 0) / 8 / max(_of(one.host, slowness)) for one in delayed}
    slow = []
    for host, ends in _stand_out(slowness, _is_slow).items():
        direction = "both" if len(ends) == 2 else "send" if _SENDING in ends else "receive"
        if in_flight.get(host, 0) < _WINDOW_BYTES:
            slow.append(Outlier(host, names[host], "link", 1 / max(ends.values()), direction))
    return sorted(slow, key=lambda outlier: outlier.ratio) + delayed


def compute_outliers(
    speeds: Sequence[float], worker_hosts: Sequence[int], names: Sequence[str]
) -> Iterator[Outlier]:
    typical = median_high(speeds)
    for rank, (speed, host) in enumerate(zip(speeds, worker_hosts, strict=True)):
        if speed < _COMPUTE * typical:
            yield Outlier(host, names[host], "compute", speed / typical, rank=rank)


def bad_paths(links: Links, outliers: Sequence[Outlier]) -> dict[str, Costs]:
    """By `what`, the pairs that no host explains, with their cost over that of a usual host's best pair.

    The median of all pairs would not do: between two racks, most of them are slow.
    """
    named, found = {outlier.host for outlier in outliers if outlier.what != "compute"}, {}
    kinds = {"link": (_slowness(links), _is_far_slower), "latency": (_known(links.latency), _is_delayed)}
    for what, (every, is_worse) in kinds.items():
        costs = {pair: cost for pair, cost in every.items() if named.isdisjoint(pair)}
        bests: dict[int, float] = {}
        for (host, _), cost in costs.items():
            bests[host] = min(cost, bests.get(host, cost))
        usual = median_low(bests.values()) if bests else 0
        found[what] = {pair: cost / usual for pair, cost in costs.items() if is_worse(cost, usual)}
    return {what: paths for what, paths in found.items() if paths}


def _stand_out(costs: Costs, is_worse: Callable[[float, float], bool]) -> dict[int, dict[int, float]]:
    """By host, the ends of a pair at which it does, each with its cost over that of the sound pairs."""
    by_end: list[dict[int, list[tuple[int, int]]]] = [{}, {}]
    for pair in sorted(costs):
        for end, host in enumerate(pair):
            by_end[end].setdefault(host, []).append(pair)
    bests = [{host: min(map(costs.__getitem__, pairs)) for host, pairs in of.items()} for of in by_end]
    typical = [median_low(best.values()) for best in bests]
    suspects = [{h for h, cost in best.items() if is_worse(cost, typical[e])} for e, best in enumerate(bests)]
    sound = [cost for (a, b), cost in costs.items() if a not in suspects[0] and b not in suspects[1]]
    found: dict[int, dict[int, float]] = {}
    if not sound:
        return found
    usual = median_high(sound)
    for end in (_SENDING, _RECEIVING):
        for host in sorted(suspects[end]):
            fair = [costs[pair] for pair in by_end[end][host] if pair[1 - end] not in suspects[1 - end]]
            if fair and is_worse(min(fair), usual):
                found.setdefault(host, {})[end] = median(fair) / usual
    return found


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
