"""The seam between a backend and all else: the loop, the verifier and the checkpoints know only an Engine."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from bench.parallel.cuts import Cuts
from bench.system.devices import Cpu

OptimizerState = Mapping[str, Mapping[str, Any]]  # by the parameter's name
GradientHook = Callable[[Tensor], Tensor | None]  # what it returns replaces the gradient
Settings = Mapping[str, Any]  # of one parameter group: its lr, and whatever else a schedule sets


@dataclass(frozen=True)
class Sharding:
    """What the ranks divide among them."""

    stage: int = 0  # as ZeRO counts: 1 is the optimizer's state, 2 the gradients too, 3 the parameters too
    ranks: int = 1  # that hold one copy between them. Rank r has the same shards as rank r + `ranks`
    # A rank receives only its shard of the mean gradient. All must then make equally many passes.
    scatters: bool = False
    each_pass: bool = False  # it exchanges after every micro-batch, and adds up the means

    @property
    def shards_parameters(self) -> bool:
        return self.stage == 3

    @property
    def parameter_ranks(self) -> int:
        return self.ranks if self.shards_parameters else 1

    @property
    def gradient_ranks(self) -> int:
        return self.ranks if self.scatters else 1


class Spans(NamedTuple):
    """By a parameter's name, the elements that this rank holds, counted in row-major order."""

    parameters: Mapping[str, range]
    gradients: Mapping[str, range]
    optimizer: Mapping[str, range]  # those that it updates


class Holdings(NamedTuple):
    """The tensors whose memory a rank is using."""

    parameters: Sequence[Tensor]
    gradients: Sequence[Tensor]
    optimizer: Sequence[Tensor]


class LateUpdates(Protocol):
    """Encloses what a forward pass does for the step before it."""

    def waiting(self) -> AbstractContextManager[object]: ...

    def updating(self, gradients: Mapping[str, Tensor | None]) -> AbstractContextManager[object]:
        """Of the parameters that were delivered these gradients."""


class Crossing(Protocol):
    """An engine's way across the barrier between steps."""

    # In this step `finish_gradients` only starts the exchange, and `step` leaves each parameter's update
    # until a pass is about to use it.
    is_on: bool
    observer: LateUpdates

    def plan(self) -> float:
        """Collective. Order the exchange by how the last step went; the first time, one with the barrier.

        Returns the share of such a step that crossing should save.
        """

    def finish(self) -> None:
        """Make the updates that are left. The next backward pass must come after it."""


class Engine(Protocol):
    """A model and its optimizer under one backend, in one process.

    The `local_` methods give this rank's own memory as plain tensors, by the plain model's names: the whole
    tensor, or the shard that `spans` names. None of them communicates.
    """

    @property
    def spans(self) -> Spans: ...

    @property
    def crossing(self) -> Crossing | None: ...

    @property
    def model(self) -> Callable[..., Any]:
        """What the forward pass must call."""

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        """Encloses one micro-batch's forward and backward pass.

        The step's first forward pass sees rank 0's buffers. The exchange may begin during the last.
        """

    def backward(self, loss: Tensor) -> None: ...

    def finish_gradients(self) -> None:
        """Leave each gradient the mean over the ranks. A rank that had no micro-batch calls it too.

        A gradient that some ranks lack counts as zero there. One that all lack stays None.
        """

    def step(self, settings: Sequence[Settings], clip: float | None) -> None:
        """Clip to that norm, update with each parameter group's settings, and drop the gradients."""

    def zero_grad(self) -> None: ...

    def learning_rates(self) -> list[float]:
        """Those that the last update really had."""

    def register_gradient_hook(
        self, name: str, hook: GradientHook, *, accumulated: bool = False, last: bool = False
    ) -> RemovableHandle:
        """`hook` gets this rank's gradient of each pass, after the model's hooks and before the backend.

        With `accumulated` it gets the sum over the passes so far. With `last` it runs after all such hooks.
        """

    def local_parameters(self) -> Mapping[str, Tensor]:
        """Those that the model had when the engine was made, frozen ones too."""

    def local_gradients(self) -> Mapping[str, Tensor | None]:
        """Of the parameters that were trainable then."""

    def local_optimizer_state(self) -> OptimizerState:
        """Likewise."""

    def load_full_state(self, parameters: Mapping[str, Tensor], optimizer_state: OptimizerState) -> None:
        """From whole tensors, of which it takes its shards."""

    def holdings(self) -> Holdings: ...

    def evaluating(self) -> AbstractContextManager[Callable[..., Any]]:
        """Gives what a test must call. Where the parameters are sharded, all ranks must call it alike."""

    def residuals(self) -> Sequence[Tensor | None]:
        """What a lossy exchange left out of each gradient, to send later. They never change in place."""

    def exchange_state(self) -> Mapping[str, Tensor]:
        """All that this rank's exchange carries from step to step. A resume writes into these tensors."""

    def attached(self) -> tuple[Any, Optimizer]:
        """Only where the backend is a `Replica`: that object, and the optimizer that it was given."""


@dataclass(frozen=True)
class EngineConfig:
    ranks: range  # those that this process plays
    ranks_per_node: tuple[int, ...]
    transport: str = "gloo"
    device: Cpu = field(default_factory=Cpu)
    find_unused: bool = False  # it costs an exchange, so a model declares that it needs it
    writes_parameters: bool = False  # in the forward pass
    average: bool = True  # or else leave the sum
    exact_terms: int | None = None  # under reduction=exact, the most micro-batches in a step
    half_precision: bool = False
    powersgd_rank: int = 1
    bucket_mb: float | None = None  # None leaves it to the backend
    server_hosts: tuple[int, ...] = ()  # the nodes are the first hosts
    has_network: bool = False  # real or emulated, and not loopback
    cross_barrier: bool = False  # some steps may
    link_bytes_per_second: float | None = None  # of the slowest link, where it is known
    link_delay: float = 0
    broadcast_weights: bool = True
    broadcast_buffers: bool = True
    joins_replicas: bool = True  # under hybrid sharding; or else each group averages only within itself
    sharding: Sharding = Sharding()
    blocks: tuple[str, ...] = ()  # the modules that are gathered or compiled, as a pass calls them

    @property
    def world_size(self) -> int:
        return sum(self.ranks_per_node)

    @property
    def cuts(self) -> Cuts:
        nodes = len(self.ranks_per_node)
        return Cuts(self.bucket_mb, self.has_network, nodes, self.link_bytes_per_second, self.link_delay)


# The engine makes the optimizer, since it may first replace the parameters.
OptimizerFactory = Callable[[nn.Module], Optimizer]
EngineFactory = Callable[[nn.Module, OptimizerFactory, EngineConfig], AbstractContextManager[Engine]]
