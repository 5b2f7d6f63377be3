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

from bench.backends.base import Attach, Replica, Wiring
from bench.backends.fixed_point import mean_from_grid, to_grid
from bench.backends.tensors import loss_with_gradients, restore, snapshot, trainable


class _Twin(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.wide = nn.ParameterList(
            nn.Parameter(p.detach().to(torch.float64, copy=True), p.requires_grad) for p in model.parameters()
        )
        # The model's own buffers, so that the backend broadcasts them.
        for index, buffer in enumerate(model.buffers()):
            self.register_buffer(f"buffer_{index}", buffer)

    def forward(self, totals: list[Tensor | None]) -> Tensor:
        return loss_with_gradients(trainable(self), totals)


class ExactReplica:
    def __init__(self, model: nn.Module, twin: _Twin, inner: Replica, terms: int) -> None:
        self.model = model
        self.optimizer = inner.optimizer
        self._inner = inner
        self._terms = terms
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        self._twins = trainable(twin)
        self._totals: dict[str, Tensor] = {}
        self._buffers_after_first: list[Tensor] | None = None

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        before = snapshot(self.model.buffers())
        yield
        for name, parameter in self._parameters.items():
            if parameter.grad is not None:
                term = to_grid(parameter.grad, self._terms, name)
                self._totals[name] = self._totals[name].add_(term) if name in self._totals else term
                parameter.grad = None
        # Only the step's first micro-batch, which is rank 0's at every world size, moves the statistics.
        if self._buffers_after_first is None:
            self._buffers_after_first = snapshot(self.model.buffers())
        restore(self.model.buffers(), before)

    def finish_gradients(self) -> None:
        if self._buffers_after_first is not None:
            restore(self.model.buffers(), self._buffers_after_first)
            self._buffers_after_first = None
        with self._inner.accumulating(last=True):
            self._inner.model([self._totals.pop(name, None) for name in self._parameters]).backward()
        self._inner.finish_gradients()
        for parameter, twin in zip(self._parameters.values(), self._twins, strict=True):
            if twin.grad is not None:
                parameter.grad = mean_from_grid(twin.grad, self._terms, parameter.dtype)
                twin.grad = None


def exactly(attach: Attach, terms: int) -> Attach:
    """`attach`, for steps of at most `terms` micro-batches."""

    @contextmanager
    def attach_exactly(model: nn.Module, optimizer: Optimizer, wiring: Wiring) -> Iterator[Replica]:
        twin = _Twin(model)
        with attach(twin, optimizer, replace(wiring, average=False)) as inner:
            restore(model.parameters(), twin.parameters())
            yield ExactReplica(model, twin, inner, terms)

    return attach_exactly
