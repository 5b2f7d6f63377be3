"""What a replica must do for itself when no wrapper does it: the broadcasts, and unused parameters."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.parallel.engine import EngineConfig
from bench.parallel.tensors import broadcast, drop_unused_gradients, trainable
from bench.system.process_groups import new_group
from bench.system.tensors.buffers import named_buffers


class Pending(Protocol):
    def wait(self) -> object: ...


@dataclass(frozen=True)
class All:
    waits: Sequence[Callable[[], object]]

    def wait(self) -> None:
        for wait in self.waits:
            wait()


class Transport(Protocol):
    """Collectives in place. A name always stands for a tensor of the same size and type."""

    def start_sum(self, tensor: Tensor, name: str) -> Pending: ...

    def broadcast(self, tensor: Tensor, name: str) -> None: ...


class TorchTransport:
    def __init__(self, options: EngineConfig, ranks: Sequence[int] | None = None) -> None:
        self.group = new_group(options.transport, ranks)
        self._relay = ThreadPoolExecutor(1)  # one, so that the sums start in order

    def start_sum(self, tensor: Tensor, name: str, after: Pending | None = None) -> Pending:
        if after is None:
            return cast(Pending, dist.all_reduce(tensor, group=self.group, async_op=True))
        self._relay.submit(after.wait)
        started = self._relay.submit(self.start_sum, tensor, name)
        return All([after.wait, lambda: started.result().wait()])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        dist.broadcast(tensor, src=0, group=self.group)


class ManualReplica(ABC):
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
        if options.broadcast_weights:
            state = [*model.parameters(), *model.buffers()]
            broadcast(state, lambda flat: transport.broadcast(flat, "weights"))

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        self._begin_step()
        self._before_micro_batch(last)
        yield

    def finish_gradients(self) -> None:
        self._begin_step()
        self._exchange()
        self._in_step = False

    def _begin_step(self) -> None:
        if not self._in_step and self._options.broadcast_buffers:
            self._broadcast_buffers()
        self._in_step = True

    def _broadcast_buffers(self) -> None:
        buffers = named_buffers(self._module).values()
        broadcast(buffers, lambda flat: self._transport.broadcast(flat, f"buffers.{len(flat)}"))

    def _before_micro_batch(self, last: bool) -> None:  # noqa: B027
        """For replicas that start the exchange during the last backward pass."""

    @abstractmethod
    def _exchange(self) -> None: ...

    def _drop_unused(self, used: Tensor) -> None:
        if self._options.find_unused:
            used = used.to(self._parameters[0].device)
            self._transport.start_sum(used, "used").wait()
            drop_unused_gradients(self._parameters, used)
