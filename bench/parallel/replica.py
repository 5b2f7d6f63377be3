"""A replica is a backend that keeps the whole model on every rank, and so only has to exchange gradients.

`Replica` is all that a user's backend must implement. `BaseReplica` has what ours share: the broadcasts
that keep the ranks' models equal.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from bench.parallel.engine import EngineConfig
from bench.parallel.gradients import drop_unused_gradients, trainable
from bench.parallel.transport import Transport
from bench.system.tensors.buffers import named_buffers


class Replica(Protocol):
    """The methods mean what `Engine`'s do, and leave the mean in `p.grad`. It may also have `close()`."""

    @property
    def model(self) -> Callable[..., Any]: ...

    @property
    def optimizer(self) -> Optimizer: ...

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]: ...

    def finish_gradients(self) -> None: ...


Attach = Callable[[nn.Module, Optimizer, EngineConfig], Replica]


def close_replica(replica: Replica) -> None:
    if hasattr(replica, "close"):
        replica.close()


class BaseReplica(ABC):
    """Broadcasts rank 0's weights at the start, and its buffers in each step. A subclass exchanges."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, options: EngineConfig, transport: Transport
    ) -> None:
        self.model: Callable[..., Any] = model
        self.optimizer = optimizer
        self._module = model
        self._options = options
        self._transport = transport
        self._parameters = trainable(model)
        self._in_step = False
        self._in_last_pass = False  # stays so until the exchange is over
        if options.broadcast_weights:
            transport.broadcast_all([*model.parameters(), *model.buffers()], "weights")

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        self._begin_step()
        self._in_last_pass = last
        yield

    def finish_gradients(self) -> None:
        self._begin_step()  # a rank without a micro-batch has yet to join the broadcast
        self._exchange()
        self._in_step = self._in_last_pass = False

    def close(self) -> None:
        self._transport.close()

    @abstractmethod
    def _exchange(self) -> None:
        """Replace this rank's gradients with the mean over all ranks."""

    def _begin_step(self) -> None:
        if not self._in_step and self._options.broadcast_buffers:
            self._broadcast_buffers()
        self._in_step = True

    def _broadcast_buffers(self) -> None:
        self._transport.broadcast_all(named_buffers(self._module).values(), "buffers")

    def _drop_unused(self, used: Tensor) -> None:
        """Count each parameter's users over all ranks, and drop the gradients that have none."""
        if self._options.find_unused:
            used = used.to(self._parameters[0].device)
            self._transport.start_sum(used, "used").wait()
            drop_unused_gradients(self._parameters, used)
