"""Squared norms of gradients: one pass over the memory, and no waiting for a GPU."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

Vector = NDArray[np.float64]
# A float32 sum of millions of terms stalls, so only this many are added before float64 takes over.
_ROW, _CHUNK = 4096, 1 << 18
_ALIGNMENT = 64


@dataclass(frozen=True)
class Norms:
    """For each trainable tensor."""

    of_each: Vector  # the mean over the step's micro-batches of their squared norms
    of_mean: Vector  # the squared norm of the step's gradient


def total_norm(gradients: Iterable[Tensor | None]) -> Tensor:
    """The one by which torch clips gradients that have memory of their own."""
    return nn.utils.get_total_norm([_aligned(gradient) for gradient in gradients if gradient is not None])


def squared_norm(tensor: Tensor) -> Tensor:
    """In float64. Unlike BLAS's, its bits do not depend on where in memory the tensor lies."""
    flat = _aligned(tensor).reshape(-1)
    whole = len(flat) // _ROW * _ROW
    rest: Tensor = torch.linalg.vector_norm(flat[whole:]).double().square()
    if not whole:
        return rest
    rows: Tensor = torch.linalg.vector_norm(flat[:whole].view(-1, _ROW), dim=1)
    return rows.double().square().sum() + rest


def inner(left: Tensor, right: Tensor) -> Tensor:
    chunk = _CHUNK if left.is_cpu else left.numel()  # a GPU sums in a tree
    pairs = zip(left.reshape(-1).split(chunk), right.reshape(-1).split(chunk), strict=True)
    return torch.stack([a.dot(b) for a, b in pairs]).sum(dtype=torch.float64)


def _aligned(tensor: Tensor) -> Tensor:
    """The order in which a GPU sums depends on where a tensor begins, and so on a backend's buckets."""
    return (
        tensor
        if tensor.is_cpu or not tensor.storage_offset() * tensor.itemsize % _ALIGNMENT
        else tensor.clone()
    )
