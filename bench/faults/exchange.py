"""Mistakes in and around the exchange, made on a real backend."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.backends.base import Replica, Wiring
from bench.backends.byteps.session import library
from bench.backends.tensors import fill_missing_gradients, trainable
from bench.system.process_groups import new_group
from bench.training.parts import Parts


class Mistake:
    """A replica that passes everything on to the real one. A subclass gets one thing wrong."""

    def __init__(self, real: Replica, module: nn.Module, parts: Parts) -> None:
        self.real = real
        self.model: Callable[..., Any] = real.model
        self.optimizer = real.optimizer
        self.module = module
        self.parts = parts
        self.parameters = trainable(module)
        self.is_last_rank = parts.wiring.world_size - 1 in parts.wiring.ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return self.real.accumulating(last=last)

    def finish_gradients(self) -> None:
        self.real.finish_gradients()
        self.spoil([parameter.grad for parameter in self.parameters if parameter.grad is not None])

    def spoil(self, gradients: list[Tensor]) -> None:
        """Change the delivered gradients."""

    @classmethod
    def inject(cls, parts: Parts, *settings: Any) -> Parts:
        @contextmanager
        def attach(model: nn.Module, optimizer: Optimizer, wiring: Wiring) -> Iterator[Replica]:
            with parts.attach(model, optimizer, wiring) as real:
                yield cls(real, model, parts, *settings)

        return replace(parts, attach=attach)


class DivideTwice(Mistake):
    def spoil(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            gradient /= self.parts.wiring.world_size


class UndoneMean(Mistake):
    """For hooks that divide inside torch, where the division cannot be left out."""

    def spoil(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            gradient *= self.parts.wiring.world_size


class DoubleReduce(Mistake):
    def __init__(self, real: Replica, module: nn.Module, parts: Parts) -> None:
        super().__init__(real, module, parts)
        self._group = new_group(parts.wiring.transport)

    def spoil(self, gradients: list[Tensor]) -> None:
        for gradient in gradients:
            dist.all_reduce(gradient, group=self._group)
            gradient /= self.parts.wiring.world_size


class StaleGradient(Mistake):
    _previous: Tensor | None = None

    def spoil(self, gradients: list[Tensor]) -> None:
        fresh = gradients[0].clone()
        if self._previous is not None:
            gradients[0].copy_(self._previous)
        self._previous = fresh


class CorruptElements(Mistake):
    def spoil(self, gradients: list[Tensor]) -> None:
        if self.is_last_rank:
            flat = max(gradients, key=Tensor.numel).view(-1)
            part = len(flat) // 8
            flat[:part] = flat[-part:]


class ZeroForUnused(Mistake):
    def spoil(self, gradients: list[Tensor]) -> None:
        fill_missing_gradients(self.parameters)


class DroppedRank(Mistake):
    def __init__(self, real: Replica, module: nn.Module, parts: Parts) -> None:
        super().__init__(real, module, parts)
        if parts.plan.step(0).batches[-1].rank in parts.wiring.ranks:
            for parameter in self.parameters:
                parameter.register_hook(lambda own: own if own is None else torch.zeros_like(own))


class _HoldsBack(Mistake):
    """Keeps the backend from starting the exchange during the backward pass."""

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return self.real.accumulating(last=False)


class SkipReduce(_HoldsBack):
    def __init__(self, real: Replica, module: nn.Module, parts: Parts) -> None:
        super().__init__(real, module, parts)
        self.model = module

    def finish_gradients(self) -> None:
        pass


class ClipBeforeReduce(_HoldsBack):
    def __init__(self, real: Replica, module: nn.Module, parts: Parts, clip: float) -> None:
        super().__init__(real, module, parts)
        self._clip = clip

    def finish_gradients(self) -> None:
        nn.utils.clip_grad_norm_(self.parameters, self._clip)
        super().finish_gradients()


def rewired(**changes: Any) -> Callable[[Parts], Parts]:
    return lambda parts: replace(parts, wiring=replace(parts.wiring, **changes))


def byteps_that_sums(parts: Parts) -> Parts:
    """BytePS's wrappers always ask for the mean. As in its faulty release, the library ignores that."""

    @contextmanager
    def attach(model: nn.Module, optimizer: Optimizer, wiring: Wiring) -> Iterator[Replica]:
        ops = library("byteps.torch.ops")

        def summing(real: Callable[..., Any]) -> Callable[..., Any]:
            return lambda tensor, output, average, *rest: real(tensor, output, False, *rest)

        calls = {
            name: summing(getattr(ops, name)) for name in ("_do_push_pull_async", "_do_push_pull_group_sync")
        }
        with mock.patch.dict(vars(ops), calls), parts.attach(model, optimizer, wiring) as replica:
            yield replica

    return replace(parts, attach=attach)
