"""What the ranks of a checked script and their twin report, and how far their gradients may differ.

A step is one update of one optimizer. Only the twin sees whole tensors. The launcher gets the norms of their
errors, which decide the verdict, and sketches, from which the cause is fitted.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bench.probe.arrangement import Arrangement
from bench.probe.parallelized import ExchangeStrategy
from bench.records import Comparison
from bench.verify.evidence import Hashes, ScriptEvidence
from bench.verify.evidence.habits import Habits
from bench.verify.sketch import Vector, norm

# A sketch for each tensor, by its name.
Sketches = dict[str, Vector]
# Samples, each as its index or as a hash of its content.
Numbers = NDArray[np.int64]

FLOAT32_ROUNDOFF = 2.0**-24
TIMES_THE_CONTROL = 3  # a bound is at least this many times what the control's disturbance changes
# The least bound, in unit roundoffs. Sums in float32 run long. Narrower types are summed in float32 too.
_ROUNDINGS_IN_FLOAT32 = 512
_ROUNDINGS_IN_NARROWER = 8
# A tensor whose gradient cancels, such as a bias before a norm layer, is all rounding.
_SHARE_OF_THE_WHOLE = 0.1


class Batch(NamedTuple):
    """One batch that a loader gave a rank."""

    iterator: int  # in the order of their making
    dataset: int  # likewise
    number: int = 0  # within the iterator
    indices: list[int] | None = None
    drawn_from: Mapping[str, int] = {}  # the generators that the dataset moved, with hashes of their states
    is_shuffled: bool = False
    # A backward pass has come since the iterator's first batch, so this is no peek, test or count of classes.
    is_training: bool = False
    series: int = 0  # the dataset of the loader's first epoch, since a script may make one for each
    hashes: Sequence[int] = ()  # of a stream's samples
    digest: int = 0  # of all its samples
    set_epoch: str | None = None  # the last argument of that method which the script had computed
    other_choices: int = 0  # how often it had chosen an order in another way, from a value that it computed
    set_epoch_calls: int | None = None  # how many it had made, or None if the loader has no such method
    is_repeating: bool = False  # one iterator gives all of the loader's epochs
    line: str = ""  # at which the script began to read the loader


class Sharing(NamedTuple):
    """How a loader is set up to give a rank its share, from which a remedy is chosen."""

    is_stream: bool = False
    sampler: str | None = None  # the class of one that is made for that
    rank: int | None = None  # as that sampler has them
    world_size: int | None = None
    seed: int | None = None
    subset: int | None = None  # a hash of the indices, if the dataset is a `Subset`


@dataclass
class Epoch:
    """All that one process's training loader gives, whether or not it was reached."""

    samples: Numbers  # in the order of reading, but only those that are multiples of `modulus`
    batch_size: int
    size: int | None  # None if no end was found, and the sampler states none
    read: int  # how many samples were looked at
    modulus: int = 1
    by_content: bool = False  # the samples are hashes, and not indices
    workers: int = 1  # that each end with a short batch, as a stream's do
    batches: int = 0  # how many were read
    read_before: int = 0  # by earlier passes over a stream, which may go on from where they left it
    was_finished: bool = False  # by the script itself, within the steps
    is_resumed: bool = False  # the script began with an optimizer that had trained before
    dataset_size: int | None = None
    sharing: Sharing = field(default_factory=Sharing)
    # Only the twin finds these out.
    further_draws: Numbers | None = None  # more epochs, if each picks its samples at random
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
    """One process's gradients, for the tensors of the optimizer that steps."""

    delivered: Sketches = field(default_factory=dict)  # a sharded tensor's add up over the ranks
    local: list[Sketches] = field(default_factory=list)  # for each backward pass
    clip: float | None = None  # the factor that clip_grad_norm_ applied
    divisors: set[float] = field(default_factory=set)  # the constants by which a loss was divided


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
    dropout_state: int | None = None  # a hash of the generator, as the first dropout found it
    optimized: list[str] = field(default_factory=list)  # the optimizer's tensors that require a gradient
    groups: dict[str, int] = field(default_factory=dict)  # each one's place in `hyperparameters`, if known
    tied: dict[str, str] = field(default_factory=dict)  # a parameter's further names, each with its first
    # By tensor, a hash of each entry of the optimizer's state before its first step. Later it is empty.
    optimizer_state: dict[str, Hashes] = field(default_factory=dict)
    habits: Habits = field(default_factory=Habits)


class Rehearsal(NamedTuple):
    """Backward passes before an optimizer's first step whose gradients are discarded, as in a self-test."""

    lines: tuple[str, ...]  # of the script, on the stack at its first call of a model
    passes: int


@dataclass
class RankUpdate(Update):
    """What one rank reports of a step.

    `evidence.weights` has only the tensors that train. `frozen` and `evidence.buffers` have the others, as
    far as their modules were called on the way to a backward pass, and as the first call found them.
    """

    evidence: ScriptEvidence = field(default_factory=lambda: ScriptEvidence(0))
    # Each sharded tensor's first element and number of elements on this rank.
    shards: dict[str, tuple[int, int]] = field(default_factory=dict)
    world_size: int = 0
    batches: list[Batch] = field(default_factory=list)
    roundoff: float = 0  # of the coarsest type that was computed in
    compression: str | None = None  # what makes the exchange lossy, such as one of DDP's hooks
    strategies: list[ExchangeStrategy] = field(
        default_factory=list
    )  # of the models under `bench.parallelize`
    unseen_randomness: set[str] = field(default_factory=set)
    frameworks: set[str] = field(default_factory=set)
    arrangement: Arrangement = field(default_factory=Arrangement)
    frozen: Hashes = field(default_factory=dict)
    # The unsharded weights after the update, if the optimizer's `step` is one that may exchange.
    updated: Hashes = field(default_factory=dict)
    step_depth: int = 0  # how many parent classes deep in that `step` the gradients were read
    gradient_files: int = 0  # one for each optimizer that has stepped
    rehearsal: Rehearsal | None = None
    # The gradients that reached the optimizer were still the ranks' own, and `gradients.delivered` is what
    # an exchange should make of them. Only `in_step.as_exchanged` can tell, since it takes all the ranks.
    exchanges_in_step: bool = False


class TensorError(NamedTuple):
    """How one whole tensor's gradient compares, as the twin has measured it."""

    error: float  # the norm of the ranks' gradient less the twin's
    norm: float  # of the twin's


@dataclass
class TwinUpdate(Update):
    """What the twin reports of a step."""

    errors: dict[str, TensorError] = field(default_factory=dict)
    # Its own trained weights and the ranks' that replaced them, where they differed.
    replaced_weights: dict[str, tuple[Vector, Vector]] = field(default_factory=dict)
    # Why the twin may not have had just what the ranks had. A mismatch then proves nothing by itself.
    uncertain: list[str] = field(default_factory=list)
    other_draw: str | None = None  # the first of those reasons that is a random number
    is_enlarged: bool = False  # it was given larger batches than its code asked for
    slices_batches: bool = False  # every rank loads the whole batch, and takes its slice
    shared_draw: str | None = None  # one for each sample, which was the same on all ranks
    shares_masks: bool = False  # likewise, but of a kind of dropout
    called_apart: set[str] = field(default_factory=set)  # models that it called on each rank's batch alone
    has_same_state: bool = True  # its optimizer has had the ranks' gradients on every step
    # The most that whole-batch statistics would change a norm layer's output, and that layer's name.
    batch_norm: tuple[float, str] | None = None
    # If the ranks exchange inside the step: 1 if their mean is nearer to its gradient, and N if their sum is.
    exchange_factor: float = 1

    def doubt(self, reason: str, is_draw: bool = False) -> None:
        self.uncertain.append(reason)
        if is_draw:
            self.other_draw = self.other_draw or reason


def least_bound(roundoff: float) -> float:
    """Return the relative error that is always put down to rounding, given the coarsest type's roundoff."""
    return max(_ROUNDINGS_IN_FLOAT32 * FLOAT32_ROUNDOFF, _ROUNDINGS_IN_NARROWER * roundoff)


@dataclass(frozen=True)
class TwinStep:
    """One step as the ranks and the twin made it, and as the control did if there is one."""

    ranks: Sequence[RankUpdate]
    twin: TwinUpdate
    control: TwinUpdate | None = None

    @property
    def number(self) -> int:
        return self.ranks[0].evidence.step

    @cached_property
    def norm(self) -> float:
        """The norm of the twin's whole gradient."""
        return math.hypot(*(tensor.norm for tensor in self.twin.errors.values()))

    @cached_property
    def error(self) -> float:
        """The norm of the ranks' whole gradient less the twin's."""
        return math.hypot(*(tensor.error for tensor in self.twin.errors.values()))

    @cached_property
    def bounds(self) -> dict[str, float]:
        """The largest error that rounding explains in each tensor."""
        own = self.twin.gradients.delivered
        disturbed = self.control.gradients.delivered if self.control else {}
        bounds = {}
        for name, tensor in self.twin.errors.items():
            floor = least_bound(self.ranks[0].roundoff) * (tensor.norm + _SHARE_OF_THE_WHOLE * self.norm)
            moved = norm(disturbed[name] - own[name]) if name in own and name in disturbed else 0
            bounds[name] = max(floor, TIMES_THE_CONTROL * moved)
        return bounds

    @cached_property
    def bound(self) -> float:
        """The bound of the whole gradient. Each tensor's share of the whole counts in it only once."""
        shared = least_bound(self.ranks[0].roundoff) * self.norm * _SHARE_OF_THE_WHOLE
        return math.hypot(*(max(0, bound - shared) for bound in self.bounds.values())) + shared

    @cached_property
    def beyond_bounds(self) -> list[str]:
        """The tensors that are wrong, largest error first. If only the whole is, the worst stands for it."""
        errors = self.twin.errors
        names = sorted(errors, key=lambda name: -errors[name].error)
        wrong = [name for name in names if errors[name].error > self.bounds[name]]
        return names[:1] if not wrong and self.error > self.bound else wrong

    @cached_property
    def weights_apart(self) -> set[str]:
        """The weights that are not the same on all ranks that have them."""
        first, *others = (update.evidence.weights for update in self.ranks)
        return {name for name, digest in first.items() if any(o.get(name, digest) != digest for o in others)}

    @cached_property
    def delivered(self) -> Sketches:
        """The gradient that the ranks' optimizers got."""
        return self.assembled(update.gradients.delivered for update in self.ranks)

    def assembled(self, by_rank: Iterable[Sketches]) -> Sketches:
        """Return the sketches of whole tensors: rank 0's, or the sum over the distinct shards."""
        parts: dict[str, dict[tuple[int, int] | None, Vector]] = {}
        for update, sketches in zip(self.ranks, by_rank, strict=True):
            for name, sketch in sketches.items():
                parts.setdefault(name, {}).setdefault(update.shards.get(name), sketch)
        return {name: np.sum(list(shards.values()), axis=0) for name, shards in parts.items()}

    def vector(self, sketches: Sketches) -> Vector:
        """Return all tensors' sketches in a row, with zeros for those that have no gradient."""
        shapes = self.delivered | self.twin.gradients.delivered
        return np.concatenate([sketches.get(name, np.zeros_like(like)) for name, like in shapes.items()])

    def comparison(self, tensor: str | None = None) -> Comparison:
        """Return the relative error and bound of one tensor, or else of the whole gradient."""
        if tensor is None:
            scale = self.norm or self.error
            return Comparison(self.number, self.error / scale, self.bound / scale)
        error, size = self.twin.errors[tensor]
        scale = max(size, self.bounds[tensor]) or error or 1
        return Comparison(self.number, error / scale, self.bounds[tensor] / scale, tensor)
