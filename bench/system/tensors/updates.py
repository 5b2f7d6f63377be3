"""Tools for an optimizer's update: the norms of gradients, and optimizers that update only some tensors.

Each norm takes one pass over the memory and never waits for a GPU. Its bits do not depend on where in memory
a gradient lies, so they are the same whichever bucket a backend keeps it in.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

Vector = NDArray[np.float64]
# A float32 sum of millions of terms stalls, so only this many are added before float64 takes over.
_TERMS_OF_A_NORM = 4096
_TERMS_OF_A_PRODUCT = 1 << 18
_ALIGNMENT = 64


@dataclass(frozen=True)
class Norms:
    """The squared norms of a step's gradients, with an element for each trainable tensor."""

    of_each: Vector  # the mean over the step's micro-batches of their squared norms
    of_mean: Vector  # the squared norm of the step's gradient


def total_norm(gradients: Iterable[Tensor | None]) -> Tensor:
    """Return the norm that `clip_grad_norm_` would find, if each gradient had memory of its own."""
    return nn.utils.get_total_norm([_aligned(gradient) for gradient in gradients if gradient is not None])


def squared_norm(tensor: Tensor) -> Tensor:
    """Return the squared norm in float64. BLAS is avoided, since its bits depend on the address."""
    flat = _aligned(tensor).reshape(-1)
    whole = len(flat) // _TERMS_OF_A_NORM * _TERMS_OF_A_NORM
    rest: Tensor = torch.linalg.vector_norm(flat[whole:]).double().square()
    if not whole:
        return rest
    rows: Tensor = torch.linalg.vector_norm(flat[:whole].view(-1, _TERMS_OF_A_NORM), dim=1)
    return rows.double().square().sum() + rest


def inner(left: Tensor, right: Tensor) -> Tensor:
    """Return the inner product of two tensors in float64."""
    chunk = _TERMS_OF_A_PRODUCT if left.is_cpu else left.numel()  # A GPU sums in a tree.
    pairs = zip(left.reshape(-1).split(chunk), right.reshape(-1).split(chunk), strict=True)
    return torch.stack([a.dot(b) for a, b in pairs]).sum(dtype=torch.float64)


def _aligned(tensor: Tensor) -> Tensor:
    """Copy a GPU's tensor that begins at an odd address, since that would change the order of a sum."""
    if tensor.is_cpu or tensor.storage_offset() * tensor.itemsize % _ALIGNMENT == 0:
        return tensor
    return tensor.clone()


def retargeted(optimizer: Optimizer, targets: Mapping[Tensor, Tensor]) -> Optimizer:
    """Return a like optimizer that updates `targets[p]` in place of each p, and no other parameter.

    It has the same groups, even those that are left empty. It keeps the state only of a p that stays.
    """
    other = object.__new__(type(optimizer))
    # `copy.copy` would not do, since an optimizer gives it only its defaults, groups and state.
    vars(other).update(vars(optimizer))
    other.param_groups = [
        group | {"params": [targets[p] for p in group["params"] if p in targets]}
        for group in optimizer.param_groups
    ]
    other.state = optimizer.state.copy()
    for parameter in [p for p in other.state if targets.get(p) is not p]:
        del other.state[parameter]
    return other


@contextmanager
def restricted(optimizer: Optimizer, parameters: Iterable[Tensor]) -> Iterator[None]:
    """Have the optimizer update only these of its parameters within the block."""
    kept = set(map(id, parameters))
    whole = [(group, group["params"]) for group in optimizer.param_groups]
    for group, members in whole:
        group["params"] = [parameter for parameter in members if id(parameter) in kept]
    yield
    for group, members in whole:
        group["params"] = members
