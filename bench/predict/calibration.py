"""The step-time model's constants, with the range in which it was validated and its error there.

A study makes a `Calibration` from `Case`s, runs whose step time is known, and `predict` reads it to put a
range around each figure.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import median
from typing import Self

import msgspec

from bench import records
from bench.errors import BadInput, listed, plural
from bench.predict.cluster import Cluster, Constants, Fabric, Strategy
from bench.predict.profiles import Profile
from bench.predict.step_time import step_seconds

# `make tables` writes both: from experiment=prediction, and from published runs on real GPUs.
EMULATED = Path(__file__).parent / "calibration.json"
ON_GPUS = Path(__file__).parent / "on_gpus.json"
COVERAGE = 0.8  # the share of real runs that a range is to hold


@dataclass(frozen=True)
class Scatter:
    """How far single runs scatter, on a cluster of which all is known. The unit is `of_step` of a step."""

    below: float
    above: float
    of_step: float = 1

    def __post_init__(self) -> None:
        if not all(0 <= value < math.inf for value in vars(self).values()):
            raise ValueError(f"its spread is {vars(self)}")

    @classmethod
    def holding(cls, *groups: Sequence[float]) -> Self:
        """Return the narrowest range that holds `COVERAGE` of further runs like each group's distances."""

        def holds(ends: tuple[float, float], group: Sequence[float]) -> bool:
            return is_covered([-ends[0] <= distance <= ends[1] for distance in group])

        sizes = {0, *(math.ceil(1000 * abs(distance)) / 1000 for group in groups for distance in group)}
        ranges = sorted(itertools.product(sizes, sizes), key=sum)
        below, above = next(ends for ends in ranges if all(holds(ends, group) for group in groups))
        return cls(below, above)


def is_covered(inside: Sequence[bool]) -> bool:
    """Return whether a range that held these runs can be expected to hold `COVERAGE` of further ones."""
    return sum(inside) >= min(len(inside), COVERAGE * (len(inside) + 1))


@dataclass(frozen=True)
class Shortfall:
    """How far a real link may fall short of its nominal rate, which only a measurement can tell."""

    tcp_flow_bytes_per_second: float  # every byte may also have to pass through one flow of this rate
    rdma_share: float


@dataclass(frozen=True)
class Case:
    """A run whose step time is known."""

    profile: Profile
    cluster: Cluster
    strategy: Strategy
    seconds: float

    def error(self, constants: Constants) -> float:
        return step_seconds(self.profile, self.cluster, self.strategy, constants) / self.seconds - 1

    def distance(self, constants: Constants) -> float:
        """Return how much longer it took than predicted, as a share of the prediction."""
        return self.seconds / step_seconds(self.profile, self.cluster, self.strategy, constants) - 1


@dataclass(frozen=True)
class Calibration:
    """The fitted constants, their error, and the extent of the runs on which that was measured."""

    constants: Constants
    origin: str
    configurations: int
    median_error: float
    worst_error: float
    backends: list[str]
    most_hosts: int
    most_ranks_per_node: int
    bits_per_second: tuple[float, float]
    longest_latency: float
    spread: Scatter | None = None  # an early file has none, and its worst error serves
    shortfall: Shortfall | None = None  # emulated links have none

    @classmethod
    def of(
        cls,
        constants: Constants,
        origin: str,
        cases: Sequence[Case],
        errors: Sequence[float],
        spread: Scatter,
    ) -> Self:
        """Sum up the `errors` of the `cases`, under constants that were not fitted on them."""
        sizes, rates = sorted(map(abs, errors)), [8 * case.cluster.bytes_per_second for case in cases]
        return cls(
            constants,
            origin,
            configurations=len(cases),
            median_error=round(median(sizes), 4),
            worst_error=round(sizes[-1], 4),
            backends=sorted({case.strategy.algorithm for case in cases}),
            most_hosts=max(case.cluster.nodes + case.strategy.server_hosts for case in cases),
            most_ranks_per_node=max(case.cluster.ranks_per_node for case in cases),
            bits_per_second=(min(rates), max(rates)),
            longest_latency=max(case.cluster.latency for case in cases),
            spread=spread,
        )

    @classmethod
    def read(cls, path: Path = EMULATED) -> Self:
        try:
            return msgspec.convert(records.read_json(path), cls, strict=False)
        except records.READ_ERRORS as error:
            fix = "Give the calibration.json of experiment=prediction."
            raise BadInput(f"calibration={path} cannot be read: {error}. {fix}") from error

    def write(self, path: Path) -> None:
        records.write_json(path, asdict(self))

    def seconds(self, profile: Profile, cluster: Cluster, strategy: Strategy) -> tuple[float, float, float]:
        """Return a step's seconds, and the two ends of its range.

        On real hosts the ends are the same model on the best and the poorest cluster that fit what is known.
        So the range is wide only where the exchange matters. The scatter of single runs is added to both.
        """
        spread = self.spread or Scatter(min(self.worst_error, 0.9), self.worst_error)
        seconds = step_seconds(profile, cluster, strategy, self.constants)
        below, above = (end * spread.of_step * seconds for end in (spread.below, spread.above))
        if cluster.fabric == Fabric.EMULATED:  # whose compute never varies
            least = min(seconds, profile.compute_seconds(strategy.accumulate))
            return seconds, max(seconds - below, least), seconds + above
        best = step_seconds(profile, cluster, strategy, self.constants.without_losses())
        without_overlap = replace(self.constants, interference=1)
        poorest = step_seconds(profile, self.poorest(cluster), strategy, without_overlap)
        return seconds, best - spread.below * spread.of_step * best, poorest + above

    def poorest(self, cluster: Cluster) -> Cluster:
        """Return the cluster with the poorest link that its specification allows for."""
        rate, shortfall = cluster.bytes_per_second, self.shortfall
        if not shortfall or cluster.is_measured or cluster.fabric == Fabric.EMULATED:
            return cluster
        if cluster.fabric == Fabric.RDMA:
            return replace(cluster, bytes_per_second=shortfall.rdma_share * rate)
        return replace(cluster, bytes_per_second=1 / (1 / rate + 1 / shortfall.tcp_flow_bytes_per_second))

    def covers(self, cluster: Cluster, strategy: Strategy) -> bool:
        """Return whether the error was measured on such a backend and cluster."""
        return (
            strategy.algorithm in self.backends
            and cluster.nodes + strategy.server_hosts <= self.most_hosts
            and cluster.ranks_per_node <= self.most_ranks_per_node
            and self.bits_per_second[0] <= 8 * cluster.bytes_per_second <= self.bits_per_second[1]
            and cluster.latency <= self.longest_latency
        )

    def __str__(self) -> str:
        unit, per_unit = ("Gbit/s", 1e9) if self.bits_per_second[0] >= 1e9 else ("Mbit/s", 1e6)
        least, most = (f"{rate / per_unit:g}" for rate in self.bits_per_second)
        return (
            f"On {self.configurations} {self.origin} configurations the error was {self.median_error:.1%} in "
            f"the median and {self.worst_error:.0%} at worst. They had {listed(self.backends)}, at most "
            f"{self.most_hosts} hosts of {plural(self.most_ranks_per_node, 'rank')}, "
            f"and {least} to {most} {unit}."
        )


def fitted(start: Constants, names: Sequence[str], cases: Sequence[Case], pull: float) -> Constants:
    """Fit the named constants. The `pull` towards the start settles any that the cases say nothing of."""
    import numpy as np
    from scipy.optimize import least_squares

    first = np.array([getattr(start, name) for name in names])
    # Each is fitted as a factor on its start, and a share must stay below 1.
    most = [1 / getattr(start, n) if n.endswith(("share", "interference")) else np.inf for n in names]

    def constants(values: Sequence[float]) -> Constants:
        return replace(start, **dict(zip(names, values, strict=True)))

    def residuals(factors: np.ndarray) -> list[float]:
        return [*(case.error(constants(list(factors * first))) for case in cases), *(pull * (factors - 1))]

    # Errors beyond 5% count less and less, so that one odd run does not bend the fit.
    fit = least_squares(residuals, np.ones(len(names)), bounds=(0.01, most), loss="soft_l1", f_scale=0.05)
    return constants([float(f"{value:.3g}") for value in fit.x * first])
