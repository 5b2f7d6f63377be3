"""What run.json, steps.csv and claims.json hold. docs/records.md gives the meaning of every field.

msgspec checks a file against these types as it decodes it. A new field needs a default, so that earlier
records still open.
"""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, NamedTuple

import msgspec

from bench.errors import Exit

# "exchange" is the exposed part: what the backward pass did not hide.
PHASES = ("data", "forward", "backward", "exchange", "optimizer")

Finite = Annotated[float, msgspec.Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]
Count = Annotated[int, msgspec.Meta(ge=1)]


class Status(StrEnum):
    """How a run ended, whatever its verdict."""

    RUNNING = "running"
    OK = "ok"
    DIVERGED = "diverged"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class Verdict(StrEnum):
    """How the training compares with that of one process. docs/verdicts.md defines each."""

    IDENTICAL = "identical"
    EQUIVALENT = "equivalent"
    CONSISTENT = "consistent"  # only from `watch`, which compares the ranks with each other
    APPROXIMATE = "approximate"
    DIFFERENT = "different"
    UNCHECKED = "unchecked"


class Cause(StrEnum):
    """The kinds of mistake that a finding can name, and that `expect=` can excuse."""

    REPLICAS_DIFFER = "replicas_differ"
    BUFFERS_DIFFER = "buffers_differ"
    DUPLICATE_SAMPLES = "duplicate_samples"
    ORDER_REPEATS = "order_repeats"
    SHARED_RANDOMNESS = "shared_randomness"
    UNEQUAL_WEIGHTING = "unequal_weighting"
    STALE_WEIGHTS = "stale_weights"
    LOCAL_GRADIENT = "local_gradient"
    GRADIENT_SCALE = "gradient_scale"
    NOT_REDUCED = "not_reduced"
    MISSING_RANK = "missing_rank"
    STALE_GRADIENT = "stale_gradient"
    CORRUPT_GRADIENT = "corrupt_gradient"
    PRECISION_LOSS = "precision_loss"
    LEARNING_RATE = "learning_rate"
    OPTIMIZER_UPDATE = "optimizer_update"
    COUPLED_SAMPLES = "coupled_samples"
    SAMPLES_DROPPED = "samples_dropped"
    SAMPLING_DIFFERS = "sampling_differs"
    OUT_OF_STEP = "out_of_step"
    PARAMETERS_DIFFER = "parameters_differ"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Finding:
    """A difference that was found, where it was found, and its cause."""

    cause: Cause
    step: int
    rank: int
    tensor: str | None
    message: str
    # The numbers that the message quotes, by name.
    figures: dict[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Basis:
    """What a verdict rests on."""

    steps_replayed: int
    steps_watched: int
    # The largest error of a delivered element, as a share of its bound.
    worst_share_of_bound: float | None  # None in a run of a script
    # The distance of the delivered gradient from the true mean, relative, over the replayed steps.
    gradient_error: float | None
    # By all ranks in one step; `bytes_needed` is what their algorithm needs without compression.
    bytes_sent: float | None
    bytes_needed: float
    wrong_elements: int = 0
    # The expected causes that were seen. None in an early record: any of `expect` may have been.
    excused: list[Cause] | None = None
    # The furthest that the replicas were from their mean, as a root mean square relative to its norm. None
    # under a backend whose replicas must be equal.
    drift: float | None = None


@dataclass(frozen=True)
class WholeBatch:
    """The first step's gradient against that of one pass over all its samples."""

    samples: int
    error: Finite | None  # relative to that pass's; None if there was none
    reason: str | None = None  # why they differ, or were not compared; None if they agree
    in_eval_mode: list[str] = field(default_factory=list)  # the kinds of module that would draw at random


@dataclass(frozen=True)
class Memory:
    """The bytes that one rank holds."""

    parameters: int
    gradients: int
    optimizer: int
    peak: int | None = None  # with activations, and the backend's buffers


@dataclass(frozen=True)
class CrossBarrier:
    """Whether steps left their exchange and update to the next forward pass."""

    crossed: bool
    steps: int = 0  # that did, since the last resume
    reason: str | None = None  # why none did


@dataclass(frozen=True)
class MeasuredLink:
    """An emulated host's link, as it was asked for and as it turned out."""

    host: str
    bits_per_second: float
    delay: float
    # TCP's payload, between the host and the switch, before the run.
    achieved_up: float
    achieved_down: float
    round_trip: float
    # On the wire, during the whole run.
    bytes_sent: int | None = None
    bytes_received: int | None = None


@dataclass(frozen=True)
class Outlier:
    """A host that stands out from the others."""

    host: int
    name: str
    what: str  # link, latency or compute
    ratio: float  # to the median: of the bandwidth, the latency or the speed
    direction: str | None = None  # of a link: send, receive or both
    rank: int | None = None  # that computes slowly
    seconds: float | None = None  # its latency


@dataclass(frozen=True)
class Shift:
    """A lasting change in the step time."""

    step: int
    cause: str  # network, compute, rank or unknown
    rank: int | None
    seconds_before: float
    seconds_after: float
    # The rank's, as for a straggler, or else those of the outlier whose link explains it.
    host: str | None = None
    ratio: float | None = None
    outliers: list[Outlier] = field(default_factory=list, hash=False)  # among the links, after the run


@dataclass(frozen=True)
class Straggler:
    """A rank that computes more slowly than the others throughout."""

    rank: int
    host: str
    ratio: float  # of its compute to that of the quickest rank


@dataclass(frozen=True)
class Resumption:
    """Where a run was resumed, and what had trained the steps before."""

    step: int
    started: str
    backend_before: str
    world_size_before: int


@dataclass(frozen=True)
class Decision:
    """From `step` on, an adaptive run has this batch, and the rate that this noise scale gives it."""

    step: int
    global_batch: int
    noise_scale: float


@dataclass(frozen=True)
class Reading:
    """A test during the run. The loss and the speed are those since the reading before."""

    updates: int
    epochs: int | float  # whole at the end of an epoch, and tables show it so
    seconds: float  # on the steps' clock, which stops for checks and tests
    loss: float
    samples_per_second: float
    train_accuracy: float
    test_accuracy: float
    bytes_sent: int | None = None  # by all ranks, since the run's first step. None if they were not counted


@dataclass(frozen=True)
class Comparison:
    """The ranks' gradient against their twin's. Both figures are norms, relative to the twin's gradient."""

    step: int
    error: Finite
    bound: Finite
    tensor: str | None = None  # None for the whole gradient


@dataclass(frozen=True)
class ScriptCheck:
    """What `check` found out about a script, apart from the verdict."""

    command: list[str]  # what followed `--`
    steps: list[Comparison] = field(default_factory=list)
    tensors: list[Comparison] = field(default_factory=list)  # those nearest their bounds, or furthest past
    losses: list[Finite | None] = field(default_factory=list)  # each step's last, averaged over the ranks
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    stand_ins: list[str] = field(default_factory=list)
    kept_apart: list[str] = field(default_factory=list)  # the folders that the script could not change
    # What a passing verdict leaves open, such as the coverage of an endless stream. Its own line says so.
    provisos: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # those of the notes that keep a script from passing
    # What the ranks' updates were seen to use. Each is empty if they made none, and in an early record.
    device: str = ""  # cpu, cuda or simulated
    transport: str = ""
    strategy: str = ""

    @property
    def joined_provisos(self) -> str:
        """The provisos as one clause, or "" if there are none. Each may have commas of its own."""
        return "; and ".join(self.provisos)


@dataclass(frozen=True)
class ScriptLoop:
    """How the script of a run was seen to train. Each line is given as `train.py:31`."""

    # What it does by itself: DDP, parallelize, FSDP, DeepSpeed, or by hand. With one rank it may be none.
    # Only under DDP did the run's backend take the exchange over.
    strategy: str
    framework: str | None = None  # through which it trains: Trainer, Accelerate or Lightning
    wraps_at: str | None = None  # the line that leads to DDP
    loader_at: str | None = None  # the line that made its training loader, if it has one
    loader_workers: int | None = None
    models: int = 1  # that train
    passes: int = 1  # backward passes in a step
    exchanges: int = 1  # of those, the ones in which DDP was to exchange


@dataclass(frozen=True)
class Record:
    """The whole of run.json, for a run or for a check of a script."""

    config: dict[str, Any]
    environment: dict[str, Any]
    started: str
    world_size: Count
    origin: str = "local"
    status: Status = Status.RUNNING
    error: str | None = None
    verdict: Verdict = Verdict.UNCHECKED
    finding: Finding | None = None  # the first
    further_findings: list[Finding] = field(default_factory=list)  # of a check, if they do not follow from it
    basis: Basis | None = None
    whole_batch: WholeBatch | None = None
    notes: list[str] = field(default_factory=list)
    weights_sha256: str | None = None
    steps: int = 0
    loss: Finite | None = None
    test_accuracy: Finite | None = None
    steps_timed: int = 0
    step_seconds: Positive | None = None
    samples_per_second: Positive | None = None
    sustained_samples_per_second: Positive | None = None
    training_seconds: float | None = None
    peak_memory_bytes: Count | None = None
    memory: list[Memory] = field(default_factory=list)  # by rank, without the verifier's
    memory_needed: Memory | None = None  # by the algorithm, for each rank
    phases: dict[str, dict[str, Finite]] = field(default_factory=dict)
    cross_barrier: CrossBarrier | None = None  # None under a backend that cannot
    slowest_rank: int | None = None
    straggler: Straggler | None = None
    shift: Shift | None = None
    links: list[MeasuredLink] = field(default_factory=list)
    # The links or the paced compute fell short of what was asked; the notes say how.
    emulation_fell_short: bool = False
    # The share of the timed steps spent waiting for cores that other programs had. None in an early record.
    disturbance: Finite | None = None
    resumed: list[Resumption] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)
    script: ScriptCheck | None = None  # only from `check`, whose keys `config` then holds
    loop: ScriptLoop | None = None  # only of a run of a script, once that has made a step
    # The pace and the links were slowed by this factor. All times and rates are those of the real cluster.
    time_scale: Positive = 1.0

    def __post_init__(self) -> None:
        if not all("p50" in percentiles for percentiles in self.phases.values()):
            raise ValueError("a phase has no p50")

    @property
    def is_finished(self) -> bool:
        """Whether the run reached an end of its own, so that a resume has nothing to do."""
        return self.status in (Status.OK, Status.DIVERGED)

    @property
    def predates_order(self) -> bool:
        """Whether it is the run of a release in which `reduction=native` was what `unordered` is now."""
        return not self.script and "ordered" not in self.environment

    @property
    def agrees(self) -> bool:
        """Whether it was checked, and nothing was found."""
        return self.verdict not in (Verdict.DIFFERENT, Verdict.UNCHECKED)

    @property
    def findings(self) -> list[Finding]:
        """All the findings, in the order in which they were made."""
        return [self.finding, *self.further_findings] if self.finding else []

    @property
    def is_different(self) -> bool:
        return self.verdict == Verdict.DIFFERENT or self.finding is not None

    @property
    def went_wrong(self) -> bool:
        """Whether it is different, or did not end well. A run that is merely unchecked did not go wrong."""
        return self.is_different or self.status != Status.OK

    @property
    def exit_status(self) -> Exit:
        if self.is_different:
            return Exit.DIFFERENT
        if self.status != Status.OK:
            return Exit.FAILED
        has_no_exchange = self.loop is not None and self.world_size == 1
        is_exempt = self.config.get("check") == "none" or has_no_exchange
        return Exit.DONE if self.agrees or is_exempt else Exit.UNCHECKED


class StepRow(NamedTuple):
    """One row of steps.csv."""

    step: int
    epoch: int
    loss: float
    lr: float
    noise_scale: float | None
    seconds: float
    samples: int
    timed: int
    checked: int
    # The phases of the rank that computed longest, which therefore waited for no other.
    data: float
    forward: float
    backward: float
    exchange: float
    optimizer: float
    slowest_rank: int
    least_compute: float
    cpu_wait: float


@dataclass(frozen=True)
class Claim:
    """Something that a study expects of its runs, and whether they bore it out."""

    text: str
    holds: bool

    def __str__(self) -> str:
        return f"{'holds' if self.holds else 'DOES NOT HOLD'}: {self.text}"


@dataclass(frozen=True)
class Claims:
    """The whole of claims.json: what a finished study asked, and how its claims came out."""

    study: str
    about: str
    holding: list[str]
    failing: list[str]


def is_own_backend(backend: Mapping[str, Any]) -> bool:
    """Return whether a config's `backend` section names the user's own class or hook."""
    return bool(backend.get("factory") or backend.get("hook"))


def backend_kind(backend: Mapping[str, Any]) -> str:
    """Return which backend a config's section runs: `custom` for the user's own, whatever they call it."""
    return "custom" if is_own_backend(backend) else str(backend.get("name", ""))


def may_drift(backend: Mapping[str, Any]) -> bool:
    """Return whether a config's `backend` section lets the ranks' weights differ between their meetings."""
    return backend_kind(backend) == "local_sgd" or bool(backend.get("lossy"))
