"""What one process saw of one step. It is plain data, and small enough to gather on every step.

`Evidence` has what every loop gives. `RunEvidence` adds what only our own loop can know, `ScriptEvidence`
what any user's script gives, and `WatchEvidence` what `bench.watch` needs besides. The module `twin` has what
the ranks and their twin report under `check`.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from bench.verify.ledger import Doubt, Violation

# A hash for each tensor, by its name. Two are equal only if every bit is.
Hashes = dict[str, int]
# Inputs with fewer elements are not hashed, since they may be equal by chance.
LEAST_ELEMENTS = 16


@dataclass
class Evidence:
    """What every kind of loop gives. A probe fills in as much as it can see."""

    step: int
    weights: Hashes = field(default_factory=dict)  # before the update
    buffers: Hashes | None = None  # as the first forward pass sees them
    may_differ: list[str] = field(default_factory=list)  # tensors that each rank may be meant to keep apart
    random_states: list[tuple[int, int]] = field(default_factory=list)  # a rank and a hash, for each pass
    uses_randomness: bool = False
    gradients: Hashes = field(default_factory=dict)  # as delivered to the optimizer
    rates: list[float] = field(default_factory=list)


class Samples(NamedTuple):
    """The samples of one micro-batch, and the seed of its dropout."""

    rank: int
    indices: list[int]
    seed: int


@dataclass
class GradientSums:
    """Checksums and norms of a step's gradients. Each list has one entry for each trainable tensor."""

    used: list[bool] = field(default_factory=list)  # whether it had a gradient
    local: list[float] = field(default_factory=list)  # the checksum of what was put into the exchange
    local_norms: list[float] = field(default_factory=list)  # of its micro-batches, added up
    residual_norms: list[float] = field(default_factory=list)
    delivered: list[float] = field(default_factory=list)  # the checksum of what came out
    # Where the rates depend on them: the unweighted micro-batches' squared norms, added up, and the mean's.
    local_squares: list[float] = field(default_factory=list)
    delivered_squares: list[float] = field(default_factory=list)


class Moves(NamedTuple):
    """Sketches of the trainable weights at four moments of a step, each as the bytes of a float64 vector."""

    begun: bytes
    found: bytes  # by the update
    plain: bytes  # what the optimizer alone makes of those
    left: bytes


@dataclass
class RunEvidence(Evidence):
    """The evidence of our own loop, whose plan is known."""

    epoch: int = 0
    is_replayed: bool = False
    is_skipped: bool = False  # the gradient scaler made no update
    initial_weights: Hashes | None = None  # as rank 0 built them, on the first step
    updated_weights: Hashes | None = None  # on a replayed step, where each rank updates only some
    buffers_before: Hashes | None = None  # as the last step left them
    samples: list[Samples] = field(default_factory=list)
    sums: GradientSums = field(default_factory=GradientSums)
    # Weights whose layers ran before the last step's update of them, each with whether it surely was used.
    early_weights: dict[str, bool] = field(default_factory=dict)
    changed_weights: Hashes = field(default_factory=dict)  # those that the update found unlike `weights`
    written_by_model: list[str] = field(default_factory=list)  # those of them that a replay changed alike
    moves: Moves | None = None  # where the replicas may drift
    # These come from the checks that need whole tensors, and are therefore made on the spot.
    violations: list[Violation] = field(default_factory=list)
    doubts: list[Doubt] = field(default_factory=list)


class Loss(NamedTuple):
    """How the loss of one backward pass was made."""

    by_scaler: float = 1
    by_script: tuple[float, ...] = ()  # the constants with which its graph ends; a division gives its inverse
    is_mean: bool = False  # what they multiply is known to be a mean
    value: float | None = None


@dataclass
class ScriptEvidence(Evidence):
    """The evidence of a user's script, whose samples are known only as the model's inputs."""

    inputs: list[tuple[int, ...]] = field(default_factory=list)  # hashes, for each forward pass
    passes: int = 0  # backward ones
    loss: Loss = field(default_factory=Loss)  # of the last


@dataclass
class WatchEvidence(ScriptEvidence):
    """The evidence of a watched script, for which there is no reference."""

    layout: int = 0  # a digest of the parameters' names, shapes and types, and of the optimizer's groups
    spans: dict[str, tuple[int, int]] = field(default_factory=dict)  # each shard's first element and length
    has_nan_weights: bool = False
    saw_forward: bool = False  # of the model as a whole
    input_samples: int = 0  # the length of each pass's first input, added up
    input_elements: int = 0
    missed_passes: bool = False  # the probe began after the backward passes
    local_gradients: Hashes = field(default_factory=dict)
    is_finite: bool = True  # the local gradient
    # Gradients that were there before the first pass, and whether just as the last update left them.
    left_over: dict[str, bool] = field(default_factory=dict)


class FactorFit(NamedTuple):
    """The delivered gradient of one tensor, or of a block of it, as a multiple of the ranks' mean."""

    tensor: str
    factor: float | None  # None if none fits
    precision: float = 0  # relative; 0 for the mean itself, infinite where the elements show no factor
