"""Mistakes in and around the exchange and the update, made on a real backend."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.harness.spec import TrainSpec
from bench.parallel.barrier import Barrier
from bench.parallel.crossing import guards
from bench.parallel.engine import Engine, EngineConfig, OptimizerFactory, Settings
from bench.parallel.gradients import fill_missing_gradients, trainable
from bench.probe.private.autograd import unseen_writes
from bench.system.collectives import new_group
from bench.system.patching import around
from bench.system.tensors import narrowed, tensors_among
from bench.system.tensors.updates import total_norm


class FaultyEngine:
    """Passes everything on to the real engine. A subclass gets one thing wrong."""

    def __init__(self, real: Engine, module: nn.Module, spec: TrainSpec) -> None:
        self.real = real
        self.module = module
        self.spec = spec
        self.parameters = trainable(module)
        self.world_size = spec.engine_config.world_size
        self.is_last_rank = self.world_size - 1 in spec.ranks
        self.barrier = Barrier()  # one that is never crossed
        self.barrier.why_kept = f"fault={spec.config.fault} acts on the whole gradient"
        self.setup()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def setup(self) -> None:
        """Prepare the mistake, before the first step."""

    def finish_gradients(self) -> None:
        self.real.finish_gradients()
        self.spoil([g for g in self.real.local_gradients().values() if g is not None and g.numel()])

    def spoil(self, gradients: list[Tensor]) -> None:
        """Change the delivered gradients, or this rank's shards of them."""

    @classmethod
    def inject(cls, spec: TrainSpec) -> TrainSpec:
        """Return the spec with this class around its engine."""

        @contextmanager
        def engine(model: nn.Module, optimizer: OptimizerFactory, options: EngineConfig) -> Iterator[Engine]:
            with spec.engine(model, optimizer, options) as real:
                yield cast(Engine, cls(real, model, spec))

        return replace(spec, engine=engine)


class DivideTwice(FaultyEngine):
    """The mean is divided by the number of ranks again."""

    def spoil(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            gradient /= self.world_size


class UndoneMean(FaultyEngine):
    """The mean becomes the sum, under a library whose division cannot be left out."""

    def spoil(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            gradient *= self.world_size


class DoubleReduce(FaultyEngine):
    """The mean is averaged again, which only wastes bytes."""

    def setup(self) -> None:
        self._group = new_group(self.spec.engine_config.transport)

    def spoil(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            dist.all_reduce(gradient, group=self._group)
            gradient /= self.world_size


class StaleGradient(FaultyEngine):
    """The first tensor gets the previous step's gradient."""

    _previous: Tensor | None = None

    def spoil(self, gradients: list[Tensor]) -> None:
        if not gradients:
            return
        fresh = gradients[0].clone()
        if self._previous is not None:
            gradients[0].copy_(self._previous)
        self._previous = fresh


class CorruptElements(FaultyEngine):
    """On the last rank, an eighth of the largest gradient is overwritten with another part of it."""

    def spoil(self, gradients: list[Tensor]) -> None:
        gradients = [gradient.values() if gradient.is_sparse else gradient for gradient in gradients]
        if self.is_last_rank and gradients:
            flat = max(gradients, key=Tensor.numel).view(-1)
            part = len(flat) // 8
            flat[:part] = flat[-part:]


class ZeroForUnused(FaultyEngine):
    """A parameter that no rank used gets zeros in place of None."""

    def spoil(self, gradients: list[Tensor]) -> None:
        fill_missing_gradients(self.parameters)


class DroppedRank(FaultyEngine):
    """The last rank that has samples sends zeros."""

    def setup(self) -> None:
        if self.spec.plan.step(0).batches[-1].rank in self.spec.ranks:
            for name in self.real.spans.gradients:
                self.real.register_gradient_hook(name, torch.zeros_like, last=True)


class _HoldsBack(FaultyEngine):
    """Keeps the backend from starting the exchange during the backward pass."""

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return self.real.accumulating(last=False)


class SkipReduce(_HoldsBack):
    """The loop calls the plain model, and nothing is exchanged."""

    def setup(self) -> None:
        self.model = self.module

    def finish_gradients(self) -> None:
        pass


class ClipBeforeReduce(_HoldsBack):
    """Each rank clips its own gradient, before the exchange."""

    def finish_gradients(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters, cast(float, self.spec.recipe.clip))
        super().finish_gradients()


class ClipByShard(FaultyEngine):
    """Each rank clips by the norm of its own shards, as `clip_grad_norm_` would if it were given those."""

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


class EarlyLayer(FaultyEngine):
    """A step's first layer does not wait for its late update, which then comes as if through `.data`."""

    def setup(self) -> None:
        self.barrier = self.real.barrier
        self._is_first = False
        for layer in self.module.modules():
            if any(parameter.requires_grad for parameter in layer.parameters(recurse=False)):
                nn.Module.register_forward_pre_hook(layer, self._hurry)

        # Each bucket's update steps a copy of the optimizer, which has its class.
        @around(type(self.real.optimizer).step, "__wrapped__")
        def _(step: Callable[[Optimizer], Any], optimizer: Optimizer) -> Any:
            updated = tuple(parameter for group in optimizer.param_groups for parameter in group["params"])
            with unseen_writes(updated):
                return step(optimizer)

    def step(self, settings: Sequence[Settings], clip: float | None) -> None:
        self.real.step(settings, clip)
        self._is_first = True

    def _hurry(self, layer: nn.Module, _: object) -> None:
        if self._is_first:
            guards.release(layer.parameters(recurse=False))
        self._is_first = False


def reconfigured(**changes: Any) -> Callable[[TrainSpec], TrainSpec]:
    """Return the fault of an engine that is made with these wrong options."""
    return lambda spec: replace(spec, engine_config=replace(spec.engine_config, **changes))


def early_optimizer(spec: TrainSpec) -> TrainSpec:
    """Make the optimizer before the model is sharded, with parameters that are then no longer the model's."""

    def engine(
        model: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig
    ) -> AbstractContextManager[Engine]:
        optimizer = make_optimizer(model)
        return spec.engine(model, lambda _: optimizer, options)

    return replace(spec, engine=engine)
