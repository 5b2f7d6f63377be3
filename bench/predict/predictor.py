"""Speed, efficiency and memory from step times, and which backends can be told apart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from bench.predict.calibration import Calibration
from bench.predict.cluster import CAN_CROSS, LOSSLESS, LOSSY, WRAPPERS, Cluster, Strategy
from bench.predict.profiles import Profile
from bench.predict.sharding import held_bytes
from bench.predict.step_time import step_seconds

# Those that keep more on each rank come first.
_SHARDED = (Strategy("zero"), *(Strategy("deepspeed", stage=n) for n in (1, 2)), Strategy("fsdp"))
_SHARDED += (Strategy("deepspeed", stage=3),)
_DDP_BUCKETS_MB = (25, 4, 100, 1, 0.25)
# A bucket size that is later in the order must be this much better. The model cannot tell finer gains.
_LEAST_GAIN = 1.02
_MOST_ACCUMULATION = 64


@dataclass(frozen=True)
class Prediction:
    cluster: Cluster
    strategy: Strategy
    samples: int  # in a step
    seconds: float
    low: float
    high: float
    # Over what as many lone ranks would do, with the servers' hosts counted at their cost.
    efficiency: float
    held_bytes: float
    is_validated: bool

    @property
    def samples_per_second(self) -> float:
        return self.samples / self.seconds

    def beats(self, other: "Prediction") -> bool:
        """Even at the slow end of its range, against the fast end of the other's."""
        return self.efficiency * self.seconds / self.high > other.efficiency * other.seconds / other.low


@dataclass(frozen=True)
class Choice:
    """Among the backends that train the same model, and fit into the memory if any does."""

    advised: Prediction  # the plainest that no other beats
    level: Sequence[Prediction]  # the others that none beats
    beaten: Sequence[Prediction]


@dataclass(frozen=True)
class Predictor:
    profile: Profile
    calibration: Calibration
    server_cost: float  # of a host that only serves, in nodes
    cross_barrier: bool = True
    memory_bytes: float = float("inf")
    speed_in_node: float = 1  # over a lone rank's, where the profile is a node's

    def predict(self, cluster: Cluster, strategy: Strategy) -> Prediction:
        seconds, low, high = self.calibration.seconds(self.profile, cluster, strategy)
        samples = self.profile.timeline.samples * strategy.accumulate * cluster.ranks
        paid = 1 + self.server_cost * strategy.server_hosts / cluster.nodes
        efficiency = self.speed_in_node * self.profile.compute_seconds(strategy.accumulate) / seconds / paid
        held = held_bytes(self.profile, cluster.ranks, strategy)
        is_validated = self.calibration.covers(cluster, strategy)
        return Prediction(cluster, strategy, samples, seconds, low, high, efficiency, held, is_validated)

    def tuned(self, cluster: Cluster, strategy: Strategy) -> Prediction:
        """DDP at its best bucket size. `bucketed` and `byteps` choose their own."""
        strategy = replace(strategy, cross_barrier=self.cross_barrier and strategy.backend in CAN_CROSS)
        if strategy.backend in ("ddp", "ddp_fp16", "zero"):
            options = [replace(strategy, bucket_mb=size) for size in _DDP_BUCKETS_MB]
            seconds = {s: step_seconds(self.profile, cluster, s, self.calibration.constants) for s in options}
            strategy = next(s for s in options if seconds[s] <= _LEAST_GAIN * min(seconds.values()))
        return self.predict(cluster, strategy)

    def choice(self, cluster: Cluster, accumulate: int) -> Choice:
        extras = sorted({cluster.nodes * eighths // 8 for eighths in (1, 2, 4, 6, 8)} - {0})
        served = [self.tuned(cluster, Strategy("byteps", None, extra, True, accumulate)) for extra in extras]
        every = self._each(cluster, list(map(Strategy, LOSSLESS)), accumulate)
        every.append(max(served, key=lambda prediction: prediction.efficiency))
        if every[0].held_bytes > self.memory_bytes:
            every = self._each(cluster, _SHARDED, accumulate)
            every = [p for p in every if p.held_bytes <= max(self.memory_bytes, every[-1].held_bytes)]
        beaten = [p for p in every if any(other.beats(p) for other in every)]
        advised, *level = (p for p in every if p not in beaten)
        return Choice(advised, level, beaten)

    def every_backend(self, cluster: Cluster, accumulate: int) -> list[Prediction]:
        strategies = [*map(Strategy, LOSSLESS[:3]), Strategy("byteps", server_hosts=cluster.nodes)]
        strategies += [*map(Strategy, (*LOSSLESS[3:], *WRAPPERS, *LOSSY)), *_SHARDED]
        return self._each(cluster, strategies, accumulate)

    def resized(self, prediction: Prediction, nodes: int) -> Prediction:
        """The same backend on that many nodes, with server hosts in proportion."""
        hosts = nodes * prediction.strategy.server_hosts // prediction.cluster.nodes
        strategy = replace(prediction.strategy, server_hosts=hosts)
        return self.tuned(replace(prediction.cluster, nodes=nodes), strategy)

    def accumulating_to(self, efficiency: float, prediction: Prediction) -> Prediction | None:
        """With the least doubling of its `accumulate` that reaches `efficiency`."""
        while prediction.efficiency < efficiency:
            if (accumulate := 2 * prediction.strategy.accumulate) > _MOST_ACCUMULATION:
                return None
            prediction = self.tuned(prediction.cluster, replace(prediction.strategy, accumulate=accumulate))
        return prediction

    def _each(self, cluster: Cluster, strategies: Sequence[Strategy], accumulate: int) -> list[Prediction]:
        return [self.tuned(cluster, replace(strategy, accumulate=accumulate)) for strategy in strategies]
