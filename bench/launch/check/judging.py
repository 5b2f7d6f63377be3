"""Follows one launch of a check, and hands what the ranks and the twin post to the verifier.

First come the steps. If the ranks end before the last, that may be a finding or a doubt. If the twin is lost,
they go on alone. A finding does not end the launch, since there may be others. But if only the data is left
to judge, the steps are cut to a few.

Then comes the epilogue, in which each process lists a whole epoch, and the ranks may run on into their
second. Nothing that the script does there is held against it, since the check has cut its epoch short. If it
fails or hangs, the verdict only says that the second epoch's order is unknown.
"""

from bench.errors import RunFailure, format_error, plural
from bench.launch.check import blame
from bench.launch.processes import ProcessStatus
from bench.launch.script.launch import Launch, Relaunch
from bench.launch.script.supervisor import LaunchState, Supervisor
from bench.launch.supervision import exit_reason
from bench.probe.mailbox import END
from bench.simulator import GAP
from bench.system.console import Advance
from bench.system.processes import Deadline
from bench.verify.evidence.twin import Epoch
from bench.verify.ledger import Doubt, Note
from bench.verify.twin import listing
from bench.verify.twin.evaluations import EVALUATED
from bench.verify.twin.findings import LAST_STEP
from bench.verify.twin.protocol import EPOCHS, FOR_TWIN, GO_ON, LATER, RELEASED, LaunchStrategy, Side
from bench.verify.twin.step_judge import NeedsControl
from bench.verify.twin.verifier import TwinVerifier

# The twin may have made the step after the one that is being judged, and so hears of an earlier end too late.
_STEPS_TO_WIND_DOWN = 2
_MOST_LATER_UPDATES = 24
_MOST_UPDATES_WITHOUT_A_BATCH = 4
_WITHOUT_A_LOADER = (
    "That is a limit of Lockstep's: with no DataLoader, the twin gets the ranks' inputs only where they "
    "enter the model, and other tensors of the batch keep one rank's size. Take the batches from a "
    "DataLoader, or give the twin the whole batch's size in twin_args."
)
_NOT_THAT_FAR = "the script was not followed that far"


class Referee:
    """Judges one launch. It raises `RunFailure` if the script fails, and `Relaunch` if it needs another."""

    def __init__(self, launch: Launch, strategy: LaunchStrategy, verifier: TwinVerifier, steps: int) -> None:
        self._launch = launch
        self._script = launch.script
        self._mailbox = launch.mailbox
        self._strategy = strategy
        self._verifier = verifier
        self._steps = steps
        self._supervisor = Supervisor(launch, lambda text: verifier.ledger.add(Note(text)))
        self._whereabouts = self._supervisor.whereabouts
        self._twins = list(launch.companions)  # those that still take part

    def run(self, advance: Advance) -> None:
        """Judge the steps and the data, and close the verifier."""
        verifier = self._verifier
        try:
            self._judge_steps(advance)
        except RunFailure as failure:
            self._on_failure(failure)
            verifier.conclude(_NOT_THAT_FAR)
            return
        why_no_second_epoch = self._judge_epochs()
        if self._mailbox.has(EVALUATED):
            verifier.ledger.add(Note(self._mailbox.read(EVALUATED)))
        verifier.conclude(why_no_second_epoch)
        if not (verifier.ledger.is_closed or verifier.ledger.findings):
            # A checkpoint may have failed on the way to the second epoch.
            self._supervisor.hindrances.prepare_for_writes()

    def _on_failure(self, failure: RunFailure) -> None:
        """Raise the failure of the ranks again, unless it is our own doing, or there is a finding already."""
        ranks = self._supervisor.ranks
        # Ranks that merely stall have no error, unless the simulator has refused one of their threads.
        reasons = [self._fault_of_ours(status) for status in ranks if status.exitcode]
        reason = next(filter(None, reasons), None) if reasons else self._gap_in_ranks()
        if str(failure).startswith(GAP):
            self._doubt(str(failure))
        elif reason:
            self._doubt(reason)
        elif self._verifier.ledger.findings:
            after = plural(self._verifier.steps, "update")
            self._doubt(f"Nothing after {after} was checked, since {format_error(failure)}")
        else:
            raise failure

    def _fault_of_ours(self, status: ProcessStatus) -> str | None:
        log = self._launch.log_of(status.name)
        device = None if status.name in self._launch.companions else self._script.devices.kind
        return blame.fault_of_ours(status.name, log, status.exitcode, device)

    def _gap_in_ranks(self) -> str | None:
        return blame.gap_in("\n".join(self._launch.log_of(status.name) for status in self._supervisor.ranks))

    def _doubt(self, text: str) -> None:
        self._verifier.ledger.add(Doubt(text))

    # The steps.

    def _judge_steps(self, advance: Advance) -> None:
        while not self._verifier.ledger.is_closed:
            self._supervisor.look()
            if self._has_next_step(self._twins):
                self._judge_next_step()
                advance(self._verifier.steps, self._steps)
            elif not (self._drop_lost_twin() or self._wait_for_more()):
                break

    def _has_next_step(self, twins: list[str]) -> bool:
        """Return whether all ranks, and these twins, have posted the step that is to be judged next."""
        ranks = [f"rank{rank}" for rank in range(self._whereabouts.world_size)]
        is_there = all(self._mailbox.has(f"{self._verifier.steps}/{name}") for name in (*ranks, *twins))
        return bool(ranks) and is_there and not self._mailbox.has(RELEASED)

    def _judge_next_step(self) -> None:
        mailbox, step = self._mailbox, self._verifier.steps
        ranks = [mailbox.read(f"{step}/rank{rank}") for rank in range(self._whereabouts.world_size)]
        twins = {name: mailbox.read(f"{step}/{name}") for name in self._twins}
        try:
            self._verifier.judge(ranks, twins.get(Side.TWIN), twins.get(Side.CONTROL))
        except NeedsControl:
            raise Relaunch(with_control=True) from None
        last = self._verifier.steps + _STEPS_TO_WIND_DOWN
        if last < self._steps and self._verifier.ledger.has_nothing_but_data(step + 1):
            self._steps = last
            mailbox.post(LAST_STEP, last)
        mailbox.remove_step(step)
        self._supervisor.restart_clock()

    def _drop_lost_twin(self) -> bool:
        """Go on without the twins if one will never make the next step, and return whether that is so.

        It is asked only once the ranks have made the step: if they fail too, the fault is the script's.
        """
        if not (self._twins and self._has_next_step([])):
            return False
        reason = None
        for name in self._twins:
            reason = self._why_lost(self._supervisor.statuses[name]) or reason
        if not reason and self._supervisor.is_late():
            reason = f"the twin made no update in timeout={self._script.timeout:g} seconds."
        if reason:
            self._go_on_without_twins(f"nothing was compared with one process: {reason}")
        return bool(reason)

    def _go_on_without_twins(self, why: str) -> None:
        self._doubt(f"From step {self._verifier.steps} on {why}")
        self._twins = []
        self._supervisor.restart_clock()

    def _why_lost(self, twin: ProcessStatus) -> str | None:
        """Return why a twin will not post the next step, or None if it has or still may."""
        supervisor, step = self._supervisor, self._verifier.steps
        reason = supervisor.why_given_up(twin.name)
        if reason is not None:
            supervisor.hindrances.refuse_if_full(reason)
            return blame.in_words(reason, twin.name)
        if twin.exitcode is None or self._mailbox.has(f"{step}/{twin.name}"):
            return None
        ours = self._fault_of_ours(twin) if twin.exitcode else None
        if ours:
            return ours
        error = supervisor.error_of(twin) or f"exit status {twin.exitcode}"
        has_trained = bool(twin.exitcode) and blame.is_about_shapes(error)  # so it is not the GPUs' number
        if has_trained and not self._mailbox.read(f"{step}/rank0").batches:
            return f"the twin failed with {error}. {_WITHOUT_A_LOADER}"
        if twin.exitcode >= 0 and step == 0 and not has_trained and not self._strategy.sees_all_gpus:
            raise Relaunch(sees_all_gpus=True)
        if twin.exitcode == 0:
            return (
                f"the twin ended before the ranks did: see logs/{twin.name}.log. If it takes its number of "
                "steps from an argument, set that in twin_args."
            )
        hindrance = supervisor.hindrances.explain(twin)
        supervisor.show_log(twin)
        if twin.exitcode < 0:
            return f"the twin {exit_reason(twin)}. It takes all the ranks' samples at once."
        advice = hindrance or (
            "If it takes its batch size or its number of ranks from arguments, set them in twin_args."
        )
        return f"the script fails as one process with all the ranks' samples, with {error}. {advice}"

    def _wait_for_more(self) -> bool:
        """Wait a moment if another step may come, and return whether one may. If not, record why."""
        supervisor = self._supervisor
        reason = supervisor.why_given_up()
        if reason is not None:
            supervisor.hindrances.refuse_if_full(reason)
            self._doubt(f"The script could not be followed: {blame.in_words(reason, 'rank*')}")
            return False
        is_twins_turn = self._has_next_step([])
        match LaunchState.RUNNING if is_twins_turn else supervisor.state(self._steps):
            case LaunchState.RUNNING:
                supervisor.wait()
                return True
            case LaunchState.FINISHED:
                return self._has_next_step([])  # they may have posted their last just now
            case LaunchState.EXITED:
                self._on_exit()
            case LaunchState.DEADLOCKED:
                return self._on_deadlock()
            case LaunchState.MISMATCHED:
                self._report_out_of_step()
        return False

    def _on_exit(self) -> None:
        """Doubt ranks that have all exited with status 0, unless they had finished their training."""
        made = self._verifier.steps
        if not made:
            hindrance = self._supervisor.hindrances.explain(self._supervisor.ranks[0])
            text = f"The script ended, and its ranks made no update with a torch optimizer. {hindrance}"
            self._doubt(self._gap_in_ranks() or text.rstrip())
            return
        for rank in range(self._whereabouts.world_size):
            how = self._whereabouts.how_it_quit(rank)
            if how:
                self._doubt(
                    f"The script ended early, after {made} of {plural(self._steps, 'update')}: rank {rank} "
                    f"quit with status 0, {how}. If that is the end of its training, use steps={made}."
                )
                return

    def _on_deadlock(self) -> bool:
        """Report a deadlock, unless the check itself caused it. Return whether the ranks can go on."""
        if any(p.operation == FOR_TWIN and p.is_inside for p in self._whereabouts.positions.values()):
            self._mailbox.post(RELEASED, None)
            self._go_on_without_twins(
                "the ranks did not all make the same updates, as under join(), and nothing was compared."
            )
            return True
        if self._whereabouts.finished(self._steps):  # the others may wait only because the check stopped one
            self._doubt(
                f"The ranks were not at the same update when the first had made {self._steps}: "
                f"{self._whereabouts.describe()}."
            )
        else:
            self._report_out_of_step()
        return False

    def _report_out_of_step(self) -> None:
        positions = self._whereabouts.positions
        behind = min(positions, key=lambda rank: (positions[rank].step, -rank))
        places, mismatch = self._whereabouts.describe(), self._supervisor.mismatch().rstrip(".")
        self._verifier.data.on_deadlock(
            positions[behind].step, behind, f"{places} ({mismatch})" if mismatch else places
        )

    # The epilogue.

    def _judge_epochs(self) -> str | None:
        """Judge the data. Return why a second epoch was not seen, unless it was, or the script has none."""
        verifier = self._verifier
        ranks = [f"rank{rank}" for rank in range(verifier.world_size)]
        if ranks and not verifier.ledger.is_closed and all(self._mailbox.has(f"{END}.{r}") for r in ranks):
            seconds = listing.time_allowed(self._script.timeout)
            # Each process limits its own listing, and the twin's may take as long as all the ranks' together.
            deadline = Deadline(1.5 * seconds * (len(ranks) + 4))
            listings = [self._epochs_of(rank, deadline) for rank in ranks]
            are_listed = None not in listings  # or else the twin waits in vain for what they know
            of_twin = self._epochs_of(Side.TWIN, deadline) if self._twins and are_listed else None
            verifier.data.judge_epochs(listings, of_twin)
            if verifier.data.awaits_second_epoch and are_listed:
                # The first update comes after the script's evaluation and its checkpoint.
                return self._follow_into_second_epoch(3 * seconds)
        return _NOT_THAT_FAR

    def _epochs_of(self, name: str, deadline: Deadline) -> dict[int, Epoch] | None:
        """Wait for a process's listing of its loaders, and return it, or None if it never comes."""
        supervisor, message = self._supervisor, f"{EPOCHS}.{name}"

        def is_lost() -> bool:
            has_died = name in supervisor.statuses and supervisor.statuses[name].exitcode is not None
            return has_died or supervisor.why_given_up(name) is not None

        return self._mailbox.read(message) if supervisor.wait_for(message, is_lost, deadline) else None

    def _follow_into_second_epoch(self, seconds_for_an_update: float) -> str | None:
        """Cut the first epoch short, and judge the batches that follow. Return as `_judge_epochs` does."""
        supervisor, verifier = self._supervisor, self._verifier

        def has_stopped() -> bool:
            return supervisor.has_failed or supervisor.has_exited or supervisor.why_given_up() is not None

        supervisor.refresh()
        if supervisor.has_exited:
            return None
        if not self._script.is_contained:
            return "the script is not run that far where its writes or uploads would be real"
        self._mailbox.post(RELEASED, None)
        self._mailbox.post(GO_ON, None)
        idle = 0
        for number in range(_MOST_LATER_UPDATES):
            if not supervisor.wait_for(f"{LATER}.{number}", has_stopped, Deadline(seconds_for_an_update)):
                if supervisor.has_exited:
                    return None
                if has_stopped():
                    return "the script failed when the first was cut short"
                return f"it had not begun {seconds_for_an_update:.0f} seconds after the first was cut short"
            batches = self._mailbox.read(f"{LATER}.{number}")
            verifier.data.judge_later_batches(batches)
            idle = 0 if batches else idle + 1
            if not verifier.data.awaits_second_epoch:
                return None
            if idle == _MOST_UPDATES_WITHOUT_A_BATCH:
                return "the script trains on without reading its loader again, as itertools.cycle does"
        return f"none could be compared in {_MOST_LATER_UPDATES} further updates, with the first cut short"
