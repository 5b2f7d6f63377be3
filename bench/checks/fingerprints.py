"""Short stand-ins for tensors, cheap enough to take on every step."""

from collections.abc import Iterable, Mapping
from functools import cache

import torch
import xxhash
from torch import Tensor

from bench.state.tensors import host_bytes

# A prime, so that the signs do not repeat in step with a tensor's rows.
_SIGNS = 32_749


def fingerprint(tensor: Tensor) -> int:
    """Equal only if every bit is."""
    return xxhash.xxh3_64_intdigest(host_bytes(tensor).data)


def fingerprints(tensors: Iterable[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else fingerprint(tensor) for tensor in tensors]


def by_name(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: fingerprint(tensor) for name, tensor in tensors.items()}


def first_difference(left: list[int | None], right: list[int | None]) -> int | None:
    if left == right:
        return None
    return next(index for index, pair in enumerate(zip(left, right, strict=True)) if pair[0] != pair[1])


def first_unlike(left: Mapping[str, int], right: Mapping[str, int]) -> str | None:
    """The first name that only one of them has, or for which they differ."""
    return next((name for name in {**left, **right} if left.get(name) != right.get(name)), None)


def checksum(flat: Tensor) -> Tensor:
    """The sum of the elements under fixed random signs. It is linear, so it commutes with the exchange.

    A plain sum would miss any multiple of a classifier's gradient, whose elements add up to zero.
    """
    rows, rest = divmod(flat.numel(), _SIGNS)
    if not rows:
        return flat.dot(_signs(rest, flat.dtype, flat.device))
    matrix, signs = flat[: rows * _SIGNS].view(rows, _SIGNS), _signs(_SIGNS, flat.dtype, flat.device)
    whole = matrix.mv(signs) if flat.is_cpu else matrix * signs  # a GPU's product may round to TF32
    return whole.sum() + checksum(flat[rows * _SIGNS :])


@cache
def _signs(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randint(2, [count], generator=torch.Generator().manual_seed(0)).to(device, dtype) * 2 - 1
