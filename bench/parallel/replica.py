"""A backend that keeps the whole model on every rank, and only has to exchange its gradients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from bench.parallel.engine import EngineConfig


class Replica(Protocol):
    """Public: users' classes implement it. Its methods are `Engine`'s, and leave the mean in `p.grad`."""

    @property
    def model(self) -> Callable[..., Any]: ...

    @property
    def optimizer(self) -> Optimizer: ...

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]: ...

    def finish_gradients(self) -> None: ...


class ErrorFeedback(ABC):
    """A lossy replica that carries what it left out into its next step. Its methods are `Engine`'s too."""

    @abstractmethod
    def residuals(self) -> Sequence[Tensor | None]: ...

    @abstractmethod
    def exchange_state(self) -> Mapping[str, Tensor]: ...


Attach = Callable[[nn.Module, Optimizer, EngineConfig], AbstractContextManager[Replica]]
