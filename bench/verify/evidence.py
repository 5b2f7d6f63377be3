"""What one process saw of one step. It is plain data, and small enough to gather on every step."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bench.verify.observations import Doubt, Observation, Violation

# By the tensor's name. Two are equal only if every bit is.
Hashes = dict[str, int]
# Inputs with fewer elements are not hashed, since they may be equal by chance.
LEAST_ELEMENTS = 16


class Samples(NamedTuple):
    """Those of one micro-batch."""

    rank: int
    indices: list[int]
    seed: int


class Loss(NamedTuple):
    """How the loss of one backward pass was made."""

    by_scaler: float = 1
    by_script: tuple[float, ...] = ()  # the constants with which its graph ends; a division gives its inverse
    is_mean: bool = False  # what they multiply is known to be a mean
    value: float | None = None


class Fit(NamedTuple):
    """The delivered gradient of (a block of) one tensor, as a multiple of the ranks' mean."""

    tensor: str
    factor: float | None  # None if none fits
    precision: float = 0  # relative; 0 for the mean itself, infinite where the elements show no factor


@dataclass
class GradientSums:
    """One number for each trainable tensor."""

    used: list[bool]  # whether it had a gradient
    local: list[float]  # the checksum of what was put into the exchange
    local_norms: list[float]  # of its micro-batches, added up
    residual_norms: list[float]
    delivered: list[float]
    # Where the rates depend on them: the unweighted micro-batches' squared norms, added up, and the mean's.
    local_squares: list[float] = field(default_factory=list)
    delivered_squares: list[float] = field(default_factory=list)


@dataclass
class Evidence:
    """A probe fills in what it can see."""

    step: int
    weights: Hashes = field(default_factory=dict)  # before the update
    buffers: Hashes | None = None  # as the first forward pass sees them
    may_differ: list[str] = field(default_factory=list)  # tensors that each rank may be meant to keep apart
    random_states: list[tuple[int, int]] = field(default_factory=list)  # a rank and a hash, for each pass
    uses_randomness: bool = False
    gradients: Hashes = field(default_factory=dict)  # as delivered to the optimizer
    rates: list[float] = field(default_factory=list)
    # From the checks that need whole tensors, and are therefore made on the spot.
    violations: list[Violation] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)

    # Only from a loop whose plan is known.
    epoch: int = 0
    is_replayed: bool = False
    is_skipped: bool = False  # the gradient scaler made no update
    initial_weights: Hashes | None = None  # as rank 0 built them, on the first step
    updated_weights: Hashes | None = None  # on a replayed step, where each rank updates only some
    buffers_before: Hashes | None = None  # as the last step left them
    samples: list[Samples] = field(default_factory=list)
    sums: GradientSums | None = None
    # Weights whose layers ran before the last step's update of them, each with whether it surely was used.
    early_weights: dict[str, bool] = field(default_factory=dict)
    changed_weights: Hashes = field(default_factory=dict)  # those that the update found unlike `weights`
    written_by_model: list[str] = field(
        default_factory=list
    )  # of those, the ones that a replay changed alike

    # Only from someone else's loop.
    layout: int = 0  # a digest of the parameters' names, shapes and types, and of the optimizer's groups
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)  # each shard's first element and length
    has_nan_weights: bool = False
    saw_forward: bool = False  # of the model as a whole
    inputs: list[tuple[int, ...]] = field(default_factory=list)  # hashes, for each forward pass
    input_samples: int = 0  # the length of each pass's first input, added up
    input_elements: int = 0
    passes: int = 0  # backward ones
    missed_passes: bool = False  # the probe began after them
    loss: Loss = field(default_factory=Loss)  # of the last
    local_gradients: Hashes = field(default_factory=dict)
    is_finite: bool = True  # the local gradient
    # Gradients that were there before the first pass, and whether just as the last update left them.
    left_over: dict[str, bool] = field(default_factory=dict)


WatchEvidence = Evidence

# It gets one step's evidence from each process. All ranks apply it to the same, and so agree.
Rule = Callable[[Sequence[Evidence]], Iterable[Observation]]
