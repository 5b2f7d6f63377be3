"""What network.json holds: the measurements of the command `network`, and the hosts that stand out."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from bench.errors import Exit
from bench.records.files import NETWORK
from bench.records.formats import NETWORK_FORMAT, write_json
from bench.records.schema import Count, Outlier, Positive

Matrix = list[list[float | None]]  # by sender and then by receiver


@dataclass(frozen=True)
class Links:
    """What was measured between each pair of hosts."""

    bits_per_second: Matrix  # of payload
    latency: Matrix  # in seconds: half a round trip

    @classmethod
    def empty(cls, hosts: int) -> Self:
        return cls([[None] * hosts for _ in range(hosts)], [[None] * hosts for _ in range(hosts)])


@dataclass(frozen=True)
class Host:
    """One host's figures. Each of those about its link is the median over the other hosts."""

    host: int
    name: str
    ranks: Count
    send_bits_per_second: float | None
    receive_bits_per_second: float | None
    latency: float | None
    compute: list[float]  # by rank: FLOP/s, or under `paced` samples a second


@dataclass(frozen=True)
class Collective:
    """One collective at one size, with the figures that nccl-tests gives."""

    collective: str
    bytes: Count
    seconds: Positive
    algbw: Positive  # in bytes a second
    busbw: float
    wrong: int


@dataclass(frozen=True)
class NetworkRecord:
    """The whole of network.json."""

    config: dict[str, Any]
    environment: dict[str, Any]
    started: str
    origin: str
    transport: str
    hosts: list[Host]
    outliers: list[Outlier]
    unchecked: dict[str, str]  # for `link`, `latency` or `compute`, why no host could stand out in it
    links: Links
    collectives: list[Collective]
    notes: list[str]

    @property
    def wrong(self) -> int:
        """The number of elements that the collectives got wrong."""
        return sum(row.wrong for row in self.collectives)

    @property
    def exit_status(self) -> Exit:
        if self.outliers:
            return Exit.CLAIM_FAILED
        return Exit.DIFFERENT if self.wrong else Exit.DONE

    @classmethod
    def from_json(cls, fields: dict[str, Any], source: Path) -> Self:
        return msgspec.convert(NETWORK_FORMAT.migrate(fields, source), cls)

    def write(self, folder: Path) -> None:
        write_json(folder / NETWORK, dataclasses.asdict(self))
