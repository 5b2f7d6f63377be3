"""What the ranks, the twin and the launcher tell each other. A step is one update of one optimizer."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.verify.evidence import Evidence

# A short linear image of a tensor, by the tensor's name. See sketch.py.
Sketches = dict[str, NDArray[np.float64]]


class Side(StrEnum):
    RANKS = "rank"
    TWIN = "twin"
    # A second twin, whose weights are disturbed a little. How far that moves its gradient gives the bound.
    CONTROL = "control"


@dataclass(frozen=True)
class Strategy:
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
    mailbox: str
    side: Side
    ranks: int  # of this side
    steps: int
    strategy: Strategy
    gpus: int  # that this side really has
    gpus_seen: int  # by the script
    launcher: int  # its process id
    timeout: float


class Position(NamedTuple):
    """Where a rank last was."""

    pid: int
    world_size: int
    step: int
    operation: str
    line: str  # of the script
    is_inside: bool  # and so it may be waiting for the others
    serial: int  # so that coming back to one place counts as progress


FOR_TWIN = "the wait for the twin"
STAND_IN = "stand-in"  # begins the topic of a note on what ran in place of what the script asked for

LEAST_ORDERED = 8  # fewer samples may come in the same order by chance


class Batch(NamedTuple):
    """One that a loader gave a rank."""

    iterator: int  # in the order of their making
    dataset: int  # likewise
    number: int  # within the iterator
    indices: list[int] | None
    drawn_from: dict[str, int]  # the generators that the dataset moved, with hashes of their states
    is_shuffled: bool
    # A backward pass has come since the iterator's first batch, so this is no peek, test or count of classes.
    is_training: bool
    series: int = 0  # the dataset of the loader's first epoch, since a script may make one for each
    hashes: Sequence[int] = ()  # of a stream's samples
    digest: int = 0  # of all its samples
    set_epoch: str | None = None  # the last argument of that method which the script had computed
    other_choices: int = 0  # how often it had chosen an order in another way, from a value that it computed


@dataclass
class Epoch:
    """All that one process's training loader gives, whether or not it was reached."""

    samples: NDArray[np.int64]  # in the order of reading, but only those that are multiples of `modulus`
    batch_size: int
    size: int | None  # None if no end was found, and the sampler states none
    read: int  # how many samples were looked at
    modulus: int = 1
    by_content: bool = False  # the samples are hashes, and not indices
    workers: int = 1  # that each end with a short batch, as a stream's do
    batches: int = 0  # how many were read
    read_before: int = 0  # by earlier passes over a stream, which may go on from where they left it
    was_finished: bool = False  # by the script itself, within the steps
    # Only the twin finds these out.
    further_draws: NDArray[np.int64] | None = None  # more epochs, if each picks its samples at random
    changes_order: bool = False

    @property
    def is_whole(self) -> bool:
        return self.read == self.size

    @property
    def goes_round(self) -> bool:
        """Whether each sample has come so often that there can hardly be others."""
        return self.size is None and len(self.samples) > 20 * len(np.unique(self.samples))


@dataclass
class Gradients:
    """Of one process, for the tensors of the optimizer that steps."""

    delivered: Sketches = field(default_factory=dict)  # a sharded tensor's add up over the ranks
    local: list[Sketches] = field(default_factory=list)  # for each backward pass
    clip: float | None = None  # the factor that clip_grad_norm_ applied
    # The constants by which a loss was divided.
    divisors: set[float] = field(default_factory=set)


@dataclass
class Update:
    """What the ranks and the twin each report of a step."""

    optimizer: str = ""  # the name of one of its tensors
    is_plain_sgd: bool = False  # so that a factor in the rate makes up for one in the gradient
    was_skipped: bool = False  # by a gradient scaler
    calls: int = 0  # of a model, with gradients enabled
    rows: int = 0  # the first call's batch size
    passes: int = 0
    gradients: Gradients = field(default_factory=Gradients)
    hyperparameters: list[dict[str, Any]] = field(default_factory=list)  # the numbers of each group
    weights_before: Sketches = field(default_factory=dict)
    weights_after: Sketches = field(default_factory=dict)
    buffers: Sketches = field(default_factory=dict)  # those that the step changed, except a norm layer's
    notes: dict[str, str] = field(default_factory=dict)  # by topic


@dataclass
class RankUpdate(Update):
    evidence: Evidence = field(default_factory=lambda: Evidence(0))
    # Each sharded tensor's first element and number of elements on this rank.
    shards: dict[str, tuple[int, int]] = field(default_factory=dict)
    world_size: int = 0
    batches: list[Batch] = field(default_factory=list)
    roundoff: float = 0  # of the coarsest type that was computed in
    compression: str | None = None  # the name of DDP's lossy hook
    unseen_randomness: set[str] = field(default_factory=set)
    dropout_state: int | None = None  # a hash of the generator, as the first dropout found it
    frameworks: set[str] = field(default_factory=set)


class TensorError(NamedTuple):
    error: float  # the norm of the ranks' gradient less the twin's
    norm: float  # of the twin's


@dataclass
class TwinUpdate(Update):
    errors: dict[str, TensorError] = field(default_factory=dict)
    # Its own trained weights and the ranks' that replaced them, where they differed.
    replaced_weights: dict[str, tuple[NDArray[np.float64], NDArray[np.float64]]] = field(default_factory=dict)
    # Why the twin may not have had just what the ranks had. A mismatch then proves nothing by itself.
    uncertain: list[str] = field(default_factory=list)
    other_draw: str | None = None  # the first of those reasons that is a random number
    is_enlarged: bool = False  # it was given larger batches than its code asked for
    slices_batches: bool = False  # every rank loads the whole batch, and takes its slice
    shared_draw: str | None = None  # one for each sample, which was the same on all ranks
    shared_mask: str | None = None  # likewise, but of a kind of dropout
    has_same_state: bool = True  # its optimizer has had the ranks' gradients on every step
    batch_norm: tuple[float, str] | None = (
        None  # the most that whole-batch statistics change a layer's output
    )
