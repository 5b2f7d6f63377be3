"""All-reduce by hand, as tutorials teach it: after the backward pass, one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer

from bench.parallel.engine import EngineConfig
from bench.parallel.manual import ManualReplica, TorchTransport
from bench.parallel.replica import Replica
from bench.parallel.tensors import fill_missing_gradients


class AllReduceReplica(ManualReplica):
    def _exchange(self) -> None:
        used = fill_missing_gradients(self._parameters)
        for index, parameter in enumerate(self._parameters):
            gradient = parameter.grad
            assert gradient is not None
            message = gradient.half() if self._options.half_precision else gradient
            self._transport.start_sum(message, f"gradient.{index}").wait()
            if message is not gradient:
                gradient.copy_(message)
            if self._options.average:
                gradient.div_(self._options.world_size)
        self._drop_unused(used)


@contextmanager
def attach(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Iterator[Replica]:
    yield AllReduceReplica(model, optimizer, options, TorchTransport(options))
