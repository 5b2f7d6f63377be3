"""Mistakes in and around the exchange, made on a real backend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, cast
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.harness.spec import TrainSpec
from bench.parallel.byteps.session import library
from bench.parallel.engine import Crossing, Engine, EngineConfig, OptimizerFactory
from bench.parallel.tensors import fill_missing_gradients, trainable
from bench.system.process_groups import new_group


class FaultyEngine:
    """It passes everything on to the real engine. A subclass gets one thing wrong."""

    crossing: Crossing | None = None  # since it acts on the whole gradient

    def __init__(self, real: Engine, module: nn.Module, spec: TrainSpec) -> None:
        self.real = real
        self.module = module
        self.spec = spec
        self.parameters = trainable(module)
        self.world_size = spec.engine_config.world_size
        self.is_last_rank = self.world_size - 1 in spec.ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def finish_gradients(self) -> None:
        self.real.finish_gradients()
        self.spoil([g for g in self.real.local_gradients().values() if g is not None and g.numel()])

    def spoil(self, gradients: list[Tensor]) -> None:
        """Change the delivered gradients, or this rank's shards of them."""

    @classmethod
    def inject(cls, spec: TrainSpec) -> TrainSpec:
        @contextmanager
        def engine(model: nn.Module, optimizer: OptimizerFactory, options: EngineConfig) -> Iterator[Engine]:
            with spec.engine(model, optimizer, options) as real:
                yield cast(Engine, cls(real, model, spec))

        return replace(spec, engine=engine)


class DivideTwice(FaultyEngine):
    def spoil(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            gradient /= self.world_size


class UndoneMean(FaultyEngine):
    """For hooks that divide inside torch, where the division cannot be left out."""

    def spoil(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            gradient *= self.world_size


class DoubleReduce(FaultyEngine):
    def __init__(self, real: Engine, module: nn.Module, spec: TrainSpec) -> None:
        super().__init__(real, module, spec)
        self._group = new_group(spec.engine_config.transport)

    def spoil(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            dist.all_reduce(gradient, group=self._group)
            gradient /= self.world_size


class StaleGradient(FaultyEngine):
    _previous: Tensor | None = None

    def spoil(self, gradients: list[Tensor]) -> None:
        if not gradients:
            return
        fresh = gradients[0].clone()
        if self._previous is not None:
            gradients[0].copy_(self._previous)
        self._previous = fresh


class CorruptElements(FaultyEngine):
    def spoil(self, gradients: list[Tensor]) -> None:
        if self.is_last_rank and gradients:
            flat = max(gradients, key=Tensor.numel).view(-1)
            part = len(flat) // 8
            flat[:part] = flat[-part:]


class ZeroForUnused(FaultyEngine):
    def spoil(self, gradients: list[Tensor]) -> None:
        fill_missing_gradients(self.parameters)


class DroppedRank(FaultyEngine):
    def __init__(self, real: Engine, module: nn.Module, spec: TrainSpec) -> None:
        super().__init__(real, module, spec)
        if spec.plan.step(0).batches[-1].rank in spec.ranks:
            for name in real.spans.gradients:
                real.register_gradient_hook(name, torch.zeros_like, last=True)


class _HoldsBack(FaultyEngine):
    """Keeps the backend from starting the exchange during the backward pass."""

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return self.real.accumulating(last=False)


class SkipReduce(_HoldsBack):
    def __init__(self, real: Engine, module: nn.Module, spec: TrainSpec) -> None:
        super().__init__(real, module, spec)
        self.model = module

    def finish_gradients(self) -> None:
        pass


class ClipBeforeReduce(_HoldsBack):
    def finish_gradients(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters, cast(float, self.spec.recipe.clip))
        super().finish_gradients()


def reconfigured(**changes: Any) -> Callable[[TrainSpec], TrainSpec]:
    return lambda spec: replace(spec, engine_config=replace(spec.engine_config, **changes))


def byteps_that_sums(spec: TrainSpec) -> TrainSpec:
    """BytePS's wrappers always ask for the mean. As in its faulty release, the library ignores that."""

    @contextmanager
    def engine(model: nn.Module, optimizer: OptimizerFactory, options: EngineConfig) -> Iterator[Engine]:
        ops = library("byteps.torch.ops")

        def summing(real: Callable[..., Any]) -> Callable[..., Any]:
            return lambda tensor, output, average, *rest: real(tensor, output, False, *rest)

        calls = {
            name: summing(getattr(ops, name)) for name in ("_do_push_pull_async", "_do_push_pull_group_sync")
        }
        with mock.patch.dict(vars(ops), calls), spec.engine(model, optimizer, options) as real:
            yield real

    return replace(spec, engine=engine)
