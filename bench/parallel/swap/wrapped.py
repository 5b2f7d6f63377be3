"""`bucketed` and `byteps` in the reducer's place: DDP calls its module through a `Parallelized`."""

import weakref
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.errors import BadInput
from bench.parallel.crossing.obstacles import lasting_obstacles
from bench.parallel.swap import optimizers
from bench.parallel.swap.exchange import OwnExchange, Wording
from bench.parallel.wrapper.model import Parallelized
from bench.probe.private.compiler import uncompiled, uncompiled_itself
from bench.records import CrossBarrier

_OTHER_NORM = (
    "Clipping took its norm from the ranks' slices, in float64, so the weights may differ from DDP's by the "
    "rounding of that norm. backend.cross_barrier=false gives torch's own."
)


class WrappedExchange(OwnExchange):
    """Tells the wrapper when DDP would exchange, and gives it each optimizer as that appears."""

    def __init__(self, wording: Wording, wrapper: Parallelized) -> None:
        super().__init__(wording)
        assert wrapper.passes
        self._wrapper = wrapper
        self._passes = wrapper.passes
        self._passes.is_asked_by_ddp = False
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self.barrier = self._passes.barrier
        self._meet_optimizers()

    @uncompiled_itself
    def forward(self, wrapper: DistributedDataParallel, /, *inputs: Any, **named: Any) -> Any:
        self._meet_optimizers()
        return self._wrapper.forward(
            *inputs, **named
        )  # not by a call, which a probe would take for a model's

    def expect_backward(self, outputs: list[Tensor]) -> None:
        self._passes.is_asked_by_ddp = True

    def notes(self) -> list[str]:
        late = self._passes.late
        return [*super().notes(), _OTHER_NORM] if late and late.clips_by_slices else super().notes()

    def cross_barrier(self) -> CrossBarrier:
        return self._wrapper.cross_barrier

    @uncompiled
    def _meet_optimizers(self) -> None:
        """Hook the new ones. One that steps without a hook reads the gradients, and so waits for them."""
        if not (self._wrapper.passes and torch.is_grad_enabled()):
            return
        for optimizer in optimizers.holding(self._passes.names, self._optimizers):
            self._optimizers.add(optimizer)
            obstacle = next(lasting_obstacles({}, [optimizer]), None)
            if not obstacle:
                self._wrapper.hook(optimizer)
            elif self._passes.options.always_cross:
                raise BadInput(f"cross_barrier cannot be true: {obstacle}. Use auto, or change that.")
            elif self._passes.watch:
                self._passes.watch.keep_barrier(obstacle)
