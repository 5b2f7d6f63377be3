"""A run's processes on the other members, as the lead sees them through their reports."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.launch.cluster.channel import Message
from bench.launch.cluster.roster import Follower
from bench.launch.process_status import ProcessStatus
from bench.launch.supervision import POLL_SECONDS, Elsewhere
from bench.system.clock import Deadline
from bench.system.signals import stop_signals_held

INTERRUPTED = "was interrupted"
_SECONDS_TO_ANSWER, _SECONDS_TO_STOP = 1, 5


class Remote(Elsewhere):
    def __init__(self, orders: Mapping[Follower, Message]) -> None:
        self._orders = orders
        self._seen = {member: [ProcessStatus(member.name, 0, is_worker=True)] for member in orders}
        self._last: dict[Follower, str] = {}
        self._silent: list[Follower] = []
        self._logs = Path()

    @contextmanager
    def started(self, logs: Path) -> Iterator[None]:
        self._logs = logs
        logs.mkdir(exist_ok=True)
        for member, order in self._orders.items():
            member.channel.send("start", **order)
        try:
            yield
        finally:
            with stop_signals_held():
                # One that is silent by now has already been waited for.
                patience = _SECONDS_TO_ANSWER if self._silent else _SECONDS_TO_STOP
                for member in self._ask("stop", "stopped", patience):
                    member.channel.lost = "did not stop its processes"

    def sightings(self, closely: bool = False) -> list[ProcessStatus]:
        self._read()
        if any(member.channel.lost == INTERRUPTED for member in self._orders) and not self._dead():
            raise KeyboardInterrupt
        self._silent = self._ask("look", "looked", _SECONDS_TO_ANSWER) if closely else []
        gone = [_failure(member, "is silent: it froze, or its link is down") for member in self._silent]
        return [sighting for seen in self._seen.values() for sighting in seen] + self._dead() + gone

    def lost(self) -> list[ProcessStatus]:
        time.sleep(2 * POLL_SECONDS)
        self._read()
        return self._dead()

    def _dead(self) -> list[ProcessStatus]:
        fates = ((member, member.channel.lost) for member in self._orders)
        return [_failure(member, how) for member, how in fates if how and how != INTERRUPTED]

    def _ask(self, question: str, answer: str, patience: float) -> list[Follower]:
        """Returns those that are not lost, and yet did not answer."""
        deadline, self._last = Deadline(patience), {}
        for member in self._orders:
            member.channel.send(question)
        while True:
            self._read()
            waiting = [m for m in self._orders if not m.channel.lost and self._last.get(m) != answer]
            if not waiting or deadline.has_passed():
                return waiting
            time.sleep(POLL_SECONDS / 5)

    def _read(self) -> None:
        for member in self._orders:
            while report := member.channel.receive():
                if report["kind"] == "interrupted":
                    member.channel.lost = INTERRUPTED
                    continue
                if report["kind"] != "report":
                    self._last[member] = report["kind"]
                if report["kind"] == "looked" or member not in self._last:
                    self._seen[member] = [ProcessStatus(**fields) for fields in report["seen"]]
                for name, text in report["logs"].items():
                    if re.fullmatch(r"\w+\.log", name):
                        with suppress(OSError), (self._logs / name).open("a", encoding="utf-8") as log:
                            log.write(text)


def _failure(member: Follower, how: str) -> ProcessStatus:
    return ProcessStatus(member.name, 0, is_worker=True, status=1, error=f"its launcher {how}")
