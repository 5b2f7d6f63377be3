"""The engines of `backend=topk` and `backend=local_sgd`. They add the broadcast of rank 0's buffers."""

from contextlib import AbstractContextManager

from torch import Tensor, nn

from bench.parallel.distributed import DistributedEngine
from bench.parallel.engine import EngineConfig, OptimizerFactory
from bench.parallel.methods.local_sgd import LocalSgd
from bench.parallel.methods.topk import TopK
from bench.parallel.transport import TorchTransport


class _MethodEngine(DistributedEngine):
    method: TopK | LocalSgd

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(module, options, TorchTransport(options))
        self.optimizer = make_optimizer(module)

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        super().accumulating(last=last)
        return self.method.accumulating(last=last)

    def _exchange(self) -> None:
        self.method.finish_gradients()


class TopKEngine(_MethodEngine):
    method: TopK

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(module, make_optimizer, options)
        self.method = TopK(module, self.optimizer, options.ratio)

    def residuals(self) -> list[Tensor | None]:
        by_parameter = dict[Tensor, Tensor](zip(self.method.parameters, self.method.residuals, strict=True))
        return [by_parameter.get(parameter) for parameter in self._trainable.values()]


class LocalSgdEngine(_MethodEngine):
    method: LocalSgd

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(module, make_optimizer, options)
        self.method = LocalSgd(module, self.optimizer, *options.outer)

    def _broadcast_buffers(self) -> None:
        if self.method.start is None:  # Within a period, the ranks send nothing at all.
            super()._broadcast_buffers()
