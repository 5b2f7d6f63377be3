"""A run's processes on the other members, as the lead sees them through their reports."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from bench.launch.cluster.member import Follower
from bench.launch.cluster.messages import Inspect, Interrupted, Report, Start, Stop
from bench.launch.process_status import ProcessStatus
from bench.system.clock import Deadline
from bench.system.signals import stop_signals_deferred

_INTERRUPTED = "was interrupted"
_POLL_SECONDS, _SECONDS_TO_ANSWER, _SECONDS_TO_STOP = 0.01, 1, 5


class RemoteProcesses:
    """On one machine, `starts` is empty."""

    def __init__(self, starts: Mapping[Follower, Start], logs: Path) -> None:
        self._starts = starts
        self._logs = logs
        self._statuses = {member: [ProcessStatus(member.name, 0, is_worker=True)] for member in starts}
        self._replies: dict[Follower, Inspect | Stop] = {}
        self._silent: list[Follower] = []

    @contextmanager
    def started(self) -> Iterator[None]:
        for member, start in self._starts.items():
            member.channel.send(start)
        try:
            yield
        finally:
            with stop_signals_deferred():
                # One that is silent by now has already been waited for.
                for member in self._ask(Stop(), _SECONDS_TO_ANSWER if self._silent else _SECONDS_TO_STOP):
                    member.channel.lost = "did not stop its processes"

    def statuses(self, detailed: bool = False) -> list[ProcessStatus]:
        if not self.dead_launchers() and any(m.channel.lost == _INTERRUPTED for m in self._starts):
            raise KeyboardInterrupt
        self._silent = self._ask(Inspect(), _SECONDS_TO_ANSWER) if detailed else []
        dead = self.dead_launchers()
        silent = [_failure(member, "is silent: it froze, or its link is down") for member in self._silent]
        return [status for reported in self._statuses.values() for status in reported] + dead + silent

    def dead_launchers(self) -> list[ProcessStatus]:
        self._read()
        reasons = {member: member.channel.lost for member in self._starts}
        return [_failure(member, how) for member, how in reasons.items() if how and how != _INTERRUPTED]

    def _ask(self, request: Inspect | Stop, timeout: float) -> list[Follower]:
        """Returns those that are not lost, and yet did not answer."""
        deadline, self._replies = Deadline(timeout), {}
        for member in self._starts:
            member.channel.send(request)
        while True:
            self._read()
            waiting = [m for m in self._starts if not m.channel.lost and self._replies.get(m) != request]
            if not waiting or deadline.has_passed():
                return waiting
            time.sleep(_POLL_SECONDS)

    def _read(self) -> None:
        for member in self._starts:
            while message := member.channel.receive():
                if isinstance(message, Interrupted):
                    member.channel.lost = _INTERRUPTED
                elif isinstance(message, Report):
                    self._record(member, message)

    def _record(self, member: Follower, report: Report) -> None:
        if report.reply_to:
            self._replies[member] = report.reply_to
        # A later routine report would lose the details.
        if isinstance(report.reply_to, Inspect) or member not in self._replies:
            self._statuses[member] = report.statuses
        for name, content in report.logs.items():
            if re.fullmatch(r"\w+\.log", name):
                with suppress(OSError), (self._logs / name).open("ab") as log:
                    log.write(content)


def _failure(member: Follower, how: str) -> ProcessStatus:
    return ProcessStatus(member.name, 0, is_worker=True, exitcode=1, error=f"its launcher {how}")
