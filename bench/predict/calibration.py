"""The step-time model's constants, with the range in which it was validated and its error there."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import msgspec

from bench import records
from bench.errors import BadInput
from bench.predict.step_time import Cluster, Constants, Strategy

PACKAGED = Path(__file__).parent / "calibration.json"


@dataclass(frozen=True)
class Calibration:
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

    @classmethod
    def read(cls, path: Path = PACKAGED) -> Self:
        try:
            return msgspec.convert(records.read_json(path), cls, strict=False)
        except records.READ_ERRORS as error:
            fix = "Give the calibration.json of experiment=prediction."
            raise BadInput(f"calibration={path} cannot be read: {error}. {fix}") from error

    def write(self, path: Path) -> None:
        records.write_json(path, dataclasses.asdict(self))

    def covers(self, cluster: Cluster, strategy: Strategy) -> bool:
        return (
            strategy.backend in self.backends
            and cluster.nodes + strategy.server_hosts <= self.most_hosts
            and cluster.ranks_per_node <= self.most_ranks_per_node
            and self.bits_per_second[0] <= 8 * cluster.bytes_per_second <= self.bits_per_second[1]
            and cluster.latency <= self.longest_latency
        )

    def __str__(self) -> str:
        least, most = (f"{rate / 1e6:g}" for rate in self.bits_per_second)
        return (
            f"On {self.configurations} {self.origin} configurations the error was {self.median_error:.1%} in "
            f"the median and {self.worst_error:.1%} at worst. They had {', '.join(self.backends)}; at most "
            f"{self.most_hosts} hosts and {self.most_ranks_per_node} ranks a node; {least} to {most} Mbit/s; "
            f"and at most {1000 * self.longest_latency:g} ms."
        )
