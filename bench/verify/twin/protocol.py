"""What the launcher tells each process of a check, and what a rank hands the twin through the mailbox.

Rank 0 posts step 3 as `3/rank0.gradients`, `3/rank0.inputs` and, last, `3/rank0`. The twin answers with
`3/twin`. A rank then waits until the launcher has removed step 2, so the mailbox holds two steps at most.
What both sides report to the verifier is in `bench.verify.evidence.twin`.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

from torch import Tensor

from bench.verify.evidence.twin import Batch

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


class Event(NamedTuple):
    """A model's call, a loss's target, or a random draw."""

    name: str  # such as `Net`, `the target of mse_loss` or `randn at train.py:31`
    is_training: bool  # gradients are enabled
    tensors: dict[str, Tensor]  # a call's that carry no gradient, by their place. Others have one, under ""
    rows: int = 0  # the length of a call's first tensor, or of a loss's prediction

    @property
    def kind(self) -> str:
        """The name, with an evaluation's events kept apart, since the twin has more of them than a rank."""
        return self.name if self.is_training else f"{self.name} under no_grad"


class Loaded(NamedTuple):
    """A batch before its collation."""

    batch: Batch
    size: int
    samples: bytes | None  # pickled, if they can be
    generators: tuple[Any, ...]  # as the loading left them


@dataclass
class Inputs:
    """All that went into one rank's step."""

    weights: dict[str, list[str]] = field(default_factory=dict)  # files in the mailbox, by model
    # By the number of the backward pass that followed them, and by their kind.
    events: dict[tuple[int, str], list[Event]] = field(default_factory=dict)
    batches: list[Loaded] = field(default_factory=list)
    ended_iterators: set[int] = field(default_factory=set)
    # A loader's, by its dataset and the line that asked. Under no line is that of the one that was iterated.
    lengths: dict[tuple[int, str | None], int] = field(default_factory=dict)
    batch_norms: set[str] = field(default_factory=set)  # the modules that used this rank's statistics
