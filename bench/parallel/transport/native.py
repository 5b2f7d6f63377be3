"""The sums of torch.distributed itself, whose order depends on the library, the ranks and the element."""

from collections.abc import Sequence
from functools import cached_property

from torch import Tensor

from bench.parallel.engine import EngineConfig
from bench.parallel.transport.arithmetic import as_real
from bench.parallel.transport.interface import InTurn, Pending, Transport
from bench.parallel.transport.workers import Workers
from bench.system.collectives import new_group


class TorchTransport(Transport):
    """torch's all-reduce, on a new process group of these ranks or of all. Every rank must make it."""

    def __init__(self, options: EngineConfig, ranks: Sequence[int] | None = None) -> None:
        self.group = new_group(options.transport, ranks, options.timeout)

    def start_sum(self, tensor: Tensor, name: str, divisor: int = 1, after: Pending | None = None) -> Pending:
        if after is None:
            if divisor != 1:
                tensor.div_(divisor)
            return self.group.allreduce([as_real(tensor)])

        def start_when_ready() -> Pending:
            after.wait()
            return self.start_sum(tensor, name, divisor)

        started = self._relay.start(start_when_ready, tensor.device)
        return InTurn([lambda: started.wait().wait()])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        self.group.broadcast(as_real(tensor), 0).wait()

    @cached_property
    def _relay(self) -> Workers:
        return Workers(1)  # one, so that the sums start in order
