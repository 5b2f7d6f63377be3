"""Passes of a model whose weights wait on the disk. It holds one block's at a time, as FSDP does."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from bench.system.tensors import is_dense
from bench.system.tensors.batches import tensors_in


class PagedWeights:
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
        self._weights = weights
        self._load(list(self._outside_blocks))
        self._loaded = {}  # these stay, so autograd may hold them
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
        if torch._C._current_graph_task_id() != -1:  # an activation checkpoint is running it again
            return
        self._drop(indices)
        for tensor in tensors_in(output):
            if tensor.grad_fn:
                tensor.register_hook(partial(self._enter_backward, indices))

    def _enter_backward(self, indices: Sequence[int], _: Tensor) -> None:
        """For the activation checkpoints within the block."""
        if (present := set(self._loaded)) != set(indices):
            self._drop(list(present))
            self._load(indices)

    def _drop(self, indices: Sequence[int]) -> None:
        """Whatever reads a weight that is not there gets NaN, and no wrong number."""
        for parameter in (self._parameters[index] for index in indices):
            absent = parameter.new_full((), math.nan if parameter.is_floating_point() else 0)
            parameter.data = absent.expand(parameter.shape)
        self._loaded = {index: weight for index, weight in self._loaded.items() if index not in indices}

    def _pack(self, tensor: Tensor) -> Any:
        is_plain = type(tensor) in (Tensor, nn.Parameter) and is_dense(tensor) and tensor.numel()
        memory = (tensor.untyped_storage().data_ptr(), tensor.dtype) if is_plain else None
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
