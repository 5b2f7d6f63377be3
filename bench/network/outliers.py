"""Which hosts stand out. A pair is only as good as its worse end, so a host is judged by its best pair."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median, median_high, median_low

from bench.records import Outlier
from bench.records.network import Links, Matrix

LEAST_HOSTS = 3  # between two, a slow pair could be either's fault
_LINK, _COMPUTE, _PAIR = 0.75, 0.8, 0.6  # of the median
_MORE_SECONDS, _MORE_SHARE = 0.0005, 0.1  # of latency: both must be passed

Costs = dict[tuple[int, int], float]  # by sender and receiver; less is better
_SENDING, _RECEIVING = 0, 1


def link_outliers(links: Links, names: Sequence[str]) -> list[Outlier]:
    """The slowest link first, and delays last."""
    slow, delayed = _stand_out(_slowness(links), _is_slow), _stand_out(_known(links.latency), _is_delayed)
    found = []
    for host, ends in slow.items():
        direction = "both" if len(ends) == 2 else "send" if _SENDING in ends else "receive"
        found.append(Outlier(host, names[host], "link", 1 / max(ends.values()), direction))
    found.sort(key=lambda outlier: outlier.ratio)
    return found + [Outlier(h, names[h], "latency", min(ends.values())) for h, ends in delayed.items()]


def compute_outliers(
    speeds: Sequence[float], worker_hosts: Sequence[int], names: Sequence[str]
) -> Iterator[Outlier]:
    typical = median_high(speeds)
    for rank, (speed, host) in enumerate(zip(speeds, worker_hosts, strict=True)):
        if speed < _COMPUTE * typical:
            yield Outlier(host, names[host], "compute", speed / typical, rank=rank)


def slow_pairs(links: Links, outliers: Sequence[Outlier]) -> list[tuple[int, int]]:
    """Those that no host explains, the slowest first."""
    named = {outlier.host for outlier in outliers if outlier.what == "link"}
    costs = {pair: cost for pair, cost in _slowness(links).items() if named.isdisjoint(pair)}
    typical = median(costs.values()) if costs else 0
    return sorted((pair for pair in costs if _PAIR * costs[pair] > typical), key=lambda pair: -costs[pair])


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
    return latency - usual > max(_MORE_SECONDS, _MORE_SHARE * usual)


def _known(matrix: Matrix) -> Costs:
    return {(a, b): value for a, row in enumerate(matrix) for b, value in enumerate(row) if value is not None}


def _slowness(links: Links) -> Costs:
    return {pair: 1 / rate for pair, rate in _known(links.bits_per_second).items()}
