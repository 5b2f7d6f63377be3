"""From step times to a choice: which backend, with what settings, and up to how many nodes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from bench.predict.calibration import Calibration
from bench.predict.step_time import LOSSLESS, WRAPPERS, Choice, Cluster, Work, step_seconds

_BUCKETS_MB = (25, 4, 100, 1, 0.25)
# A choice that is later in the order must be this much better. The model cannot tell finer gains.
_LEAST_GAIN = 1.02
_MOST_ACCUMULATION = 64


@dataclass(frozen=True)
class Forecast:
    cluster: Cluster
    choice: Choice
    seconds: float
    samples_per_second: float
    # Over what as many lone ranks would do, with the servers' hosts counted at their cost.
    efficiency: float
    is_validated: bool


@dataclass(frozen=True)
class Adviser:
    work: Work
    calibration: Calibration
    server_cost: float  # of a host that only serves, in nodes

    def forecast(self, cluster: Cluster, choice: Choice) -> Forecast:
        seconds = step_seconds(self.work, cluster, choice, self.calibration.constants)
        samples = self.work.timeline.samples * choice.accumulate * cluster.nodes * cluster.ranks_per_node
        paid = 1 + self.server_cost * choice.server_hosts / cluster.nodes
        efficiency = self.work.alone(choice.accumulate) / seconds / paid
        return Forecast(
            cluster, choice, seconds, samples / seconds, efficiency, self.calibration.covers(cluster, choice)
        )

    def tuned(self, cluster: Cluster, choice: Choice) -> Forecast:
        """At its best bucket size."""
        has_buckets = choice.backend not in ("allreduce", "ddp_powersgd", *WRAPPERS)
        sizes = _BUCKETS_MB if has_buckets else [None]
        return _best(self.forecast(cluster, replace(choice, bucket_mb=size)) for size in sizes)

    def best(self, cluster: Cluster, accumulate: int) -> Forecast:
        """Of the backends that train the same model."""
        choices = [Choice(backend, accumulate=accumulate) for backend in LOSSLESS]
        extras = sorted({cluster.nodes * eighths // 8 for eighths in (1, 2, 4, 6, 8)} - {0})
        choices += [Choice("byteps", server_hosts=extra, accumulate=accumulate) for extra in extras]
        return _best(self.tuned(cluster, choice) for choice in choices)

    def resized(self, forecast: Forecast, nodes: int) -> Forecast:
        """The same backend on that many nodes, with server hosts in proportion."""
        hosts = nodes * forecast.choice.server_hosts // forecast.cluster.nodes
        return self.tuned(
            replace(forecast.cluster, nodes=nodes), replace(forecast.choice, server_hosts=hosts)
        )

    def accumulating_to(self, efficiency: float, cluster: Cluster, accumulate: int) -> Forecast | None:
        """With the least doubling of `accumulate` that reaches `efficiency`."""
        while (forecast := self.best(cluster, accumulate)).efficiency < efficiency:
            if (accumulate := 2 * accumulate) > _MOST_ACCUMULATION:
                return None
        return forecast


def _best(forecasts: Iterator[Forecast]) -> Forecast:
    every = list(forecasts)
    most = max(forecast.efficiency for forecast in every)
    return next(forecast for forecast in every if _LEAST_GAIN * forecast.efficiency >= most)
