"""A second model that no backend has touched, on which a pass of the run's model can be repeated.

Replaying a sharded model must take no more memory than training it. So its weights wait on the disk in a
`Spill`, and `PagedWeights` has the copy read them one block at a time, as FSDP gathers them.
"""

import math
import os
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.harness.state.attributes import Attributes, Snapshot, storage_of
from bench.harness.workloads.workload import Workload
from bench.probe.private.autograd import hook_tables, is_engine_running
from bench.system.tensors import as_bytes, assign, deep_copy, host_bytes, tensors_in
from bench.system.tensors.buffers import Buffers


class ModelCopy:
    """A second build of a model. Make it before any of our hooks is on the first.

    A user's model is built again by its factory, since no copy would get its hooks and closures right. It has
    weights of its own, since its forward pass may write to them. Our own models lend it theirs. If `paged`,
    it holds no weights between passes, and one block's during them.
    """

    def __init__(
        self,
        model: nn.Module,
        attributes: Attributes,
        workload: Workload,
        seed: int,
        paged: bool = False,
        compiled: bool = False,
    ) -> None:
        architecture = workload.architecture
        self._original_attributes = attributes
        self._borrows_weights = not architecture.from_factory
        if self._borrows_weights:
            aliases = {id(p): nn.Parameter(p.detach(), p.requires_grad) for p in model.parameters()}
            self.model = workload.unpaced(deep_copy(model, aliases))
        elif architecture.builds_anew:
            self.model = workload.build_model(seed)
        else:
            self.model = _copy_with_gradient_hooks(model)
        self.attributes = workload.attributes_of(self.model)
        self._parameters = list(self.model.parameters())
        self._shared = attributes.shared_with(self.attributes)
        self._paged = PagedWeights(self.model, workload.blocks(self.model)) if paged else None
        if compiled:
            workload.compile(self.model)
        self.attributes.ignore_additions()

    @contextmanager
    def with_weights(self, weights: Sequence[Any]) -> Iterator[None]:
        """Give the copy these weights. Afterwards, restore what it shares with the model, such as globals."""
        for index, parameter in enumerate(self._parameters):
            parameter.grad = None
            if self._paged:
                continue
            if self._borrows_weights:
                parameter.data = weights[index].data
            else:
                assign(parameter, weights[index])
        shared = self._original_attributes.snapshot(self._shared)
        try:
            with self._paged.of(weights) if self._paged else nullcontext():
                yield
        finally:
            self._original_attributes.restore(shared)

    def load(self, buffers: Buffers, attributes: Snapshot) -> None:
        """Give the copy the state that the model had at some moment."""
        self.attributes.restore(attributes)
        buffers.restore(self.model, self.attributes.counterparts(self._original_attributes))


def _copy_with_gradient_hooks(model: nn.Module) -> nn.Module:
    """Copy a model whose factory hands out the same layers each time."""
    copy = deep_copy(model, {})
    for parameter, original in zip(copy.parameters(), model.parameters(), strict=True):
        parameter.detach_().requires_grad_(original.requires_grad)  # TorchScript's copies have a graph.
        for hook in hook_tables(original).before_accumulation.values():
            parameter.register_hook(hook)
        for hook in hook_tables(original).after_accumulation.values():
            parameter.register_post_accumulate_grad_hook(hook)
    return copy


class Spill(Sequence[Tensor | None]):
    """A list of tensors that keeps them in a file, so that each read gives a new copy.

    A sparse one is small, and so stays in memory as it is.
    """

    def __init__(self, count: int) -> None:
        # Each entry is a tensor's offset in the file, its shape, its type and its device.
        self._entries: list[tuple[int, torch.Size, torch.dtype, torch.device] | Tensor | None]
        self._entries = [None] * count
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets: dict[tuple[int, int], int] = {}  # A tensor's next value takes the same room.
        weakref.finalize(self, self._file.close)

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Tensor | None]:
        # Sequence's own iterator would hold each tensor while it reads the next.
        return map(self.__getitem__, range(len(self)))

    def append(self, tensor: Tensor) -> None:
        self._entries.append(None)
        self[len(self) - 1] = tensor

    def __getitem__(self, index: Any) -> Any:
        entry = self._entries[index]
        if entry is None or isinstance(entry, Tensor):
            return entry
        offset, shape, dtype, device = entry
        # It is read into torch's own memory, since a kernel's bits may depend on the alignment.
        tensor = torch.empty(shape, dtype=dtype)
        self._file.seek(offset)
        self._file.readinto(as_bytes(tensor).numpy().data)
        return tensor.to(device)

    def __setitem__(self, index: int, tensor: Tensor | None) -> None:
        if tensor is None or tensor.is_sparse:
            self._entries[index] = tensor
            return
        offset = self._offsets.setdefault((index, tensor.nbytes), self._file.seek(0, os.SEEK_END))
        self._file.seek(offset)
        self._file.write(host_bytes(tensor).data)
        self._entries[index] = (offset, tensor.shape, tensor.dtype, tensor.device)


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
        address = storage_of(tensor)
        for index, weight in self._loaded.items():
            if address and (address, tensor.dtype) == (weight.data_ptr(), weight.dtype):
                return index, (tensor.shape, tensor.stride(), tensor.storage_offset())
        return tensor.detach()

    def _unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        index, view = packed
        whole: Tensor = self._loaded[index] if index in self._loaded else self._weights[index]
        return whole.as_strided(*view)
