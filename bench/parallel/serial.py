"""The reference: one plain process that plays every rank in turn.

It sums each rank's micro-batches and then the ranks, as a real run does. With two ranks that leaves
one addition, which has no order, so every correct backend must give the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn
from torch.optim import Optimizer

from bench.parallel.engine import EngineConfig
from bench.parallel.gradients import trainable
from bench.system.tensors.buffers import Buffers


class SerialReplica:
    """The replica of `backend=serial`. A pass that is `last` ends one rank's turn."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> None:
        self.model = model
        self.optimizer = optimizer
        self._options = options
        self._parameters = trainable(model)
        self._sums: dict[Tensor, Tensor] = {}  # over the ranks that have had their turn
        # Each rank starts from the same buffers, and the step leaves rank 0's, as a broadcast would.
        self._buffers_at_start: Buffers | None = None
        self._buffers_of_rank_0: Buffers | None = None

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        if self._options.world_size > 1 and self._buffers_at_start is None:
            self._buffers_at_start = Buffers.of(self.model, self._options.writes_parameters)
        yield
        if last and self._buffers_at_start is not None:
            self._next_rank(self._buffers_at_start)

    def finish_gradients(self) -> None:
        for parameter, total in self._sums.items():
            parameter.grad = total.div_(self._options.world_size) if self._options.average else total
        if self._buffers_of_rank_0 is not None:
            self._buffers_of_rank_0.restore(self.model)
        self._sums = {}
        self._buffers_at_start = self._buffers_of_rank_0 = None

    def _next_rank(self, buffers_at_start: Buffers) -> None:
        for parameter in self._parameters:
            if parameter.grad is not None:
                so_far = self._sums.get(parameter)
                self._sums[parameter] = parameter.grad if so_far is None else so_far.add_(parameter.grad)
                parameter.grad = None
        if self._buffers_of_rank_0 is None:
            self._buffers_of_rank_0 = Buffers.of(self.model, self._options.writes_parameters)
        buffers_at_start.restore(self.model)
