"""A tensor in a few hundred numbers, from which norms and inner products can be estimated.

The flat tensor is cut into rows, which are added up under random signs. That is linear, so a weighted sum of
gradients has the same weights in their sketches, and the sketches of shards add up to the whole's.
"""

from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Vector = NDArray[np.float64]

_WIDTH = 251  # a prime, so that rows do not line up with a matrix's
_BLOCK_ELEMENTS = 1 << 22  # it bounds the memory that a float64 copy takes


def norm(vector: Vector) -> float:
    return float(np.linalg.norm(vector))


def sketch(values: Tensor, start: int = 0, total: int | None = None) -> Vector:
    """Sketch the elements from `start` on, of a tensor that has `total`. A small tensor is its own sketch."""
    flat = real(values).reshape(-1)
    total = max(flat.numel(), total or 0)
    signs = _signs(total // _WIDTH + 1, flat.dtype, flat.device)
    row, column = divmod(start, _WIDTH)
    result = flat.new_zeros(_WIDTH)
    head = flat[: _WIDTH - column]
    result[column : column + len(head)] = signs[row] * head
    rows, left = divmod(len(flat) - len(head), _WIDTH)
    if rows:
        result += signs[row + 1 : row + 1 + rows] @ flat[len(head) : len(flat) - left].view(rows, _WIDTH)
    if left:
        result[:left] += signs[row + 1 + rows] * flat[-left:]
    return np.array(result[:total].tolist(), np.float64)


def precise_sketch(values: Tensor, start: int = 0, total: int | None = None) -> Vector:
    """Sketch in float64, so as to add no rounding to that which is to be judged."""
    flat = real(values).reshape(-1)
    blocks, total = flat.split(_BLOCK_ELEMENTS), max(flat.numel(), total or 0)
    parts = [sketch(block.double(), start + n * _BLOCK_ELEMENTS, total) for n, block in enumerate(blocks)]
    return np.asarray(np.sum(parts, axis=0))


def sketch_magnitudes(values: Tensor) -> Tensor:
    """Return the scale of the rounding in each number of a sketch, where errors add up as squares."""
    width = min(_WIDTH, values.numel())
    squares = torch.zeros(width, dtype=torch.float64, device="cpu")
    for block in values.reshape(-1).split(_BLOCK_ELEMENTS // width * width) if width else ():
        rows = torch.nn.functional.pad(block.double(), (0, -len(block) % width)).view(-1, width)
        squares += rows.square().sum(0).cpu()
    return squares.sqrt()


def real(values: Tensor) -> Tensor:
    """Return the tensor as a dense and real one, in float32 at least."""
    values = values.detach().to_dense()
    if values.is_complex():
        values = torch.view_as_real(values.resolve_conj())
    return values.to(torch.promote_types(values.dtype, torch.float32))


@lru_cache(256)
def _signs(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    signs = np.random.Generator(np.random.PCG64(0)).choice([-1.0, 1.0], count)
    return torch.from_numpy(signs).to(device, dtype)
