"""What the launcher tells each process of a check, and what a rank hands the twin through the mailbox.

Rank 0 posts step 3 as `3/rank0.gradients`, `3/rank0.data`, `3/rank0.inputs` and, last, `3/rank0`. The twin
answers with `3/twin`. A rank then waits until the launcher has removed step 2, so the mailbox holds two steps
at most. What both sides report to the verifier is in `bench.verify.evidence.twin`.
"""

from dataclasses import dataclass, field
from enum import StrEnum

RELEASED = "released"  # the ranks are to go on without a twin
GO_ON = "go_on"  # the ranks are to cut their epoch short, and begin the next
LATER = "later"  # with a number: the batches of one of rank 0's updates from then on
# After the steps, with a process's name: the digests of its datasets, and its listings of an epoch.
DATASETS, EPOCHS = "datasets", "epochs"
FOR_TWIN = "the wait for the twin"  # an operation, in a rank's position


class Side(StrEnum):
    """The part that a process plays in a check."""

    RANKS = "rank"
    TWIN = "twin"
    # A second twin, whose weights are disturbed a little. How far that moves its gradient gives the bound.
    CONTROL = "control"


@dataclass(frozen=True)
class LaunchStrategy:
    """How a script is launched. What it needs shows only once it runs, and it is then launched anew."""

    interleaved: bool = False  # its twin makes a backward pass for each of every rank's
    with_control: bool = False
    sees_all_gpus: bool = False  # its twin does, since the script insists on several
    # Set once the launcher has built BytePS for it: the archive that the script names, or else "".
    byteps_archive: str | None = None
    # These two are for a further launch, which looks for what the first could not see. See blind_spots.py.
    in_float32: bool = False  # every shorter type is raised to float32
    unclipped: bool = False  # every loss is scaled down so far that clipping never acts


@dataclass(frozen=True)
class ListenerSpec:
    """What the launcher tells the listener in each process."""

    mailbox: str
    side: Side
    ranks: int  # of this side
    steps: int
    strategy: LaunchStrategy
    gpus: int  # that this side really has
    gpus_seen: int  # by the script
    spawns: bool  # the script starts its own ranks, and so decides how many there are
    timeout: float


@dataclass
class Inputs:
    """The files of the weights with which one rank made its step."""

    weights: dict[str, list[str]] = field(default_factory=dict)  # files in the mailbox, by model
