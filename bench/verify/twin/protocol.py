"""What the launcher tells each process of a check, and what a rank hands the twin through the mailbox.

Rank 0 posts step 3 as `3/rank0.gradients`, `3/rank0.inputs` and, last, `3/rank0`. The twin answers with
`3/twin`. A rank then waits until the launcher has removed step 2, so the mailbox holds two steps at most.
What both sides report to the verifier is in `bench.verify.evidence.twin`.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.probe.frames import caller, file_and_line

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

    spawns: bool = False  # it starts its own ranks
    interleaved: bool = False  # its twin makes a backward pass for each of every rank's
    with_control: bool = False
    sees_all_gpus: bool = False  # its twin does, since the script insists on several
    # These two are for a further launch, which looks for what the first could not see. See blind_spots.py.
    in_float32: bool = False  # every shorter type is raised to float32
    unclipped: bool = False  # every loss is scaled down so far that clipping never acts


@dataclass(frozen=True)
class ProbeSpec:
    """What the launcher tells the probe in each process."""

    mailbox: str
    side: Side
    ranks: int  # of this side
    steps: int
    strategy: LaunchStrategy
    gpus: int  # that this side really has
    gpus_seen: int  # by the script
    launcher: int  # its process id
    timeout: float


class Event(NamedTuple):
    """The tensors of a model's call, of a loss's target, or of a random draw."""

    rows: int
    tensors: dict[str, Tensor]  # by their place among a call's arguments


class Loaded(NamedTuple):
    """A batch before its collation."""

    iterator: int
    size: int
    digest: int
    samples: bytes | None  # pickled, if they can be
    generators: tuple[Any, ...]  # as the loading left them


@dataclass
class Inputs:
    """All that went into one rank's step."""

    weights: dict[str, list[str]] = field(default_factory=dict)  # files in the mailbox, by model
    # By the number of the backward pass that followed them, and by their name.
    events: dict[tuple[int, str], list[Event]] = field(default_factory=dict)
    batches: list[Loaded] = field(default_factory=list)
    ended_iterators: set[int] = field(default_factory=set)
    # A loader's, by its dataset and the line that asked. Under no line is that of the one that was iterated.
    lengths: dict[tuple[int, str | None], int] = field(default_factory=dict)
    batch_norms: set[str] = field(default_factory=set)  # the modules that used this rank's statistics


def call_name(module: str, is_training: bool) -> str:
    """Return the name of the event in which a model is called."""
    return _event_name(f"the inputs of {module}", is_training)


def draw_name(operation: str) -> str:
    """Return the name of the draw that is under way, by the innermost line outside torch."""
    line = file_and_line(caller(skip_torch=True))
    return _event_name(f"{operation.strip('_')} at {line}", torch.is_grad_enabled())


def target_name(loss: str) -> str:
    """Return the name of the event in which one of torch's losses gets its target."""
    return f"the target of {loss}"


def _event_name(name: str, is_training: bool) -> str:
    # An evaluation's events are kept apart, since the twin has more of them than a rank.
    return name if is_training else f"{name} under no_grad"
