"""The reference: one plain process that plays every rank in turn.

It sums each rank's micro-batches and then the ranks, in the order that rank_order.py describes. With two
ranks that leaves one addition, which has no order, so every correct backend must give the same bits. With
more, those do that add in the same order.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from bench.parallel.engine import Engine, EngineConfig, OptimizerFactory
from bench.parallel.rank_order import summed_together
from bench.parallel.sparse import sparse_mean
from bench.system.tensors.buffers import Buffers


class SerialEngine(Engine):
    """A pass that is `last` ends one rank's turn. Ranks without a micro-batch must be the last ones."""

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(module, options)
        self.optimizer = make_optimizer(module)
        self._sum = _StepSum(options)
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
        if self._options.world_size == 1:
            for parameter in self._trainable.values():
                if parameter.grad is not None and parameter.grad.is_sparse:
                    parameter.grad = parameter.grad.coalesce()  # as any exchange leaves it
            return
        for parameter, mean in self._sum.means().items():
            parameter.grad = mean
        if self._buffers_of_rank_0 is not None:
            self._buffers_of_rank_0.restore(self._module)
        self._sum = _StepSum(self._options)
        self._buffers_at_start = self._buffers_of_rank_0 = None

    def _next_rank(self, buffers_at_start: Buffers) -> None:
        for parameter in self._trainable.values():
            if parameter.grad is not None:
                self._sum.add(parameter, parameter.grad)
                parameter.grad = None
        self._sum.end_rank()
        if self._buffers_of_rank_0 is None:
            self._buffers_of_rank_0 = Buffers.of(self._module, self._options.writes_parameters)
        buffers_at_start.restore(self._module)


class _StepSum:
    """One step's gradients, which it is given rank by rank and adds up in their own memory."""

    def __init__(self, options: EngineConfig) -> None:
        self._options = options
        groups = summed_together(options.ranks_per_node, by_node=options.ordered)
        self._node_ends = set(itertools.accumulate(groups))
        self._rank = 0
        # All of these go by the parameter.
        self._of_node: dict[Tensor, Tensor] = {}
        self._of_earlier_nodes: dict[Tensor, Tensor] = {}
        self._terms = Counter[Tensor]()
        self._sparse: dict[Tensor, list[Tensor | None]] = {}  # each rank's, since they are small

    def add(self, parameter: Tensor, gradient: Tensor) -> None:
        if gradient.is_sparse:
            by_rank = self._sparse.setdefault(parameter, [None] * self._options.world_size)
            by_rank[self._rank] = gradient.coalesce()
        else:
            _add_to(self._of_node, parameter, gradient)
            self._terms[parameter] += 1

    def end_rank(self) -> None:
        self._rank += 1
        if self._rank in self._node_ends:
            self._end_node()

    def means(self) -> dict[Tensor, Tensor]:
        options = self._options
        self._end_node()
        means = self._of_earlier_nodes
        for parameter, total in means.items():
            if options.ordered and self._terms[parameter] < options.world_size:
                total.add_(0.0)  # A real rank sends zeros for what it lacks, and they turn -0.0 into 0.0.
            if options.average:
                total.div_(options.world_size)
        for parameter, by_rank in self._sparse.items():
            mean = sparse_mean(by_rank, options)
            assert mean is not None
            _add_to(means, parameter, mean)  # Some other rank may have had a dense one.
        return means

    def _end_node(self) -> None:
        while self._of_node:
            _add_to(self._of_earlier_nodes, *self._of_node.popitem())


def _add_to(sums: dict[Tensor, Tensor], parameter: Tensor, term: Tensor) -> None:
    sums[parameter] = sums[parameter].add_(term) if parameter in sums else term
