"""Hands each step of one launch to the verifier, until the script ends, fails or hangs."""

import re
import time
from dataclasses import replace
from pathlib import Path

from bench.errors import RunFailure
from bench.launch.blame import OF_A_VICTIM, blame_exit
from bench.launch.process_status import ProcessStatus
from bench.launch.processes import LocalProcesses
from bench.launch.script import epilogue
from bench.launch.script.whereabouts import Whereabouts
from bench.system.clock import Deadline
from bench.system.progress import Advance, print_stderr
from bench.verify.observations import Doubt
from bench.verify.twin.mailbox import END, GAVE_UP, RELAUNCH, RELEASED, Mailbox
from bench.verify.twin.messages import Side, Strategy
from bench.verify.twin.verifier import TwinVerifier

_POLL_SECONDS = 0.01
_SECONDS_TO_SETTLE = 1.0  # when one rank fails, the others follow
_MISMATCH = re.compile(r"op\.preamble\.length|Received data size doesn't match|mismatch between collectives")
_BYTES_OF_LOG_READ, _LINES_SHOWN = 2**16, 60
_TRACEBACK = "Traceback (most recent call last):"


class Relaunch(Exception):
    """Its argument holds the changes that the strategy needs."""


class Supervisor:
    def __init__(
        self,
        processes: LocalProcesses,
        mailbox: Mailbox,
        logs: Path,
        verifier: TwinVerifier,
        strategy: Strategy,
        timeout: float,
        is_contained: bool,
    ) -> None:
        self._is_contained = is_contained
        self._processes, self._mailbox, self._logs = processes, mailbox, logs
        self._verifier, self._strategy, self._timeout = verifier, strategy, timeout
        self.ranks = Whereabouts(mailbox)
        self._twins = [Side(s.name) for s in processes.statuses() if s.name in (Side.TWIN, Side.CONTROL)]
        self._deadline = Deadline(timeout)

    def run(self, steps: int, advance: Advance) -> None:
        """Raises `RunFailure` if the script fails."""
        verifier = self._verifier
        while not verifier.ledger.is_closed:
            statuses = self._processes.statuses()  # first, so that all that an ended process posted is seen
            self.ranks.look()
            if self._mailbox.has(RELAUNCH):
                raise Relaunch(self._mailbox.read(RELAUNCH))
            if self._judge_next_step():
                self._deadline = Deadline(self._timeout)
                advance(verifier.steps, steps)
            elif not (self._drop_lost_twin(statuses) or self._is_still_going(statuses, steps)):
                break
        epilogue.conclude(
            verifier, self._mailbox, self._processes, has_twin=bool(self._twins), may_go_on=self._is_contained
        )

    def _judge_next_step(self) -> bool:
        if not self._has_next_step(self._twins):
            return False
        mailbox, step = self._mailbox, self._verifier.steps
        ranks = [mailbox.read(f"{step}/rank{rank}") for rank in range(self.ranks.world_size)]
        twin, control, *_ = [*(mailbox.read(f"{step}/{side}") for side in self._twins), None, None]
        self._verifier.judge(ranks, twin, control)
        mailbox.remove_step(step)
        return True

    def _has_next_step(self, twins: list[Side]) -> bool:
        names = [*(f"rank{rank}" for rank in range(self.ranks.world_size or 1)), *twins]
        is_there = all(self._mailbox.has(f"{self._verifier.steps}/{name}") for name in names)
        return is_there and self.ranks.world_size > 0 and not self._mailbox.has(RELEASED)

    def _drop_lost_twin(self, statuses: list[ProcessStatus]) -> bool:
        """Only once the ranks have made the step: if they fail too, the fault is the script's."""
        if not (self._twins and self._has_next_step([])):
            return False
        step, reason = self._verifier.steps, None
        for status in (status for status in statuses if status.name in self._twins):
            if self._mailbox.has(f"{GAVE_UP}.{status.name}"):
                reason = self._mailbox.read(f"{GAVE_UP}.{status.name}")
            elif status.exitcode is None or self._mailbox.has(f"{step}/{status.name}"):
                continue
            elif not (step or self._strategy.sees_all_gpus):
                raise Relaunch({"sees_all_gpus": True})
            elif status.exitcode:
                self._show_log(status)
                reason = (
                    "the script fails as one process with all the ranks' samples, with "
                    f"{self._error_of(status)}. If it takes its batch size or its number of ranks from "
                    "arguments, set them in twin_args."
                )
            else:
                reason = (
                    f"the twin ended before the ranks did: see logs/{status.name}.log. If it takes its "
                    "number of steps from an argument, set that in twin_args."
                )
        if not reason and self._deadline.has_passed():
            reason = f"the twin made no update in timeout={self._timeout:g} seconds."
        if reason:
            self._verifier.ledger.add(
                Doubt(f"From step {step} on nothing was compared with one process: {reason}")
            )
            self._twins, self._deadline = [], Deadline(self._timeout)
        return bool(reason)

    def _is_still_going(self, statuses: list[ProcessStatus], steps: int) -> bool:
        ledger, mailbox, ranks = self._verifier.ledger, self._mailbox, self._of_ranks(statuses)
        for path in mailbox.folder.glob(f"{GAVE_UP}.rank*"):
            ledger.add(Doubt(f"The script could not be followed: {mailbox.read(path.name)}"))
            return False
        if self._has_next_step([]):  # the twin's turn
            time.sleep(_POLL_SECONDS)
            return True
        if any(status.exitcode for status in ranks):
            self._blame()
            return False
        if all(status.exitcode == 0 for status in ranks) or self._have_all_stopped(steps):
            if not self._verifier.steps:
                ledger.add(Doubt("The script ended, and its ranks made no update with a torch optimizer."))
            return False
        is_late = self._deadline.has_passed()
        has_stood_still = time.monotonic() - self.ranks.moved_at > self._timeout / 2
        if self.ranks.are_deadlocked() or (is_late and has_stood_still and self.ranks.are_all_waiting()):
            return self._on_deadlock(steps)
        if is_late:
            raise RunFailure(
                f"the script made no update in timeout={self._timeout:g} seconds. Raise timeout if it is "
                f"only slow. {self.ranks.describe() or 'No rank has called init_process_group'}."
            )
        time.sleep(_POLL_SECONDS)
        return True

    def _on_deadlock(self, steps: int) -> bool:
        if self.ranks.is_one_held_by_the_probe():
            text = (
                f"From step {self._verifier.steps} on the ranks did not all make the same updates, as under "
                "join(), and nothing was compared."
            )
            self._verifier.ledger.add(Doubt(text))
            self._mailbox.post(RELEASED, None)
            self._twins, self._deadline = [], Deadline(self._timeout)
            return True
        if self._stopped(steps):  # the others may be waiting only because the check has stopped one
            text = (
                f"The ranks were not at the same update when the first had made {steps}: "
                f"{self.ranks.describe()}."
            )
            self._verifier.ledger.add(Doubt(text))
        else:
            self._out_of_step()
        return False

    def _out_of_step(self) -> None:
        positions = self.ranks.positions
        rank = min(positions, key=lambda rank: (positions[rank].step, -rank))
        self._verifier.on_deadlock(positions[rank].step, rank, self.ranks.describe())

    def _stopped(self, steps: int) -> list[int]:
        """The ranks that have made all the steps."""
        ends = ((rank, f"{END}.rank{rank}") for rank in range(self.ranks.world_size))
        return [rank for rank, end in ends if self._mailbox.has(end) and self._mailbox.read(end)[0] == steps]

    def _have_all_stopped(self, steps: int) -> bool:
        return 0 < self.ranks.world_size == len(self._stopped(steps)) and not self._has_next_step([])

    def _blame(self) -> None:
        """A rank with an error of its own is the cause. If all only lost a peer, they were out of step."""
        time.sleep(_SECONDS_TO_SETTLE)
        self.ranks.look()
        failed = [
            replace(s, error=self._error_of(s))
            for s in self._of_ranks(self._processes.statuses())
            if s.exitcode
        ]
        own = [
            s for s in failed if not (OF_A_VICTIM.search(s.error or "") or _MISMATCH.search(self._log_of(s)))
        ]
        if not own and self.ranks.positions:
            self._out_of_step()
            return
        self._show_log((own or failed)[0])
        raise blame_exit(own or failed, self._logs)

    def _of_ranks(self, statuses: list[ProcessStatus]) -> list[ProcessStatus]:
        return [status for status in statuses if status.name not in (Side.TWIN, Side.CONTROL)]

    def _log_of(self, status: ProcessStatus) -> str:
        with (self._logs / f"{status.name}.log").open("rb") as log:
            log.seek(max(0, log.seek(0, 2) - _BYTES_OF_LOG_READ))
            return re.sub(r"(?m)^\[rank\d+\]: ?", "", log.read().decode(errors="replace"))

    def _error_of(self, status: ProcessStatus) -> str | None:
        """The first line of its last traceback that is not indented."""
        _, found, lines = self._log_of(status).rpartition(_TRACEBACK)
        error = re.search(r"(?m)^\S.*", lines) if found else None
        return error[0].rstrip(".") if error else None

    def _show_log(self, status: ProcessStatus) -> None:
        _, found, after = self._log_of(status).rpartition(_TRACEBACK)
        lines = (found + after).splitlines() if found else after.splitlines()[-_LINES_SHOWN:]
        print_stderr("\n".join([f"From {status.name}.log:", *lines]))
