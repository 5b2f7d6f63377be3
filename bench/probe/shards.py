"""Reads a process's part of each of a model's tensors, and its local gradients, under any sharding.

Both versions of FSDP and DeepSpeed's ZeRO-3 give a rank one range of each flattened parameter. An unsharded
tensor is the range that covers it all. Reading starts no collective.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.hooks import unserializable_hook
from torch.utils.weak import WeakIdKeyDictionary

from bench.probe.hooks import BackwardPass, Listener, Unwatchable, is_accumulating
from bench.probe.models import SEPARATOR, Model
from bench.probe.private import fsdp
from bench.probe.private.modules import is_norm, is_persistent, own_buffers, own_parameters
from bench.probe.private.tensors import first_local_row, is_dtensor, local_part
from bench.system.tensors import assign


class Piece(NamedTuple):
    """The elements of a flattened tensor from `start` on."""

    shape: tuple[int, ...]  # of the whole
    start: int
    values: Tensor

    @property
    def is_whole(self) -> bool:
        return self.values.numel() == math.prod(self.shape)


@dataclass(frozen=True)
class Shard:
    """This process's part of a parameter or a buffer."""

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
        """Overwrite the tensor and DeepSpeed's copies of it, in a process that has all its elements."""
        target = self.weights.values
        assign(target, whole if self.is_buffer else whole.to(target.dtype).view(target.shape))
        if _is_zero_3(self.held) and self.held.numel():  # ZeRO-3 keeps small ones gathered too
            assign(self.held, whole.to(self.held.dtype))
        if hasattr(self.held, "_z3_optimizer") or getattr(self.held, "_hp_mapping", None):
            from deepspeed.utils import safe_set_full_fp32_param

            safe_set_full_fp32_param(self.held, whole.to(self.held.device, torch.float32))

    @property
    def has_master_copy(self) -> bool:
        """Whether DeepSpeed's optimizer updates a partition of its own in this parameter's place."""
        return hasattr(self.held, "ds_id") or hasattr(self.held, "_hp_mapping")


def is_ordinary(tensor: Tensor) -> bool:
    """Return whether a tensor is safe to read. Reading a DTensor, say, may start a collective."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def shards_of(*models: Model) -> dict[str, Shard]:
    """Return some models' parameters and buffers by name. One that is tied or shared has its first name."""
    shards: dict[str, Shard] = {}
    for model in models:
        taken = {id(shard.held) for shard in shards.values()}
        shards |= {name: shard for name, shard in _of_model(model).items() if id(shard.held) not in taken}
    return shards


def _of_model(model: Model) -> dict[str, Shard]:
    members = list(model.modules())
    prefixes = {id(module): prefix for prefix, module in reversed(members)}
    shards: dict[str, Shard] = {}
    seen: set[int] = set()
    # A unit of FSDP2 that has had no backward pass since its call still shows its gathered copies.
    sharded = {key: p for _, module in members for key, p in fsdp.sharded_parameters(module).items()}
    for prefix, module in members:
        flat = fsdp.flat_parameter(module)
        for part in () if flat is None else fsdp.flat_parts(flat):
            seen |= {id(flat), id(part.held)}
            piece = Piece(part.shape, part.start, part.values)
            name = prefixes[id(part.owner)] + part.attribute
            shards[name] = Shard(piece, part.held, part.gradient, is_sharded=True)
        buffers = own_buffers(module)
        for name, shown in (own_parameters(module) | buffers).items():
            tensor = sharded.get(id(shown), shown)
            if id(tensor) in seen or nn.parameter.is_lazy(tensor) or tensor.is_meta:
                continue
            seen.add(id(tensor))
            if name not in buffers:
                shards.setdefault(prefix + name, shard_of(tensor, prefix + name, fsdp.is_managed(module)))
            elif is_ordinary(tensor):
                is_state = is_persistent(module, name) and not is_norm(module)
                shards[prefix + name] = Shard(_whole(tensor), tensor, is_buffer=True, is_state=is_state)
    return shards


def ties_of(model: Model) -> dict[str, str]:
    """Return the further names of a model's tied parameters, each with the name that `shards_of` gives."""
    first_names: dict[int, str] = {}
    ties = {}
    for prefix, module in model.modules():
        for name, parameter in own_parameters(module).items():
            first = first_names.setdefault(id(parameter), prefix + name)
            if first != prefix + name:
                ties[prefix + name] = first
    return ties


def shard_of(parameter: Any, name: str, is_under_fsdp: bool = False) -> Shard:
    """Return this process's part of one parameter, or raise `Unwatchable` if it is not data-parallel."""
    if is_dtensor(parameter):
        split = [placement for placement in parameter.placements if not placement.is_replicate()]
        if not is_under_fsdp or len(split) > 1 or not all(placement.is_shard(0) for placement in split):
            raise Unwatchable(
                f"{name} is split in another way than by rows under FSDP, as tensor and expert parallelism "
                "do. Only data parallelism can be checked."
            )
        shape = tuple(parameter.shape)
        piece = Piece(shape, first_local_row(parameter) * math.prod(shape[1:]), local_part(parameter))
        gradient = local_part(parameter.grad) if is_dtensor(parameter.grad) else None
        return Shard(piece, parameter, gradient, is_sharded=True)
    if not is_ordinary(parameter):
        raise Unwatchable(f"{name} is a {type(parameter).__name__}, which cannot be read.")
    if _is_zero_3(parameter):
        local = parameter.ds_tensor
        start = min(parameter.ds_numel, dist.get_rank(parameter.ds_process_group) * local.numel())
        piece = Piece(tuple(parameter.ds_shape), start, local.data[: parameter.ds_numel - start])
        return Shard(piece, parameter, is_sharded=True)
    is_state = not (parameter.requires_grad or is_under_fsdp)
    return Shard(_whole(parameter), parameter, parameter.grad, is_under_fsdp, is_state=is_state)


def assemble(pieces: Iterable[Piece]) -> Tensor:
    """Join the ranks' pieces of one tensor."""
    first, *others = pieces
    if first.is_whole:
        return first.values.reshape(first.shape)
    whole = first.values.new_zeros(math.prod(first.shape))
    for piece in (first, *others):
        whole[piece.start : piece.start + piece.values.numel()] = piece.values.reshape(-1)
    return whole.view(first.shape)


def _whole(tensor: Tensor) -> Piece:
    return Piece(tuple(tensor.shape), 0, tensor)


def _is_zero_3(parameter: Tensor) -> bool:
    return hasattr(parameter, "ds_tensor")


class GradientHooks(Listener):
    """Passes each parameter's whole local gradient to `on_gradient`, as a backward pass computes it.

    That is before any exchange. FSDP computes with a gathered tensor in the parameter's place, which may be
    new in each forward pass, so this listens to the calls of modules and hooks what it finds there.
    """

    def __init__(self, on_gradient: Callable[[str, Tensor], None]) -> None:
        self._on_gradient = on_gradient
        self._handles = WeakIdKeyDictionary()  # by tensor
        self._sharded: dict[str, Tensor] = {}  # what the optimizer holds, by name
        # By module, the owner and attribute of each sharded parameter in it. That is at any depth, since the
        # parameter's own module may never be called, as attention's `out_proj` is not.
        self._within: dict[nn.Module, dict[str, tuple[nn.Module, str]]] = defaultdict(dict)

    def add(self, shards: Mapping[str, Shard], modules: Iterable[tuple[str, nn.Module]]) -> None:
        """Hook some parameters, given the modules that hold them, each with its prefix."""
        owners = dict(modules)  # a wrapper comes first, and gives way to what it wraps
        for name, shard in shards.items():
            if not shard.is_sharded or _is_zero_3(shard.held):
                self._hook(name, shard.held)
                continue
            self._sharded[name] = shard.held
            prefixes = ["", *(name[: end + 1] for end, mark in enumerate(name) if mark in (".", SEPARATOR))]
            for prefix in owners.keys() & prefixes:
                self._within[owners[prefix]][name] = owners[prefixes[-1]], name.removeprefix(prefixes[-1])

    def remove(self) -> None:
        """Take all hooks off their tensors."""
        for handle in self._handles.values():
            handle.remove()

    def after_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if torch.is_grad_enabled():
            for name, (owner, attribute) in self._within.get(module, {}).items():
                gathered = getattr(owner, attribute, None)  # an inner unit may have taken it away again
                if gathered is not self._sharded[name]:
                    self._hook(name, gathered)

    def before_backward(self, backward: BackwardPass) -> None:
        # The calls of a compiled unit were not heard.
        gathered = {key: p for module in self._within for key, p in fsdp.gathered_parameters(module).items()}
        for name, held in self._sharded.items():
            self._hook(name, gathered.get(id(held)))

    def _hook(self, name: str, tensor: Tensor | None) -> None:
        if tensor is None or tensor in self._handles:
            return
        if tensor.requires_grad and is_ordinary(tensor):
            self._handles[tensor] = tensor.register_hook(unserializable_hook(partial(self._see, name)))

    def _see(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and is_accumulating():
            self._on_gradient(name, gradient)
