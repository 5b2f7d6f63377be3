"""Tensors that wait on the disk, so that replaying a sharded model takes no more memory than training it.

A `Spill` is a list of tensors in a temporary file. `PagedWeights` has a model read its weights from such a
list one block at a time, as FSDP gathers them.
"""

import math
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bench.probe.private.autograd import is_engine_running
from bench.system.tensors import host_bytes, is_plain, tensors_in


class _Spilled(NamedTuple):
    offset: int
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


class Spill(Sequence[Tensor | None]):
    """A list of dense tensors that keeps them in a file, so that each read gives a new copy."""

    def __init__(self, count: int) -> None:
        self._entries: list[_Spilled | None] = [None] * count
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[tuple[int, int], int] = {}  # A tensor's next value takes the same room.
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Tensor | None]:
        # Sequence's own iterator would hold each tensor while it reads the next.
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        entry = self._entries[index]
        if entry is None:
            return None
        content = bytearray(entry.shape.numel() * entry.dtype.itemsize)
        self._file.seek(entry.offset)
        self._file.readinto(content)
        # It is copied into torch's own memory, since a kernel's bits may depend on the alignment.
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
        self._entries[index] = _Spilled(offset, tensor.shape, tensor.dtype, tensor.device)


def tensor_list(count: int, on_disk: bool) -> Spill | list[Tensor | None]:
    """Return a list of so many Nones, which keeps its tensors in memory or on the disk."""
    return Spill(count) if on_disk else [None] * count


class PagedWeights:
    """Loads a block's weights while the block runs, forwards or backwards, and then drops them.

    Autograd would keep every weight that it saves, so it is given a note of the weight in its place.
    """

    def __init__(self, model: nn.Module, blocks: Sequence[str]) -> None:
        self._parameters = list(model.parameters())
        self._weights: Sequence[Any] = ()
        self._loaded: dict[int, Tensor] = {}  # of blocks, by the parameter's index
        indices = {parameter: index for index, parameter in enumerate(self._parameters)}
        self._outside_blocks = set(indices.values())
        for block in map(model.get_submodule, set(blocks)):
            own = [indices[parameter] for parameter in block.parameters()]
            self._outside_blocks.difference_update(own)
            block.register_forward_pre_hook(partial(self._load, own), prepend=True)
            block.register_forward_hook(partial(self._leave_block, own))
        self._drop(range(len(indices)))

    @contextmanager
    def of(self, weights: Sequence[Tensor | None]) -> Iterator[None]:
        """Have the passes within the block read these weights."""
        self._weights = weights
        self._load(list(self._outside_blocks))
        self._loaded = {}  # Those outside the blocks stay, so autograd may hold them.
        try:
            with torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack):
                yield
        finally:
            self._drop(range(len(self._parameters)))

    def _load(self, indices: Sequence[int], *_: object) -> None:
        for index in indices:
            if index not in self._loaded:
                self._parameters[index].data = self._loaded[index] = self._weights[index]

    def _leave_block(self, indices: Sequence[int], block: nn.Module, inputs: object, output: object) -> None:
        if is_engine_running():  # An activation checkpoint is running it again.
            return
        self._drop(indices)
        for tensor in tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(partial(self._enter_backward, indices))

    def _enter_backward(self, indices: Sequence[int], _: Tensor) -> None:
        """Load a block's weights as its backward pass begins, for any activation checkpoints within it."""
        if set(self._loaded) != set(indices):
            self._drop(list(self._loaded))
            self._load(indices)

    def _drop(self, indices: Sequence[int]) -> None:
        """Replace these weights by NaN, so that whatever reads one that is not there gets no wrong number."""
        for parameter in (self._parameters[index] for index in indices):
            absent = parameter.new_full((), math.nan if parameter.is_floating_point() else 0)
            parameter.data = absent.expand(parameter.shape)
        self._loaded = {index: weight for index, weight in self._loaded.items() if index not in indices}

    def _pack(self, tensor: Tensor) -> Any:
        has_memory = is_plain(tensor) and tensor.numel() > 0
        memory = (tensor.untyped_storage().data_ptr(), tensor.dtype) if has_memory else None
        for index, weight in self._loaded.items():
            if memory == (weight.data_ptr(), weight.dtype):
                return index, (tensor.shape, tensor.stride(), tensor.storage_offset())
        return tensor.detach()

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        index, view = packed
        whole: Tensor = self._loaded[index] if index in self._loaded else self._weights[index]
        return whole.as_strided(*view)
