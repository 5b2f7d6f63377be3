"""Short stand-ins for tensors, taken on the host."""

from collections.abc import Iterable, Mapping

import xxhash
from torch import Tensor

from bench.system.tensors import host_bytes


def fingerprint(tensor: Tensor) -> int:
    """Equal only if every bit is."""
    return xxhash.xxh3_64_intdigest(host_bytes(tensor).data)


def fingerprints(tensors: Iterable[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else fingerprint(tensor) for tensor in tensors]


def by_name(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: fingerprint(tensor) for name, tensor in tensors.items()}


def differing(left: Mapping[str, int], right: Mapping[str, int]) -> list[str]:
    """The names that only one of them has, or for which they differ."""
    return [] if left == right else [name for name in {**left, **right} if left.get(name) != right.get(name)]
