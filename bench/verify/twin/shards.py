"""A process's part of each of a model's tensors, under any sharding. Reading one starts no collective."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from bench.system.tensors import assign
from bench.verify.twin.models import Model
from bench.verify.twin.sketch import sketch
from bench.verify.watch.rendezvous import Unwatchable
from bench.verify.watch.unwrap import is_ordinary


class Piece(NamedTuple):
    """The elements of a flattened tensor from `start` on."""

    shape: tuple[int, ...]  # of the whole
    start: int
    values: Tensor

    @property
    def is_whole(self) -> bool:
        return self.values.numel() == math.prod(self.shape)

    def sketch(self) -> NDArray[np.float64]:
        return sketch(self.values, self.start, math.prod(self.shape))


@dataclass(frozen=True)
class Shard:
    weights: Piece
    held: Tensor  # what an optimizer holds of it
    gradient: Tensor | None = None  # of the same elements
    is_sharded: bool = False  # by its library, even if there is only one rank
    is_buffer: bool = False
    is_state: bool = False  # saved with the model, and neither trained nor a norm layer's statistic

    @property
    def gradient_piece(self) -> Piece | None:
        return None if self.gradient is None else self.weights._replace(values=self.gradient)

    def write(self, whole: Tensor) -> None:
        """In the twin, whose one rank has all the elements."""
        target = self.weights.values
        assign(target, whole if self.is_buffer else whole.to(target.dtype).view(target.shape))
        if hasattr(self.held, "ds_tensor") and self.held.numel():  # ZeRO-3 keeps small ones gathered too
            assign(self.held, whole.to(self.held.dtype))
        if hasattr(self.held, "_z3_optimizer") or getattr(self.held, "_hp_mapping", None):
            from deepspeed.utils import safe_set_full_fp32_param

            safe_set_full_fp32_param(self.held, whole.to(self.held.device, torch.float32))


def shards_of(model: Model) -> dict[str, Shard]:
    """Its parameters and buffers. One that is tied has the first of its names."""
    members = list(model.modules())
    prefixes = {id(module): prefix for prefix, module in reversed(members)}
    shards: dict[str, Shard] = {}
    seen: set[int] = set()
    for prefix, module in members:
        if handle := vars(module).get("_handle"):
            seen |= set(map(id, (handle.flat_param, *(handle.flat_param._params or ()))))
            shards |= _of_flat_parameter(handle.flat_param, prefixes)
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or id(tensor) in seen or nn.parameter.is_lazy(tensor) or tensor.is_meta:
                continue
            seen.add(id(tensor))
            if name not in module._buffers:
                shards.setdefault(prefix + name, shard_of(tensor, prefix + name, module))
            elif is_ordinary(tensor):
                is_state = not (isinstance(module, _NormBase) or name in module._non_persistent_buffers_set)
                shards[prefix + name] = Shard(_whole(tensor), tensor, is_buffer=True, is_state=is_state)
    return shards


def shard_of(parameter: Tensor, name: str, module: nn.Module | None = None) -> Shard:
    is_managed = getattr(module, "_is_fsdp_managed_module", False)
    if hasattr(parameter, "placements"):
        return _of_dtensor(parameter, name, is_managed)
    if not is_ordinary(parameter):
        raise Unwatchable(f"{name} is a {type(parameter).__name__}, which cannot be read.")
    if hasattr(parameter, "ds_tensor"):
        return _of_zero_3(parameter)
    is_state = not (parameter.requires_grad or is_managed)
    return Shard(_whole(parameter), parameter, parameter.grad, is_managed, is_state=is_state)


def assemble(pieces: Iterable[Piece]) -> Tensor:
    first, *others = pieces
    if first.is_whole:
        return first.values.reshape(first.shape)
    whole = first.values.new_zeros(math.prod(first.shape))
    for piece in (first, *others):
        whole[piece.start : piece.start + piece.values.numel()] = piece.values.reshape(-1)
    return whole.view(first.shape)


def _whole(tensor: Tensor) -> Piece:
    return Piece(tuple(tensor.shape), 0, tensor)


def _of_dtensor(parameter: Any, name: str, is_managed: bool) -> Shard:
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    split = [placement for placement in parameter.placements if not placement.is_replicate()]
    if not is_managed or len(split) > 1 or not all(placement.is_shard(0) for placement in split):
        raise Unwatchable(f"{name} is not sharded by rows under FSDP. Only data parallelism can be checked.")
    shape = tuple(parameter.shape)
    _, offsets = compute_local_shape_and_global_offset(shape, parameter.device_mesh, parameter.placements)
    piece = Piece(shape, offsets[0] * math.prod(shape[1:]), parameter._local_tensor)
    return Shard(piece, parameter, getattr(parameter.grad, "_local_tensor", None), is_sharded=True)


def _of_flat_parameter(flat: Any, prefixes: dict[int, str]) -> Iterator[tuple[str, Shard]]:
    """FSDP's first version joins a unit's parameters, and gives each rank a range of the result."""
    local = getattr(flat, "_local_shard", flat.data)
    described = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    for index, (info, shape, place) in enumerate(described):
        offset = place.offset_in_shard or 0
        span = slice(offset, offset + (place.numel_in_shard or 0))
        if flat._params is None:
            held, gradient = flat, None if flat.grad is None else flat.grad[span]
        else:
            held, gradient = flat._params[index], flat._params[index].grad
        piece = Piece(tuple(shape), place.intra_param_start_idx or 0, local[span])
        yield prefixes[id(info.module)] + info.param_name, Shard(piece, held, gradient, is_sharded=True)


def _of_zero_3(parameter: Any) -> Shard:
    local = parameter.ds_tensor
    start = min(parameter.ds_numel, dist.get_rank(parameter.ds_process_group) * local.numel())
    piece = Piece(tuple(parameter.ds_shape), start, local.data[: parameter.ds_numel - start])
    return Shard(piece, parameter, is_sharded=True)
