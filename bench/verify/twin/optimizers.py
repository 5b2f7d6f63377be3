"""Reads an optimizer's settings and state as plain data, which the ranks and the twin can compare."""

from typing import Any

import torch
import xxhash
from torch import Tensor
from torch.optim import Optimizer

from bench.probe.models import parameters_of
from bench.probe.private.optimizers import is_zero_redundancy
from bench.probe.private.tensors import leaves, local_part
from bench.probe.shards import Shard, is_ordinary
from bench.system.tensors import fingerprint
from bench.verify.evidence import Hashes


def has_own_step(optimizer: Any) -> bool:
    """Return whether the optimizer's `step` is other code than torch.optim's, which exchanges nothing."""
    return not str(getattr(type(optimizer).step, "__module__", "")).startswith("torch.optim.")


def only_delegates(optimizer: Optimizer) -> bool:
    """Return whether it holds other optimizers, which have all its tensors in parameter groups of their own.

    Their steps are then the updates, since a schedule moves their rates and not the container's.
    """
    if not has_own_step(optimizer) or is_zero_redundancy(optimizer):
        return False
    attributes = [value for name, value in vars(optimizer).items() if name not in ("state", "param_groups")]
    inner = [value for value in leaves(attributes) if isinstance(value, Optimizer) and value is not optimizer]
    shared = {id(group) for group in optimizer.param_groups}
    groups = [group for each in inner for group in each.param_groups if id(group) not in shared]
    held = {id(parameter) for group in groups for parameter in group["params"]}
    return bool(held) and held.issuperset(map(id, parameters_of(optimizer)))


def has_no_gradient(optimizer: Optimizer) -> bool:
    """Return whether this process's part of every gradient is zero or absent."""
    gradients = (parameter.grad for parameter in parameters_of(optimizer) if parameter.grad is not None)
    return not any(local_part(gradient).to_dense().any() for gradient in gradients)


def is_plain_sgd(optimizer: Any) -> bool:
    """Return whether the update is linear in the gradient."""
    is_sgd = type(optimizer) is torch.optim.SGD
    return is_sgd and not any(group["weight_decay"] for group in optimizer.param_groups)


def unscale(optimizer: Any) -> None:
    """Do now what a fused optimizer under a gradient scaler would do within its step, out of sight."""
    if getattr(optimizer, "grad_scale", None) is None:
        return
    scale = float(optimizer.grad_scale)
    for parameter in parameters_of(optimizer):
        if parameter.grad is not None:
            parameter.grad.div_(scale)
    optimizer.grad_scale = None


def settings_of(group: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a parameter group that are numbers or tuples of them, as plain values."""
    numbers: dict[str, Any] = {}
    for key, value in group.items():
        if isinstance(value, tuple | list) and value and all(isinstance(item, int | float) for item in value):
            numbers[key] = tuple(float(item) if isinstance(item, float) else item for item in value)
        elif isinstance(value, float) or (isinstance(value, Tensor) and value.numel() == 1):
            numbers[key] = float(value)
        elif isinstance(value, int) and not isinstance(value, bool):
            numbers[key] = value
    return numbers


def group_numbers(optimizer: Any, first: int) -> dict[int, int]:
    """Return the number of each tensor's parameter group, by the tensor's id."""
    groups = enumerate(optimizer.param_groups, first)
    return {id(parameter): number for number, group in groups for parameter in group["params"]}


def state_hashes(optimizer: Any, shards: dict[str, Shard]) -> dict[str, Hashes]:
    """Return, by tensor, a hash of each number and tensor in this process's part of the optimizer's state."""
    hashes: dict[str, Hashes] = {}
    for name, shard in shards.items():
        hashes[name] = {}
        entries = optimizer.state.get(shard.held)
        for key, value in entries.items() if isinstance(entries, dict) else ():
            if isinstance(value, int | float):
                hashes[name][key] = xxhash.xxh3_64_intdigest(repr(value).encode())
            elif isinstance(value, Tensor) and is_ordinary(local_part(value)):
                hashes[name][key] = fingerprint(local_part(value))
    return hashes
