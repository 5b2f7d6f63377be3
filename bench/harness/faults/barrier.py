"""The mistake that only a run which crosses the barrier between steps can make."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from bench.harness.faults.engines import FaultyEngine
from bench.harness.spec import TrainSpec
from bench.parallel.crossing import guards
from bench.parallel.crossing.engine import CrossingEngine
from bench.parallel.engine import Engine, Settings


class EarlyLayer(FaultyEngine):
    """A step's first layer does not wait for its update, which then comes as one through `.data` would."""

    def __init__(self, real: Engine, module: nn.Module, spec: TrainSpec) -> None:
        super().__init__(real, module, spec)
        assert isinstance(real, CrossingEngine)
        self.crossing, self._is_first = real.crossing, False
        for layer in module.modules():
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
                nn.Module.register_forward_pre_hook(layer, self._hurry)
        optimizer, step = real.optimizer, real.optimizer.step

        def unseen_by_autograd() -> Any:
            updated = tuple(parameter for group in optimizer.param_groups for parameter in group["params"])
            with torch.autograd._unsafe_preserve_version_counter(updated):
                return step()

        vars(optimizer)["step"] = unseen_by_autograd

    def step(self, settings: Sequence[Settings], clip: float | None) -> None:
        self.real.step(settings, clip)
        self._is_first = True

    def _hurry(self, layer: nn.Module, _: object) -> None:
        if self._is_first:
            guards.release(layer.parameters(recurse=False))
        self._is_first = False
