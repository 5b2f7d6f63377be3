"""`reduction=exact`: sums that have no rounding, and so no order, over any backend that can sum.

A gradient becomes a whole number of grid steps, held in a float64. Whole numbers add exactly up to
2**53, in any order and any grouping, and unlike an integer type a float64 carries NaN and infinity.

The backend is attached not to the model but to a float64 copy of its parameters, whose gradients are
the rank's totals on that grid. So the exchange is the backend's own, unmodified.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.errors import RunFailure
from bench.parallel.engine import EngineConfig
from bench.parallel.gradients import loss_with_gradients, trainable
from bench.parallel.replica import Attach, BaseReplica, close_replica
from bench.parallel.transport import TorchTransport
from bench.system.tensors import named_trainable
from bench.system.tensors.buffers import Buffers

GRID = 2.0**-36
_EXACT_UP_TO = 2**53


def to_grid(gradient: Tensor, terms: int, name: str) -> Tensor:
    """Return the gradient in grid steps, or refuse it if a sum of `terms` like it could be inexact."""
    wide = gradient.to(torch.float64, copy=True)
    limit = _EXACT_UP_TO * GRID / terms
    lowest, highest = (float(end) for end in wide.aminmax())
    if not -limit / 2 < lowest <= highest < limit / 2:  # near the edge, or not finite
        largest = float(wide.nan_to_num(0, 0, 0).abs().max())
        if largest >= limit or round(largest / GRID) * terms > _EXACT_UP_TO:
            raise RunFailure(
                f"reduction=exact cannot sum the gradient of {name}: it reaches {largest:.4g}, and {terms} "
                f"micro-batches stay exact only below {limit:.4g}. Lower lr, or use a larger batch_size."
            )
    # Adding zero turns -0.0 into 0.0, whose sign would depend on whether an idle rank took part.
    return wide.div_(GRID).round_().add_(0.0)


def mean_from_grid(total: Tensor, terms: int, dtype: torch.dtype) -> Tensor:
    # By a tensor, because a GPU would multiply by a number's rounded reciprocal.
    return total.mul(GRID).div_(total.new_full((), terms)).to(dtype)


class _WideCopy(nn.Module):
    """The model that the backend sees. Its backward pass gives it the totals that it was called with."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.wide = nn.ParameterList(p.detach().to(torch.float64, copy=True) for p in trainable(model))

    def forward(self, totals: list[Tensor | None]) -> Tensor:
        return loss_with_gradients(list(self.wide), totals)


class ExactReplica(BaseReplica):
    """Sums steps of at most `terms` micro-batches by the replica that `attach` makes.

    That replica never sees the model, so torch broadcasts the weights and the buffers.
    """

    def __init__(
        self, attach: Attach, terms: int, model: nn.Module, optimizer: Optimizer, options: EngineConfig
    ) -> None:
        self._copy = _WideCopy(model)
        self._inner = attach(self._copy, optimizer, replace(options, average=False, broadcast_weights=False))
        super().__init__(model, self._inner.optimizer, options, TorchTransport(options))
        self._terms = terms
        self._named = named_trainable(model)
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

    def close(self) -> None:
        close_replica(self._inner)

    def _exchange(self) -> None:
        if self._buffers_after_first is not None:
            self._buffers_after_first.restore(self._module)
            self._buffers_after_first = None
        with self._inner.accumulating(last=True):
            self._inner.model([self._totals.pop(name, None) for name in self._named]).backward()
        self._inner.finish_gradients()
        for parameter, wide in zip(self._parameters, self._copy.wide, strict=True):
            if wide.grad is not None:
                parameter.grad = mean_from_grid(wide.grad, self._terms, parameter.dtype)
                wide.grad = None
