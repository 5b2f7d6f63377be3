"""What the launcher learns of a script's data once the steps are compared."""

import time

from bench.launch.processes import LocalProcesses
from bench.system.clock import Deadline
from bench.verify.twin.mailbox import END, GAVE_UP, Mailbox
from bench.verify.twin.messages import Side
from bench.verify.twin.verifier import TwinVerifier

_POLL_SECONDS = 0.01


def conclude(
    verifier: TwinVerifier, mailbox: Mailbox, processes: LocalProcesses, *, has_twin: bool, may_go_on: bool
) -> None:
    """Hold the ranks' epochs against the twin's, and close the verifier."""
    names = [f"{END}.rank{rank}" for rank in range(verifier.world_size)]
    if verifier.ledger.is_closed or not all(map(mailbox.has, names)):
        return verifier.conclude()
    epochs, deadline = [mailbox.read(name)[1] for name in names], Deadline(300)
    while has_twin and any(epochs) and not deadline.has_passed():
        is_alive = any(s.name == Side.TWIN and s.exitcode is None for s in processes.statuses())
        if mailbox.has(f"{END}.{Side.TWIN}"):
            return verifier.conclude(epochs, mailbox.read(f"{END}.{Side.TWIN}")[1])
        if not is_alive or mailbox.has(f"{GAVE_UP}.{Side.TWIN}"):
            break
        time.sleep(_POLL_SECONDS)
    return verifier.conclude(epochs)
