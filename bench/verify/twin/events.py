"""The data of one rank's step, as it posts that for the twin. Rank 0 posts step 3's as `3/rank0.data`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from bench.probe.batches import Place
from bench.verify.evidence.twin import Batch
from bench.verify.twin.tracing import RowMarks


class Event(NamedTuple):
    """A model's call or its output, a random draw, or a batch norm."""

    name: str  # such as `Net`, or `randn at train.py:31`
    is_training: bool  # gradients are enabled
    tensors: Mapping[Place, Tensor] = {}  # a call's that carry no gradient, or a draw under the empty place
    rows: int = 0  # the length of a call's first tensor
    marks: Sequence[RowMarks] = ()  # of an output, a batch norm's input, or the tensors that a draw is for
    generator: int = 0  # a hash of its state after a draw

    @property
    def kind(self) -> str:
        """The name, with an evaluation's events kept apart, since the twin has more of them than a rank."""
        return self.name if self.is_training else f"{self.name} under no_grad"


class Operand(NamedTuple):
    """A tensor without a gradient that goes into a loss from outside the models, as labels do."""

    first_use: str  # such as `eq at train.py:31`
    ordinal: int  # among those that were first used there
    value: Tensor


@dataclass
class LossPath:
    """What a script computed between its model's call and one backward pass."""

    operands: list[Operand] = field(default_factory=list)  # in the order in which they reached the loss
    # The lines that it went through, and the plain numbers that it used. Data may lie in those too.
    constants: set[Hashable] = field(default_factory=set)
    is_opaque: bool = False  # data went in by a way that is not recorded, such as a numpy array
    picks_rows: bool = False  # it matters where in the batch a sample lies


class Loaded(NamedTuple):
    """One batch of a loader."""

    batch: Batch
    size: int
    samples: bytes | None  # pickled before their collation, if they can be
    collated: bytes | None  # pickled after it, unless that is torch's own
    generators: tuple[Any, ...] | None  # as the loading left them. None if it was on a thread of its own

    @property
    def line(self) -> str:
        return self.batch.line


@dataclass
class StepData:
    """All that went into one rank's step, apart from its weights."""

    # By the number of the backward pass that followed them, and by their kind.
    events: dict[tuple[int, str], list[Event]] = field(default_factory=dict)
    losses: dict[int, LossPath] = field(default_factory=dict)  # by the number of the backward pass
    drawn_outside: set[str] = field(default_factory=set)  # generators that moved unseen, outside the models
    batches: list[Loaded] = field(default_factory=list)
    ended_iterators: set[int] = field(default_factory=set)
    # A loader's, by its dataset and the line that asked. Under no line is that of the one that was iterated.
    lengths: dict[tuple[int, str | None], int] = field(default_factory=dict)
