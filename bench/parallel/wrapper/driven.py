"""The engine of `backend=bucketed` and `backend=byteps`: our own loop, on the wrapper that users get."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from bench.parallel.crossing import guards
from bench.parallel.engine import Engine, EngineConfig, OptimizerFactory
from bench.parallel.wrapper.model import Parallelized
from bench.parallel.wrapper.passes import Connect


class WrappedEngine(Engine):
    """Does what a script would, and also lets a rank without a micro-batch take part in a step."""

    def __init__(
        self, connect: Connect, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig
    ) -> None:
        super().__init__(module, options)
        self.optimizer = make_optimizer(module)
        self._wrapped = wrapper = Parallelized(module, [self.optimizer], connect, options)
        assert wrapper.passes
        self.passes = wrapper.passes
        self.barrier = self.passes.barrier
        self.rounds_norm_otherwise = bool(self.passes.late and self.passes.late.norms)
        self._exchanges = 0  # before this step
        if options.cross_barrier:
            for block in map(module.get_submodule, options.blocks):  # no guard works in compiled code
                nn.Module.register_forward_pre_hook(block, lambda block, _: guards.use(block.parameters()))

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        self.passes.should_exchange = last
        self.passes.buffers.begin_step()
        return nullcontext()

    def backward(self, loss: Tensor) -> None:
        self.passes.follow(loss)
        super().backward(loss)

    def finish_gradients(self) -> None:
        if self.passes.exchanges == self._exchanges:
            self.passes.exchange_now()
        self._exchanges = self.passes.exchanges

    def close(self) -> None:
        self.passes.close()

    def local_gradients(self) -> Mapping[str, Tensor | None]:
        """Return the gradients as they are. To look at them must not end a step's crossing."""
        return {name: guards.gradient_of(parameter) for name, parameter in self._trainable.items()}

    def _states(self) -> dict[Tensor, Any]:
        return guards.state_of(self.optimizer)

    def _update(self, clip: float | None) -> None:
        if clip is not None and self.rounds_norm_otherwise:
            nn.utils.clip_grad_norm_(self._trainable.values(), clip)
            clip = None
        super()._update(clip)
