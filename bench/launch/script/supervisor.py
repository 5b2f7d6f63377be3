"""Watches one launch of a script, and says whether its ranks run on, have ended or are stuck.

A failure or a stall of the script is raised as `RunFailure`, with the script's own traceback shown. What any
other ending means is left to the caller.
"""

import re
import time
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto

from bench.errors import RunFailure
from bench.launch.processes import ProcessStatus
from bench.launch.script.hindrances import Hindrances
from bench.launch.script.launch import RANKS, Launch, Relaunch
from bench.launch.script.whereabouts import Whereabouts
from bench.launch.supervision import ProcessFailure, blame_exit, is_victim
from bench.probe.mailbox import GAVE_UP, RELAUNCH
from bench.system.console import print_stderr
from bench.system.processes import Deadline

_POLL_SECONDS = 0.01
_SECONDS_TO_SETTLE = 1.0  # when one rank fails, the others follow
_MISMATCH = re.compile(r"op\.preamble\.length|Received data size doesn't match|mismatch between collectives")
_LINES_SHOWN = 60
_TRACEBACK = "Traceback (most recent call last):"


class LaunchState(Enum):
    """How the ranks of a launch are doing, taken together."""

    RUNNING = auto()
    FINISHED = auto()  # all have made the steps
    EXITED = auto()  # all have exited with status 0 before that
    DEADLOCKED = auto()  # they wait for each other, at different places
    MISMATCHED = auto()  # they failed, but only because their collectives did not match


class Supervisor:
    """Call `look` and then `state` in a loop, with `wait` in between, and `restart_clock` after each update.

    `note` is called with whatever the user should know about the launch.
    """

    def __init__(self, launch: Launch, note: Callable[[str], None]) -> None:
        self._launch = launch
        self._deadline = Deadline(launch.script.timeout)
        self.hindrances = Hindrances(launch, note)
        outer_pid = launch.sandbox.outer_pid if launch.sandbox else lambda pid: pid
        self.whereabouts = Whereabouts(launch.mailbox, outer_pid, has_nccl=len(launch.script.gpus) > 1)
        # The statuses by name, as of the last `refresh`. Ranks that the script spawns count as one process.
        self.statuses: dict[str, ProcessStatus] = {}

    @property
    def ranks(self) -> list[ProcessStatus]:
        return [status for name, status in self.statuses.items() if name not in self._launch.companions]

    @property
    def has_failed(self) -> bool:
        return any(status.exitcode for status in self.ranks)

    @property
    def has_exited(self) -> bool:
        """Whether all ranks have exited with status 0."""
        return all(status.exitcode == 0 for status in self.ranks)

    def refresh(self) -> None:
        """Take the statuses. Read the mailbox afterwards, to see all that an ended process has posted."""
        self.statuses = {status.name: status for status in self._launch.processes.statuses()}

    def look(self) -> None:
        """Refresh, and attend to the script's input and its attempts. Raise `Relaunch` if it needs one."""
        self.refresh()
        self.whereabouts.look()
        self._launch.script.standard_input.feed()
        self.hindrances.look()
        if self._launch.mailbox.has(RELAUNCH):
            raise Relaunch(**self._launch.mailbox.read(RELAUNCH))

    def wait(self) -> None:
        """Wait a moment, or until a process has output."""
        self._launch.processes.poll(_POLL_SECONDS)

    def wait_for(self, message: str, is_in_vain: Callable[[], bool], deadline: Deadline) -> bool:
        """Wait for a message in the mailbox, and return whether it came. No failure is raised meanwhile."""
        self.refresh()
        while not (self._launch.mailbox.has(message) or is_in_vain() or deadline.has_passed()):
            self.wait()
            self.refresh()
        return self._launch.mailbox.has(message)

    def restart_clock(self) -> None:
        self._deadline = Deadline(self._launch.script.timeout)

    def is_late(self) -> bool:
        """Return whether the timeout has passed since the clock was restarted."""
        return self._deadline.has_passed()

    def why_given_up(self, name: str = f"{RANKS}*") -> str | None:
        """Return why the listener in this process, or in any rank, has stopped following the script."""
        path = next(self._launch.mailbox.folder.glob(f"{GAVE_UP}.{name}"), None)
        return self._launch.mailbox.read(path.name) if path else None

    def state(self, steps: int) -> LaunchState:
        """Return the state of ranks that are to make `steps`. Raise `RunFailure` if they fail or stall."""
        whereabouts, timeout = self.whereabouts, self._launch.script.timeout
        if self.has_failed:
            self._raise_failure()
            return LaunchState.MISMATCHED
        if 0 < whereabouts.world_size == len(whereabouts.finished(steps)):
            return LaunchState.FINISHED
        if self.has_exited:
            return LaunchState.EXITED
        if whereabouts.are_deadlocked():
            return LaunchState.DEADLOCKED
        if not self.is_late():
            return LaunchState.RUNNING
        if time.monotonic() - whereabouts.moved_at > timeout / 2 and whereabouts.are_all_waiting():
            return LaunchState.DEADLOCKED
        hindrance = self.hindrance_of(self.ranks[0])
        places = whereabouts.describe() or "No rank has called init_process_group"
        raise RunFailure(
            f"the script made no update in timeout={timeout:g} seconds. Raise timeout if it is only slow. "
            f"{places}. {hindrance}".rstrip()
        )

    def hindrance_of(self, status: ProcessStatus) -> str:
        """Return what the launch itself has to do with a process's trouble, as `Hindrances.explain` does."""
        return self.hindrances.explain(self._log_of(status))

    def error_of(self, status: ProcessStatus) -> str | None:
        """Return the error that a process's last traceback ends in, if its log has one."""
        _, found, lines = self._log_of(status).rpartition(_TRACEBACK)
        error = re.search(r"(?m)^\S.*", lines) if found else None
        return error[0].rstrip(".") if error else None

    def show_log(self, status: ProcessStatus) -> None:
        """Print a process's last traceback, or else its last lines."""
        _, found, after = self._log_of(status).rpartition(_TRACEBACK)
        lines = (found + after).splitlines() if found else after.splitlines()[-_LINES_SHOWN:]
        print_stderr("\n".join([f"From {status.name}.log:", *lines]))

    def _raise_failure(self) -> None:
        """Blame a rank that has an error of its own. Return only if all merely lost or mismatched a peer."""
        settled = Deadline(_SECONDS_TO_SETTLE)
        while not settled.has_passed():
            self.wait()
        self.whereabouts.look()
        self.hindrances.look()
        self.hindrances.refuse_if_full()
        self.refresh()
        failed = [replace(status, error=self.error_of(status)) for status in self.ranks if status.exitcode]
        own = [s for s in failed if not (is_victim(s) or _MISMATCH.search(self._log_of(s)))]
        if not own and self.whereabouts.positions:
            return
        blamed = own or failed
        hindrances = [self.hindrance_of(status) for status in blamed]
        self.show_log(blamed[0])
        failure = blame_exit(blamed, self._launch.logs)
        raise ProcessFailure(f"{failure.cause} {next(filter(None, hindrances), '')}".rstrip(), failure.advice)

    def _log_of(self, status: ProcessStatus) -> str:
        # torch.distributed begins each line of a traceback with the rank.
        return re.sub(r"(?m)^\[rank\d+\]: ?", "", self._launch.processes.last_output(status.name))
