"""What went into one rank's step, as the twin needs it."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.verify.twin.frames import calling_line


class Event(NamedTuple):
    """A model's call, a loss's target, or a random draw."""

    rows: int
    tensors: dict[str, Tensor]


class Loaded(NamedTuple):
    """A batch before its collation."""

    iterator: int
    size: int
    digest: int
    samples: bytes | None  # pickled, if they can be
    generators: tuple[Any, ...]  # as the loading left them


@dataclass
class Inputs:
    weights: dict[str, list[str]] = field(default_factory=dict)  # files in the mailbox, by model
    # By the backward pass that followed them, and what they were.
    events: dict[tuple[int, str], list[Event]] = field(default_factory=dict)
    batches: list[Loaded] = field(default_factory=list)
    ended_iterators: set[int] = field(default_factory=set)
    # A loader's, by its dataset and the line that asked. Under no line is that of the one that was iterated.
    lengths: dict[tuple[int, str | None], int] = field(default_factory=dict)
    batch_norms: set[str] = field(default_factory=set)  # the modules that used this rank's statistics


def call_name(module: str, is_training: bool) -> str:
    return _event_name(f"the inputs of {module}", is_training)


def draw_name(operation: str) -> str:
    return _event_name(f"{operation.strip('_')} at {calling_line()}", torch.is_grad_enabled())


def _event_name(name: str, is_training: bool) -> str:
    """A test's events are kept apart, since the twin has more of them than a rank."""
    return name if is_training else f"{name} under no_grad"
