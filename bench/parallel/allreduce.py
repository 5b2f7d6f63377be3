"""Data parallelism as tutorials teach it: after the backward pass, all-reduce one gradient at a time.

Each rank has computed the gradient of its own samples. An all-reduce leaves the sum over the ranks on all
of them, and dividing by their number gives the gradient of the whole batch. All ranks then make the same
update to the same weights, and so stay equal without ever sending a weight.

It is slow in two ways, which bucketed.py mends. The network is idle during the backward pass, and the
processor during the exchange. And every tensor, however small, pays for a round of messages of its own.
"""

from torch import nn

from bench.errors import RunFailure
from bench.parallel.distributed import DistributedEngine
from bench.parallel.engine import EngineConfig, OptimizerFactory
from bench.parallel.gradients import fill_missing_gradients
from bench.parallel.sparse import SparseExchange
from bench.parallel.transport import connect


class AllReduceEngine(DistributedEngine):
    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(module, options, connect(options))
        self._dense = {name: p for name, p in self._trainable.items() if name not in options.sparse}
        self._sparse_exchange = SparseExchange(options) if options.sparse else None
        self.optimizer = make_optimizer(module)
        self._broadcast_weights()

    def _exchange(self) -> None:
        # All ranks must join every all-reduce, also for a parameter that their samples did not use.
        used = fill_missing_gradients(self._dense.values())
        for index, (name, parameter) in enumerate(self._dense.items()):
            gradient = parameter.grad
            assert gradient is not None
            if gradient.is_sparse:
                raise RunFailure(
                    f"{name} has a sparse gradient, unlike in its first passes. Use sparse=False"
                )
            message = gradient.half() if self._options.half_precision else gradient
            if self._options.ordered:  # which cuts it into slices
                message = message.contiguous()
            self._transport.start_sum(message, f"gradient.{index}").wait()
            if message is not gradient:
                gradient.copy_(message)
            if self._options.average:
                gradient.div_(self._options.world_size)
        self._drop_unused(used, self._dense.values())
        if self._sparse_exchange:
            for parameter in (self._trainable[name] for name in self._options.sparse):
                parameter.grad = self._sparse_exchange.mean(parameter)
