"""`reduction=exact` over any backend that can sum.

The backend is attached not to the model but to a float64 twin of its parameters, whose gradients are
the rank's fixed-point totals. So the exchange is the backend's own, unmodified.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.parallel.engine import EngineConfig
from bench.parallel.fixed_point import mean_from_grid, to_grid
from bench.parallel.manual import ManualReplica, TorchTransport
from bench.parallel.replica import Attach, Replica
from bench.parallel.tensors import loss_with_gradients, trainable
from bench.system.tensors.buffers import Buffers


class _Twin(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.wide = nn.ParameterList(p.detach().to(torch.float64, copy=True) for p in trainable(model))

    def forward(self, totals: list[Tensor | None]) -> Tensor:
        return loss_with_gradients(list(self.wide), totals)


class ExactReplica(ManualReplica):
    """The weights and the buffers are broadcast by torch."""

    def __init__(
        self, model: nn.Module, options: EngineConfig, twin: _Twin, inner: Replica, terms: int
    ) -> None:
        super().__init__(model, inner.optimizer, options, TorchTransport(options))
        self._inner = inner
        self._terms = terms
        self._named = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._twins = list(twin.wide)
        self._totals: dict[str, Tensor] = {}
        self._buffers_after_first: Buffers | None = None

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        self._begin_step()
        before = Buffers.of(self._module, self._options.writes_parameters)
        yield
        for name, parameter in self._named.items():
            if parameter.grad is not None:
                term = to_grid(parameter.grad, self._terms, name)
                self._totals[name] = self._totals[name].add_(term) if name in self._totals else term
                parameter.grad = None
        # Only the step's first micro-batch, which is rank 0's at every world size, moves the statistics.
        if self._buffers_after_first is None:
            self._buffers_after_first = Buffers.of(self._module, self._options.writes_parameters)
        before.restore(self._module)

    def _exchange(self) -> None:
        if self._buffers_after_first is not None:
            self._buffers_after_first.restore(self._module)
            self._buffers_after_first = None
        with self._inner.accumulating(last=True):
            self._inner.model([self._totals.pop(name, None) for name in self._named]).backward()
        self._inner.finish_gradients()
        for parameter, twin in zip(self._named.values(), self._twins, strict=True):
            if twin.grad is not None:
                parameter.grad = mean_from_grid(twin.grad, self._terms, parameter.dtype)
                twin.grad = None


def exactly(attach: Attach, terms: int) -> Attach:
    """`attach`, for steps of at most `terms` micro-batches."""

    @contextmanager
    def attach_exactly(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Iterator[Replica]:
        twin = _Twin(model)
        with attach(twin, optimizer, replace(options, average=False, broadcast_weights=False)) as inner:
            yield ExactReplica(model, options, twin, inner, terms)

    return attach_exactly
