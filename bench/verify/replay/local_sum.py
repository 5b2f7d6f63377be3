"""A process's own share of the gradient, summed in the reference order."""

import torch
from torch import Tensor

from bench.verify.bounds import GRID


class LocalSum:
    """Each part is summed by itself: a rank's micro-batches, or under `reduction=exact` a single one."""

    def __init__(self, tensors: int, exact: bool) -> None:
        self._exact = exact
        self._part: list[Tensor | None] = [None] * tensors
        self._total: list[Tensor | None] = [None] * tensors

    def add(self, index: int, gradient: Tensor) -> None:
        if (so_far := self._part[index]) is None:
            self.replace(index, gradient)
        else:
            so_far.add_(gradient)

    def replace(self, index: int, gradient: Tensor) -> None:
        self._part[index] = gradient.detach().clone(memory_format=torch.contiguous_format)

    def end_part(self) -> None:
        for index, (total, part) in enumerate(zip(self._total, self._part, strict=True)):
            if part is not None:
                term = torch.round(part.double() / GRID) * GRID if self._exact else part
                self._total[index] = term if total is None else total.add_(term)
                self._part[index] = None

    def total(self) -> list[Tensor | None]:
        self.end_part()
        return self._total
