"""The reference: one plain process that plays every rank in turn.

It sums each rank's micro-batches and then the ranks, as a real run does. With two ranks that leaves
one addition, which has no order, so every correct backend must give the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from bench.parallel.engine import Engine, EngineConfig, OptimizerFactory
from bench.system.tensors.buffers import Buffers


class SerialEngine(Engine):
    """A pass that is `last` ends one rank's turn."""

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(module, options)
        self.optimizer = make_optimizer(module)
        self._sums: dict[Tensor, Tensor] = {}  # over the ranks that have had their turn
        # Each rank starts from the same buffers, and the step leaves rank 0's, as a broadcast would.
        self._buffers_at_start: Buffers | None = None
        self._buffers_of_rank_0: Buffers | None = None

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        if self._options.world_size > 1 and self._buffers_at_start is None:
            self._buffers_at_start = Buffers.of(self._module, self._options.writes_parameters)
        yield
        if last and self._buffers_at_start is not None:
            self._next_rank(self._buffers_at_start)

    def finish_gradients(self) -> None:
        for parameter, total in self._sums.items():
            parameter.grad = total.div_(self._options.world_size) if self._options.average else total
        if self._buffers_of_rank_0 is not None:
            self._buffers_of_rank_0.restore(self._module)
        self._sums = {}
        self._buffers_at_start = self._buffers_of_rank_0 = None

    def _next_rank(self, buffers_at_start: Buffers) -> None:
        for parameter in self._trainable.values():
            if parameter.grad is not None:
                so_far = self._sums.get(parameter)
                self._sums[parameter] = parameter.grad if so_far is None else so_far.add_(parameter.grad)
                parameter.grad = None
        if self._buffers_of_rank_0 is None:
            self._buffers_of_rank_0 = Buffers.of(self._module, self._options.writes_parameters)
        buffers_at_start.restore(self._module)
