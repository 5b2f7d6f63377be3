"""Tensors that wait in a temporary file, so that only the one in use takes memory."""

import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.system.tensors import host_bytes


class _Entry(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Spill(Sequence[Tensor | None]):
    """Like a list of dense tensors, but each read gives a new copy."""

    def __init__(self, count: int) -> None:
        self._entries: list[_Entry | None] = [None] * count
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[tuple[int, int], int] = {}  # so that a tensor's next value takes the same room
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Tensor | None]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if (entry := self._entries[index]) is None:
            return None
        content = bytearray(entry.shape.numel() * entry.dtype.itemsize)
        self._file.seek(entry.offset)
        self._file.readinto(content)
        # In torch's own memory, since a kernel's bits may depend on the alignment.
        tensor = torch.empty(entry.shape, dtype=entry.dtype, device=entry.device)
        if content:
            tensor.view(-1).copy_(torch.frombuffer(content, dtype=tensor.dtype))
        return tensor

    def __setitem__(self, index: int, tensor: Tensor | None) -> None:
        if tensor is None:
            self._entries[index] = None
            return
        offset = self._offsets.setdefault((index, tensor.nbytes), self._file.seek(0, 2))
        self._file.seek(offset)
        self._file.write(host_bytes(tensor).data)
        self._entries[index] = _Entry(offset, tensor.shape, tensor.dtype, tensor.device)


def tensor_list(count: int, on_disk: bool) -> Spill | list[Tensor | None]:
    return Spill(count) if on_disk else [None] * count
