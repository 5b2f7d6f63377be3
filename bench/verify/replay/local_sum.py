"""A process's own share of the gradient, summed in the reference order."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from bench.harness.state.spill import tensor_list
from bench.verify.bounds import GRID

Gradient = Sequence[Tensor | None]


class LocalGradient(NamedTuple):
    total: Gradient = ()
    exchanges: int = 1
    # Two terms that add up to zero: what cancels between the exchanges, and yet rounds in each of them.
    cancelled: Sequence[Gradient] = ()


class LocalSum:
    """Each part is summed by itself: a rank's micro-batches, or under `reduction=exact` a single one."""

    def __init__(self, tensors: int, exact: bool, on_disk: bool = False, exchanges: int = 1) -> None:
        self._exact, self._on_disk, self._exchanges = exact, on_disk, exchanges
        self._part, self._total = tensor_list(tensors, on_disk), tensor_list(tensors, on_disk)
        self._magnitudes = LocalSum(tensors, False, on_disk) if exchanges > 1 else None

    def add(self, index: int, gradient: Tensor) -> None:
        if (so_far := self._part[index]) is None:
            self.replace(index, gradient)
        else:
            self._part[index] = so_far.add_(gradient)
        if self._magnitudes:
            self._magnitudes.add(index, gradient.abs())

    def replace(self, index: int, gradient: Tensor) -> None:
        gradient = gradient.detach()
        self._part[index] = (
            gradient if self._on_disk else gradient.clone(memory_format=torch.contiguous_format)
        )

    def end_part(self) -> None:
        for index, part in enumerate(self._part):
            if part is not None:
                term, total = (
                    torch.round(part.double() / GRID) * GRID if self._exact else part,
                    self._total[index],
                )
                self._total[index] = term if total is None else total.add_(term)
                self._part[index] = None

    def total(self) -> Gradient:
        self.end_part()
        return self._total

    def as_exchanged(self) -> LocalGradient:
        total = self.total()
        if not self._magnitudes:
            return LocalGradient(total)
        up, down = (tensor_list(len(total), self._on_disk) for _ in range(2))
        for index, (net, gross) in enumerate(zip(total, self._magnitudes.total(), strict=True)):
            if net is not None and gross is not None:
                up[index] = half = (gross - net.abs()) / 2
                down[index] = -half
        return LocalGradient(total, self._exchanges, (up, down))
