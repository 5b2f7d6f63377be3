"""A process's own share of the gradient, summed in the reference order."""

import torch
from torch import Tensor

from bench.checks.bounds import GRID


class LocalSum:
    """First over each rank's micro-batches, then over the ranks, where one process plays several."""

    def __init__(self, tensors: int, exact: bool) -> None:
        self._exact = exact
        self._rank: int | None = None
        self._current: list[Tensor | None] = [None] * tensors
        self._earlier: list[Tensor | None] = [None] * tensors

    def begin_micro_batch(self, rank: int) -> None:
        if rank != self._rank:
            self._fold()
            self._rank = rank

    def add(self, index: int, gradient: Tensor) -> None:
        if self._exact:
            gradient = torch.round(gradient.double() / GRID) * GRID
        if (so_far := self._current[index]) is None:
            self._current[index] = gradient.clone(memory_format=torch.contiguous_format)
        else:
            so_far.add_(gradient)

    def total(self) -> list[Tensor | None]:
        self._fold()
        return self._earlier

    def _fold(self) -> None:
        for index, (earlier, current) in enumerate(zip(self._earlier, self._current, strict=True)):
            if current is not None:
                self._earlier[index] = current if earlier is None else earlier.add_(current)
                self._current[index] = None
