"""Short stand-ins for tensors, cheap enough to take on every step."""

from collections.abc import Iterable

import xxhash
from torch import Tensor


def fingerprint(tensor: Tensor) -> int:
    """Equal only if every bit is."""
    return xxhash.xxh3_64_intdigest(tensor.detach().contiguous().numpy().data)


def fingerprints(tensors: Iterable[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else fingerprint(tensor) for tensor in tensors]


def first_difference(left: list[int | None], right: list[int | None]) -> int | None:
    if left == right:
        return None
    return next(index for index, pair in enumerate(zip(left, right, strict=True)) if pair[0] != pair[1])
