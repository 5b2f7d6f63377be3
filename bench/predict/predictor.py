"""Speed and efficiency from step times, and the best settings for a cluster."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from bench.predict.calibration import Calibration
from bench.predict.step_time import LOSSLESS, LOSSY, WRAPPERS, Cluster, Profile, Strategy, step_seconds

WITH_SERVERS = "byteps +hosts"
_BUCKETS_MB = (25, 4, 100, 1, 0.25)
# A choice that is later in the order must be this much better. The model cannot tell finer gains.
_LEAST_GAIN = 1.02
_MOST_ACCUMULATION = 64


@dataclass(frozen=True)
class Prediction:
    cluster: Cluster
    strategy: Strategy
    seconds: float
    samples_per_second: float
    # Over what as many lone ranks would do, with the servers' hosts counted at their cost.
    efficiency: float
    is_validated: bool

    @property
    def cells(self) -> dict[str, Any]:
        return {
            "bucket_mb": self.strategy.bucket_mb,
            "server_hosts": self.strategy.server_hosts,
            "step_ms": 1000 * self.seconds,
            "samples_per_second": self.samples_per_second,
            "efficiency": self.efficiency,
            "origin": "predicted",
            "extrapolated": not self.is_validated,
        }


@dataclass(frozen=True)
class Predictor:
    profile: Profile
    calibration: Calibration
    server_cost: float  # of a host that only serves, in nodes

    def predict(self, cluster: Cluster, strategy: Strategy) -> Prediction:
        seconds = step_seconds(self.profile, cluster, strategy, self.calibration.constants)
        samples = self.profile.timeline.samples * strategy.accumulate * cluster.nodes * cluster.ranks_per_node
        paid = 1 + self.server_cost * strategy.server_hosts / cluster.nodes
        efficiency = self.profile.compute_seconds(strategy.accumulate) / seconds / paid
        is_validated = self.calibration.covers(cluster, strategy)
        return Prediction(cluster, strategy, seconds, samples / seconds, efficiency, is_validated)

    def tuned(self, cluster: Cluster, strategy: Strategy) -> Prediction:
        """At its best bucket size."""
        has_buckets = strategy.backend not in ("allreduce", "ddp_powersgd", *WRAPPERS)
        sizes = _BUCKETS_MB if has_buckets else [None]
        return _best(self.predict(cluster, replace(strategy, bucket_mb=size)) for size in sizes)

    def best(self, cluster: Cluster, accumulate: int) -> Prediction:
        """Of the backends that train the same model."""
        strategies = [Strategy(backend, accumulate=accumulate) for backend in LOSSLESS]
        extras = sorted({cluster.nodes * eighths // 8 for eighths in (1, 2, 4, 6, 8)} - {0})
        strategies += [Strategy("byteps", server_hosts=extra, accumulate=accumulate) for extra in extras]
        return _best(self.tuned(cluster, strategy) for strategy in strategies)

    def every_backend(self, cluster: Cluster, accumulate: int) -> dict[str, Prediction]:
        strategies = {backend: Strategy(backend) for backend in LOSSLESS[:3]}
        strategies[WITH_SERVERS] = Strategy("byteps", server_hosts=cluster.nodes)
        strategies |= {backend: Strategy(backend) for backend in (*LOSSLESS[3:], *WRAPPERS, *LOSSY)}
        return {
            name: self.tuned(cluster, replace(s, accumulate=accumulate)) for name, s in strategies.items()
        }

    def resized(self, prediction: Prediction, nodes: int) -> Prediction:
        """The same backend on that many nodes, with server hosts in proportion."""
        hosts = nodes * prediction.strategy.server_hosts // prediction.cluster.nodes
        strategy = replace(prediction.strategy, server_hosts=hosts)
        return self.tuned(replace(prediction.cluster, nodes=nodes), strategy)

    def accumulating_to(self, efficiency: float, cluster: Cluster, accumulate: int) -> Prediction | None:
        """With the least doubling of `accumulate` that reaches `efficiency`."""
        while (prediction := self.best(cluster, accumulate)).efficiency < efficiency:
            if (accumulate := 2 * accumulate) > _MOST_ACCUMULATION:
                return None
        return prediction


def _best(predictions: Iterator[Prediction]) -> Prediction:
    every = list(predictions)
    most = max(prediction.efficiency for prediction in every)
    return next(prediction for prediction in every if _LEAST_GAIN * prediction.efficiency >= most)
