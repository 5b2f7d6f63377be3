"""`reduction=exact`: sums that have no rounding, and so no order, over any backend that can sum.

A gradient becomes a whole number of grid steps, held in a float64. Whole numbers add exactly up to
2**53, in any order and any grouping, and unlike an integer type a float64 carries NaN and infinity.

The backend is attached not to the model but to a float64 copy of its parameters, whose gradients are
the rank's totals on that grid. So the exchange is the backend's own, unmodified.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor, nn

from bench.errors import RunFailure
from bench.parallel.distributed import DistributedEngine
from bench.parallel.engine import Engine, EngineConfig, OptimizerFactory
from bench.parallel.gradients import loss_with_gradients, trainable
from bench.parallel.transport import TorchTransport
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


def exactly(make_engine: Callable[..., Engine]) -> Callable[..., Engine]:
    """Return what makes that engine, inside an exact one if the options have `exact_terms`."""

    def make(module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> Engine:
        if options.exact_terms:
            return _ExactEngine(make_engine, module, make_optimizer, options)
        return make_engine(module, make_optimizer, options)

    return make


class _ExactEngine(DistributedEngine):
    """Sums by an inner engine. That never sees the model, so torch broadcasts the weights and the buffers."""

    def __init__(
        self, inner: Callable[..., Engine], module: nn.Module, make: OptimizerFactory, options: EngineConfig
    ) -> None:
        super().__init__(module, options, TorchTransport(options))
        self.optimizer = make(module)
        self._copy = _WideCopy(module)
        summing = replace(options, average=False, broadcast_weights=False)
        self._inner = inner(self._copy, lambda _: self.optimizer, summing)
        self._broadcast_weights()
        assert options.exact_terms
        self._terms = options.exact_terms
        self._totals: dict[str, Tensor] = {}
        self._buffers_after_first: Buffers | None = None

    @contextmanager
    def accumulating(self, *, last: bool) -> Iterator[None]:
        self._begin_step()
        before = Buffers.of(self._module, self._options.writes_parameters)
        yield
        for name, parameter in self._trainable.items():
            if parameter.grad is not None:
                term = to_grid(parameter.grad, self._terms, name)
                self._totals[name] = self._totals[name].add_(term) if name in self._totals else term
                parameter.grad = None
        # Only the step's first micro-batch, which is rank 0's at every world size, moves the statistics.
        if self._buffers_after_first is None:
            self._buffers_after_first = Buffers.of(self._module, self._options.writes_parameters)
        before.restore(self._module)

    def close(self) -> None:
        self._inner.close()

    def _exchange(self) -> None:
        if self._buffers_after_first is not None:
            self._buffers_after_first.restore(self._module)
            self._buffers_after_first = None
        with self._inner.accumulating(last=True):
            self._inner.model([self._totals.pop(name, None) for name in self._trainable]).backward()
        self._inner.finish_gradients()
        for parameter, wide in zip(self._trainable.values(), self._copy.wide, strict=True):
            if wide.grad is not None:
                parameter.grad = mean_from_grid(wide.grad, self._terms, parameter.dtype)
                wide.grad = None
