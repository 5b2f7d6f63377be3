"""Both versions of FSDP. A model that uses neither must not pay for importing them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class FlatPart(NamedTuple):
    """This rank's part of one parameter that FSDP's first version has joined with others."""

    owner: nn.Module
    attribute: str
    shape: tuple[int, ...]  # of the whole parameter
    start: int  # the index of the part's first element in the whole
    values: Tensor
    held: Tensor  # what an optimizer holds: the flat parameter, unless `use_orig_params` is set
    gradient: Tensor | None


def is_managed(module: nn.Module) -> bool:
    """Return whether either version shards the module's parameters. It marks only those that it does."""
    return hasattr(module, "_is_fsdp_managed_module")


def version_of(module: nn.Module) -> str | None:
    """Return "FSDP" for a unit of the first version, "FSDP2" for one of `fully_shard`, and else None."""
    if _is_a(module, "FullyShardedDataParallel"):
        return "FSDP"
    return "FSDP2" if _is_a(module, "FSDPModule") else None


def flat_parameter(module: nn.Module) -> Tensor | None:
    """Return the flat parameter of a `FullyShardedDataParallel`, or None for any other module."""
    handle: Any = module._handle if _is_a(module, "FullyShardedDataParallel") else None
    return handle.flat_param if handle else None


def flat_parts(flat: Any) -> Iterator[FlatPart]:
    """Split this rank's range of a flat parameter into the parameters that it was made of."""
    # Until the first forward pass sets `_local_shard`, the parameter's own data is the shard.
    local = flat._local_shard if "_local_shard" in vars(flat) else flat.data
    described = zip(flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True)
    for index, (info, shape, place) in enumerate(described):
        offset = place.offset_in_shard or 0
        span = slice(offset, offset + (place.numel_in_shard or 0))
        if flat._params is None:
            held = flat
            gradient = None if flat.grad is None else flat.grad[span]
        else:
            held = flat._params[index]
            gradient = held.grad
        start = place.intra_param_start_idx or 0
        yield FlatPart(info.module, info.param_name, tuple(shape), start, local[span], held, gradient)


def gathered_parameters(module: nn.Module) -> dict[int, Tensor]:
    """Return the whole parameters with which a `fully_shard` unit computes, by the ids of their shards.

    Each exists from its first all-gather on.
    """
    parameters = (parameter for group in _groups(module) for parameter in group.fsdp_params)
    return {id(p.sharded_param): p._unsharded_param for p in parameters if hasattr(p, "_unsharded_param")}


def sharded_parameters(module: nn.Module) -> dict[int, Tensor]:
    """Return the shards of a `fully_shard` unit, by the ids of the whole parameters that it has gathered."""
    parameters = (parameter for group in _groups(module) for parameter in group.fsdp_params)
    return {id(p._unsharded_param): p.sharded_param for p in parameters if hasattr(p, "_unsharded_param")}


def mixed_precision(module: nn.Module) -> set[torch.dtype]:
    """Return the types in which a unit of either version is told to compute and to exchange gradients."""
    policies = [group.mp_policy for group in _groups(module)]
    if _is_a(module, "FullyShardedDataParallel"):
        policies.append(module.mixed_precision)
    return {dtype for policy in policies for dtype in (policy.param_dtype, policy.reduce_dtype) if dtype}


def _groups(module: Any) -> list[Any]:
    """Return the parameter groups of a `fully_shard` unit, or none for any other module."""
    if not _is_a(module, "FSDPModule"):
        return []
    state = module._get_fsdp_state()
    # Older releases of torch have one at most.
    return list(filter(None, vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group]))


def _is_a(module: nn.Module, public_class: str) -> bool:
    return any(k.__name__ == public_class and k.__module__.startswith("torch.") for k in type(module).__mro__)
