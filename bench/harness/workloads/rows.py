"""Counts the rows that real batches touch in a model's sparse gradients, for its timeline.

A rank sends each row once in a step, however many of its samples touched it. So the rows are counted in
single micro-batches, and also in runs of 2, 4, 8 and more, as a larger batch or accumulation joins them.
"""

import math
from collections import defaultdict
from statistics import fmean

import torch
from torch import Tensor, nn

from bench.records.sparse_rows import SparseRows
from bench.system.tensors import named_trainable

MOST_PASSES = 32


def declared_sparse(model: nn.Module) -> set[str]:
    """Name the trainable weights that only layers with `sparse=True` hold, such as embeddings."""
    sparse: set[int] = set()
    dense: set[int] = set()
    for module in model.modules():
        kind = sparse if getattr(module, "sparse", None) is True else dense
        kind.update(id(p) for name, p in module.named_parameters(recurse=False) if name == "weight")
    return {name for name, p in named_trainable(model).items() if id(p) in sparse and id(p) not in dense}


def sparse_rows(parameter: Tensor, axes: int, touched: dict[int, float]) -> SparseRows:
    """Describe a gradient whose first `axes` are sparse. `touched` has its rows by the number of samples."""
    total = math.prod(parameter.shape[:axes])
    value_bytes = math.prod(parameter.shape[axes:]) * parameter.itemsize
    counts = tuple((samples, min(rows, total)) for samples, rows in touched.items())
    return SparseRows(total, value_bytes, axes * torch.int64.itemsize, counts)


class RowCounter:
    """Is shown each gradient of a model's first backward passes, and the end of each pass."""

    def __init__(self, model: nn.Module) -> None:
        self._parameters = named_trainable(model)
        self._passes = 0
        self._axes = dict.fromkeys(declared_sparse(model), 1)
        self._dense: set[str] = set()
        # For each tensor, the indices that each pass gave it.
        self._indices: dict[str, list[tuple[int, Tensor]]] = defaultdict(list)

    def see(self, name: str, gradient: Tensor | None) -> None:
        if gradient is None or self._passes >= MOST_PASSES:
            return
        if gradient.is_sparse:
            self._axes[name] = gradient.sparse_dim()
            self._indices[name].append((self._passes, gradient.coalesce().indices().to("cpu", copy=True)))
        else:
            self._dense.add(name)

    def end_pass(self) -> None:
        self._passes = min(self._passes + 1, MOST_PASSES)

    def counted(self, samples: int) -> dict[str, SparseRows]:
        """Return the rows of each tensor that had no dense gradient. A pass had so many `samples`."""
        lengths = [2**power for power in range(max(1, self._passes.bit_length()))]
        found = {}
        for name, axes in self._axes.items():
            if name not in self._dense:
                touched = {length * samples: self._mean_rows(name, length) for length in lengths}
                found[name] = sparse_rows(self._parameters[name], axes, touched)
        return found

    def _mean_rows(self, name: str, length: int) -> float:
        """Return the mean number of distinct rows in so many passes that follow each other."""
        counts = []
        for first in range(0, self._passes - length + 1, length):
            parts = [indices for number, indices in self._indices[name] if first <= number < first + length]
            counts.append(_distinct(torch.cat(parts, dim=1)) if parts else 0)
        return fmean(counts or [0])


def _distinct(indices: Tensor) -> int:
    """Count the distinct columns. torch finds them much faster among plain numbers."""
    numbers = indices[0]
    for axis in indices[1:]:
        numbers = numbers * (int(axis.max()) + 1 if len(axis) else 1) + axis
    return len(numbers.unique())
