"""What a script's ranks are told, and what they report.

Both go by way of one of torch's stores, in which the script's process groups also meet. A report costs a rank
no wait, and needs no collective that could disturb the timing.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import torch.distributed as dist

from bench.config.changes import PaceChange
from bench.harness.journal import RankStep
from bench.harness.stopwatch import Lap
from bench.records import CrossBarrier, Finding, Memory, ScriptLoop, Verdict
from bench.records.timeline import Timeline
from bench.system.collectives import COLLECTIVE_TIMEOUT

LISTENER = "bench.launch.script_run.rank:install"
# Two messages in the mailbox: the first rank's `EngineConfig`, and the timeline to wait out or None.
OPTIONS, PACE = "options", "pace"
RANK_VARIABLE = "LOCKSTEP_RANK"  # since a script may set RANK itself


@dataclass(frozen=True)
class RankSettings:
    """What each rank's listener gets: the launch's facts, and then the run's."""

    mailbox: str
    ranks: int  # that this launch has started
    gpus: int
    gpus_seen: int

    config: dict[str, Any]
    nodes: int  # as the script sees them
    store: tuple[str, int] | None  # its address on a cluster. Otherwise it is a file in the mailbox
    side_interface: str
    time_scale: float
    pace_changes: list[PaceChange]
    records_pace: bool


class StepReport(msgspec.Struct, tag=True):
    """One rank's part of one row of steps.csv."""

    measured: RankStep
    samples: int
    epoch: int
    lr: float
    is_usual: bool
    is_checked: bool


@dataclass
class ExchangeVerdict:
    """The verdict on a script's exchange, which all its ranks share."""

    verdict: Verdict = Verdict.UNCHECKED
    finding: Finding | None = None
    steps_checked: int = 0
    gradient_error: float | None = None
    excused: list[str] = field(default_factory=list)


class EndReport(msgspec.Struct, tag=True):
    """A rank's last report."""

    loop: ScriptLoop
    device: str
    outcome: ExchangeVerdict
    notes: list[str]
    weights_sha256: str | None
    are_finite: bool  # the weights
    memory: tuple[Memory, Memory] | None  # what it holds, and what it needs
    peak_memory_bytes: int
    bytes_sent: float | None  # in a step
    gradient_bytes: int
    cross_barrier: CrossBarrier | None
    seconds_per_sample: float | None  # that a paced rank's passes really needed
    timeline: Timeline | None
    trace: list[tuple[int, list[Lap]]]


def open_store(mailbox: Path, address: tuple[str, int] | None, listener: int | None = None) -> dist.Store:
    """Connect to the launch's store. On a cluster, whoever has the `listener` socket serves it."""
    if address:
        is_server = listener is not None
        return dist.TCPStore(
            *address, None, is_server, COLLECTIVE_TIMEOUT, wait_for_workers=False, master_listen_fd=listener
        )
    store = dist.FileStore(str(mailbox / "store"))
    store.set_timeout(COLLECTIVE_TIMEOUT)
    return store


class Reports:
    """One rank's reports, in their order. The rank posts them, and the supervisors read them."""

    def __init__(self, store: dist.Store, rank: int) -> None:
        self._store = store
        self._keys = (f"reports/{rank}/{number}" for number in itertools.count())
        self._next = next(self._keys)

    def post(self, reports: list[StepReport] | list[EndReport]) -> None:
        self._store.set(self._next, msgspec.msgpack.encode(reports))  # type: ignore[arg-type]
        self._next = next(self._keys)

    def unread(self) -> Iterator[StepReport | EndReport]:
        while self._store.check([self._next]):
            content, self._next = self._store.get(self._next), next(self._keys)
            yield from msgspec.msgpack.decode(content, type=list[StepReport | EndReport])


def why_not_timed(package: str) -> str:
    return (
        f"The script is written for {package} itself, which only `check` can start for it. To time that "
        f"library, run a script that uses DDP with backend={package}."
    )
