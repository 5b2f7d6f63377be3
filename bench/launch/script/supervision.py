"""Hands each step of one launch to the verifier, until the script ends, fails or hangs."""

import re
import time
from dataclasses import replace

from bench.errors import RunFailure, plural
from bench.launch.processes import ProcessStatus
from bench.launch.script import epilogue
from bench.launch.script.hindrances import Hindrances
from bench.launch.script.sides import Launch
from bench.launch.script.whereabouts import Whereabouts
from bench.launch.supervision import blame_exit, exit_reason, is_victim
from bench.system.clock import Deadline
from bench.system.progress import Advance, print_stderr
from bench.verify.observations import Doubt
from bench.verify.twin.mailbox import END, GAVE_UP, RELAUNCH, RELEASED
from bench.verify.twin.messages import Side
from bench.verify.twin.verifier import TwinVerifier

_POLL_SECONDS = 0.01
_SECONDS_TO_SETTLE = 1.0  # when one rank fails, the others follow
_MISMATCH = re.compile(r"op\.preamble\.length|Received data size doesn't match|mismatch between collectives")
_LINES_SHOWN = 60
_TRACEBACK = "Traceback (most recent call last):"


class Relaunch(Exception):
    """Its argument holds the changes that the strategy needs."""


class Supervisor:
    def __init__(self, launch: Launch, verifier: TwinVerifier) -> None:
        self._spec, self._strategy, self._verifier = launch.spec, launch.strategy, verifier
        self._processes, self._mailbox, self._logs = launch.processes, launch.mailbox, launch.logs
        self._timeout = launch.spec.config.timeout
        self._hindrances = Hindrances(launch)
        self.ranks = Whereabouts(launch.mailbox, launch.pid_of_rank, has_nccl=len(launch.spec.gpus) > 1)
        names = [status.name for status in launch.processes.statuses()]
        self._twins = [Side(name) for name in names if name in (Side.TWIN, Side.CONTROL)]
        self._deadline = Deadline(self._timeout)

    def run(self, steps: int, advance: Advance) -> None:
        """Raises `RunFailure` if the script fails."""
        verifier = self._verifier
        while not verifier.ledger.is_closed:
            statuses = self._processes.statuses()  # first, so that all that an ended process posted is seen
            self.ranks.look()
            self._spec.standard_input.feed()
            verifier.ledger.add(*self._hindrances.look())
            if self._mailbox.has(RELAUNCH):
                raise Relaunch(self._mailbox.read(RELAUNCH))
            if self._judge_next_step():
                self._deadline = Deadline(self._timeout)
                advance(verifier.steps, steps)
            elif not (self._drop_lost_twin(statuses) or self._is_still_going(statuses, steps)):
                break
        epilogue.conclude(
            verifier,
            self._mailbox,
            self._processes,
            has_twin=bool(self._twins),
            may_go_on=self._spec.is_contained,
            timeout=self._timeout,
        )
        if not verifier.ledger.is_closed:  # a checkpoint may have failed on the way to the second epoch
            self._hindrances.prepare_for_writes()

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
                self._hindrances.refuse_if_full(reason)
            elif status.exitcode is None or self._mailbox.has(f"{step}/{status.name}"):
                continue
            elif status.exitcode >= 0 and not (step or self._strategy.sees_all_gpus):
                raise Relaunch({"sees_all_gpus": True})
            elif status.exitcode:
                reason = self._why_twin_failed(status)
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

    def _why_twin_failed(self, status: ProcessStatus) -> str:
        hindrance = self._hindrances.explain(self._log_of(status))
        self._show_log(status)
        if (status.exitcode or 0) < 0:
            return f"the twin {exit_reason(status)}. It takes all the ranks' samples at once."
        error = self._error_of(status) or f"exit status {status.exitcode}"
        advice = hindrance or (
            "If it takes its batch size or its number of ranks from arguments, set them in twin_args."
        )
        return f"the script fails as one process with all the ranks' samples, with {error}. {advice}"

    def _is_still_going(self, statuses: list[ProcessStatus], steps: int) -> bool:
        ledger, mailbox, ranks = self._verifier.ledger, self._mailbox, self._of_ranks(statuses)
        for path in mailbox.folder.glob(f"{GAVE_UP}.rank*"):
            self._hindrances.refuse_if_full(reason := mailbox.read(path.name))
            ledger.add(Doubt(f"The script could not be followed: {reason}"))
            return False
        if self._has_next_step([]):  # the twin's turn
            self._processes.poll(_POLL_SECONDS)
            return True
        if any(status.exitcode for status in ranks):
            self._blame()
            return False
        if self._have_all_stopped(steps):
            return False
        if all(status.exitcode == 0 for status in ranks):
            self._on_own_end(ranks[0], steps)
            return False
        is_late = self._deadline.has_passed()
        has_stood_still = time.monotonic() - self.ranks.moved_at > self._timeout / 2
        if self.ranks.are_deadlocked() or (is_late and has_stood_still and self.ranks.are_all_waiting()):
            return self._on_deadlock(steps)
        if is_late:
            hindrance = self._hindrances.explain(self._log_of(ranks[0]))
            places = self.ranks.describe() or "No rank has called init_process_group"
            raise RunFailure(
                f"the script made no update in timeout={self._timeout:g} seconds. Raise timeout if it is "
                f"only slow. {places}. {hindrance}".rstrip()
            )
        self._processes.poll(_POLL_SECONDS)
        return True

    def _on_own_end(self, first: ProcessStatus, steps: int) -> None:
        """All ranks have exited with status 0. That is a pass only if they had finished their training."""
        made, ledger = self._verifier.steps, self._verifier.ledger
        if not made:
            hindrance = self._hindrances.explain(self._log_of(first))
            text = f"The script ended, and its ranks made no update with a torch optimizer. {hindrance}"
            ledger.add(Doubt(text.rstrip()))
        for rank in range(self.ranks.world_size if made else 0):
            if how := self.ranks.how_it_quit(rank):
                text = (
                    f"The script ended early, after {made} of {plural(steps, 'update')}: rank {rank} quit "
                    f"with status 0, {how}. If that is the end of its training, use steps={made}."
                )
                ledger.add(Doubt(text))
                return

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
        settled = Deadline(_SECONDS_TO_SETTLE)
        while not settled.has_passed():
            self._processes.poll(_POLL_SECONDS)
        self.ranks.look()
        self._verifier.ledger.add(*self._hindrances.look())
        self._hindrances.refuse_if_full()
        failed = [
            replace(s, error=self._error_of(s))
            for s in self._of_ranks(self._processes.statuses())
            if s.exitcode
        ]
        own = [s for s in failed if not (is_victim(s) or _MISMATCH.search(self._log_of(s)))]
        if not own and self.ranks.positions:
            self._out_of_step()
            return
        hindrances = [self._hindrances.explain(self._log_of(status)) for status in own or failed]
        self._show_log((own or failed)[0])
        failure = blame_exit(own or failed, self._logs)
        if hindrance := next(filter(None, hindrances), None):
            raise RunFailure(str(failure).replace(failure.cause, f"{failure.cause} {hindrance}"))
        raise failure

    def _of_ranks(self, statuses: list[ProcessStatus]) -> list[ProcessStatus]:
        return [status for status in statuses if status.name not in (Side.TWIN, Side.CONTROL)]

    def _log_of(self, status: ProcessStatus) -> str:
        return re.sub(r"(?m)^\[rank\d+\]: ?", "", self._processes.last_output(status.name))

    def _error_of(self, status: ProcessStatus) -> str | None:
        """The first line of its last traceback that is not indented."""
        _, found, lines = self._log_of(status).rpartition(_TRACEBACK)
        error = re.search(r"(?m)^\S.*", lines) if found else None
        return error[0].rstrip(".") if error else None

    def _show_log(self, status: ProcessStatus) -> None:
        _, found, after = self._log_of(status).rpartition(_TRACEBACK)
        lines = (found + after).splitlines() if found else after.splitlines()[-_LINES_SHOWN:]
        print_stderr("\n".join([f"From {status.name}.log:", *lines]))
