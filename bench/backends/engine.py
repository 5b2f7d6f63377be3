"""The seam between a backend and all else: the loop, the verifier and the checkpoints know only an Engine."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

OptimizerState = Mapping[str, Mapping[str, Any]]  # by the parameter's name


class Engine(Protocol):
    """A model and its optimizer under one backend, in one process.

    The `full_` methods are collective. They give whole tensors by the plain model's names, however the engine
    stores them, and callers only read those.
    """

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

    def step(self, rates: Sequence[float], clip: float | None) -> None:
        """Clip to that norm, update with one rate for each parameter group, and drop the gradients."""

    def zero_grad(self) -> None: ...

    def learning_rates(self) -> list[float]:
        """Those that the last update really had."""

    def register_gradient_hook(
        self, name: str, hook: Callable[[Tensor], None], *, accumulated: bool = False
    ) -> RemovableHandle:
        """`hook` gets this rank's gradient of each pass, after the model's hooks and before the backend.

        With `accumulated` it gets the sum over the passes so far.
        """

    def full_parameters(self) -> Mapping[str, Tensor]:
        """Those that the model had when the engine was made, frozen ones too."""

    def full_gradients(self) -> Mapping[str, Tensor | None]:
        """Of the parameters that were trainable then."""

    def full_optimizer_state(self) -> OptimizerState:
        """Likewise."""

    def full_model(self) -> nn.Module:
        """The plain model with its present weights, to test or to save."""

    def load_full_state(self, parameters: Mapping[str, Tensor], optimizer_state: OptimizerState) -> None: ...

    def residuals(self) -> Sequence[Tensor | None]:
        """What a lossy exchange left out of each gradient, to send later. They never change in place."""

    def exchange_state(self) -> Mapping[str, Tensor]:
        """All that this rank's exchange carries from step to step. A resume writes into these tensors."""


@dataclass(frozen=True)
class EngineConfig:
    ranks: range  # those that this process plays
    ranks_per_node: tuple[int, ...]
    transport: str = "gloo"
    find_unused: bool = False  # it costs an exchange, so a model declares that it needs it
    writes_parameters: bool = False  # in the forward pass
    average: bool = True  # or else leave the sum
    exact_terms: int | None = None  # under reduction=exact, the most micro-batches in a step
    half_precision: bool = False
    powersgd_rank: int = 1
    bucket_mb: float | None = None  # None leaves it to the backend
    server_hosts: tuple[int, ...] = ()  # the nodes are the first hosts
    link_bytes_per_second: float | None = None  # of the slowest link, where it is known
    link_delay: float = 0
    broadcast_weights: bool = True
    broadcast_buffers: bool = True

    @property
    def world_size(self) -> int:
        return sum(self.ranks_per_node)


# The engine makes the optimizer, since it may first replace the parameters.
OptimizerFactory = Callable[[Iterable[Tensor]], Optimizer]
EngineFactory = Callable[[nn.Module, OptimizerFactory, EngineConfig], AbstractContextManager[Engine]]
