"""What the launcher learns of a script's data once the steps are compared: a whole epoch, and the next.

Nothing that the script does from here on is held against it, since the check has cut its epoch short. If it
fails or hangs, the verdict only says that the second epoch's order is unknown.
"""

import time
from collections.abc import Callable

from bench.launch.processes import LocalProcesses, ProcessStatus
from bench.system.clock import Deadline
from bench.verify.twin import listing
from bench.verify.twin.mailbox import END, EPOCHS, GAVE_UP, GO_ON, LATER, RELEASED, Mailbox
from bench.verify.twin.messages import Epoch, Side
from bench.verify.twin.verifier import TwinVerifier

_POLL_SECONDS = 0.01
_MOST_UPDATES = 24
_MOST_UPDATES_WITHOUT_A_BATCH = 4


def conclude(
    verifier: TwinVerifier,
    mailbox: Mailbox,
    processes: LocalProcesses,
    *,
    has_twin: bool,
    may_go_on: bool,
    timeout: float,
) -> None:
    """Judge the data, and close the verifier. `may_go_on` means that the script can harm nothing."""
    ranks = [f"rank{rank}" for rank in range(verifier.world_size)]
    why_unseen: str | None = "the script was not followed that far"
    if ranks and not verifier.ledger.is_closed and all(mailbox.has(f"{END}.{rank}") for rank in ranks):
        epilogue = _Epilogue(verifier, mailbox, processes, listing.time_allowed(timeout))
        listings = [epilogue.epochs_of(rank) for rank in ranks]
        verifier.judge_epochs(listings, epilogue.epochs_of(Side.TWIN) if has_twin else None)
        if verifier.awaits_second_epoch and None not in listings:
            why_unseen = epilogue.follow_into_second_epoch(may_go_on)
    verifier.conclude(why_unseen)


class _Epilogue:
    def __init__(
        self, verifier: TwinVerifier, mailbox: Mailbox, processes: LocalProcesses, seconds: float
    ) -> None:
        self._verifier, self._mailbox, self._processes = verifier, mailbox, processes
        # Each process limits its own listing, and the twin's may take as long as all the ranks' together.
        self._listing_ends = Deadline(1.5 * seconds * (verifier.world_size + 4))
        # The first update comes after the script's evaluation and its checkpoint.
        self._seconds_for_an_update = 3 * seconds

    def epochs_of(self, name: str) -> dict[int, Epoch] | None:
        def is_lost() -> bool:
            has_died = any(s.name == name and s.exitcode is not None for s in self._processes.statuses())
            return has_died or self._mailbox.has(f"{GAVE_UP}.{name}")

        file = f"{EPOCHS}.{name}"
        return self._mailbox.read(file) if self._arrives(file, is_lost, self._listing_ends) else None

    def follow_into_second_epoch(self, may_go_on: bool) -> str | None:
        """Return why its beginning was not seen, unless it was, or the script has none."""
        if self._have_all_exited():
            return None
        if not may_go_on:
            return "the script is not run that far where its writes or uploads would be real"
        self._mailbox.post(RELEASED, None)
        self._mailbox.post(GO_ON, None)
        idle = 0
        for number in range(_MOST_UPDATES):
            if not self._arrives(
                f"{LATER}.{number}", self._has_stopped, Deadline(self._seconds_for_an_update)
            ):
                return self._why_no_update()
            self._verifier.judge_later_batches(batches := self._mailbox.read(f"{LATER}.{number}"))
            idle = 0 if batches else idle + 1
            if not self._verifier.awaits_second_epoch:
                return None
            if idle == _MOST_UPDATES_WITHOUT_A_BATCH:
                return "the script trains on without reading its loader again, as itertools.cycle does"
        return f"none could be compared in {_MOST_UPDATES} further updates, with the first cut short"

    def _why_no_update(self) -> str | None:
        if self._have_all_exited():
            return None
        if self._has_stopped():
            return "the script failed when the first was cut short"
        return f"it had not begun {self._seconds_for_an_update:.0f} seconds after the first was cut short"

    def _ranks(self) -> list[ProcessStatus]:
        return [s for s in self._processes.statuses() if s.name not in (Side.TWIN, Side.CONTROL)]

    def _have_all_exited(self) -> bool:
        return all(status.exitcode == 0 for status in self._ranks())

    def _has_stopped(self) -> bool:
        has_failed = any(status.exitcode for status in self._ranks())
        return has_failed or self._have_all_exited() or any(self._mailbox.folder.glob(f"{GAVE_UP}.rank*"))

    def _arrives(self, file: str, is_lost: Callable[[], bool], deadline: Deadline) -> bool:
        while not (self._mailbox.has(file) or is_lost() or deadline.has_passed()):
            time.sleep(_POLL_SECONDS)
        return self._mailbox.has(file)
