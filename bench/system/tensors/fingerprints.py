"""Hashes that stand in for tensors, to compare them between ranks or between steps."""

from collections.abc import Iterable, Mapping

import xxhash
from torch import Tensor

from bench.system.tensors import host_bytes


def fingerprint(tensor: Tensor) -> int:
    """Return a 64-bit hash of every bit of the tensor, taken on the host."""
    return xxhash.xxh3_64_intdigest(host_bytes(tensor).data)


def fingerprints(tensors: Iterable[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else fingerprint(tensor) for tensor in tensors]


def by_name(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Return the fingerprint of each tensor, under its name."""
    return {name: fingerprint(tensor) for name, tensor in tensors.items()}


def differing(left: Mapping[str, int], right: Mapping[str, int]) -> list[str]:
    """Return the names that only one side has, or whose fingerprints differ."""
    return [] if left == right else [name for name in {**left, **right} if left.get(name) != right.get(name)]
