"""Mistakes that only sharded training can make."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import nn

from bench.harness.faults.engines import FaultyEngine
from bench.harness.spec import TrainSpec
from bench.parallel.engine import Engine, EngineConfig, OptimizerFactory, Settings
from bench.system.tensors import tensors_among
from bench.system.tensors.norms import total_norm
from bench.system.tensors.shards import narrowed


class ClipByShard(FaultyEngine):
    """As when `clip_grad_norm_` is given the tensors that a rank holds."""

    def step(self, settings: Sequence[Settings], clip: float | None) -> None:
        assert clip
        shards = tensors_among(self.real.local_gradients().values())
        factor = (clip / (total_norm(shards) + 1e-6)).clamp(max=1)
        for shard in shards:
            shard.mul_(factor)
        self.real.step(settings, None)


class NoGather(FaultyEngine):
    """The last rank never gets the weights that the others have updated."""

    @torch.no_grad()
    def step(self, settings: Sequence[Settings], clip: float | None) -> None:
        weights, spans = self.real.local_parameters(), self.real.spans
        stale = {name: weights[name].clone() for name in spans.optimizer if self.is_last_rank}
        self.real.step(settings, clip)
        for name, before in stale.items():
            whole, own = spans.parameters[name], spans.optimizer[name]
            narrowed(before, whole, own).copy_(narrowed(weights[name], whole, own))
            weights[name].copy_(before)


def early_optimizer(spec: TrainSpec) -> TrainSpec:
    """It is made before the model is sharded, and so holds parameters that are no longer the model's."""

    def engine(
        model: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig
    ) -> AbstractContextManager[Engine]:
        optimizer = make_optimizer(model)
        return spec.engine(model, lambda _: optimizer, options)

    return replace(spec, engine=engine)
