"""What a rank hands the twin for each step, and the names of the messages in a check's mailbox.

Rank 0 posts step 3 as `3/rank0.gradients`, `3/rank0.inputs` and, last, `3/rank0`. The twin answers with
`3/twin`. A rank then waits until the launcher has removed step 2, so the mailbox holds two steps at most.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.probe.frames import caller, file_and_line

RELEASED = "released"  # the ranks are to go on without a twin
GO_ON = "go_on"  # the ranks are to cut their epoch short, and begin the next
LATER = "later"  # with a number: the batches of one of rank 0's updates from then on
# After the steps, with a process's name: the digests of its datasets, and its listings of an epoch.
DATASETS, EPOCHS = "datasets", "epochs"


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
