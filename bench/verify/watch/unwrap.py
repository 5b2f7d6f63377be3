"""The model and the optimizer inside a script's wrappers, and whether the ranks should agree on them."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.verify.watch.rendezvous import Unwatchable

_MOST_WRAPPERS = 8
NEEDS_REPLICAS = "watch needs the same model on every rank, whole or sharded by FSDP."


def unwrapped_model(model: nn.Module) -> nn.Module:
    """What DDP calls once it has broadcast the buffers."""
    inner = getattr(model, "_orig_mod", model)
    return inner.module if isinstance(inner, DistributedDataParallel) else model


def unwrapped_optimizer(optimizer: Any) -> Any:
    """The one that updates. Accelerate's and Lightning's wrappers pass only some steps on to it."""
    for _ in range(_MOST_WRAPPERS):
        if not hasattr(inner := getattr(optimizer, "optimizer", None), "param_groups"):
            break
        optimizer = inner
    return optimizer


def held_by(optimizer: Optimizer) -> dict[int, int]:
    """The place of each of its parameters, by id."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {id(parameter): place for place, parameter in enumerate(parameters)}


def is_ordinary(tensor: Tensor) -> bool:
    """Merely reading another kind, such as a DTensor, may start a collective."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def has_ddp(module: nn.Module) -> bool:
    """As a wrapper, or applied in place by `replicate`."""
    # It is private, so it is imported where the guard can catch its absence.
    from torch.distributed._composable import _get_registry

    return isinstance(module, DistributedDataParallel) or "replicate" in (_get_registry(module) or ())


def is_zero_redundancy(optimizer: Optimizer) -> bool:
    """By name, since importing it is slow. When it overlaps with DDP, its `step` does nothing."""
    is_one = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
    return is_one and not getattr(optimizer, "_overlap_with_ddp", False)


def require_common_update(optimizer: Optimizer) -> None:
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith("torch.distributed.") and not is_zero_redundancy(optimizer):
            raise Unwatchable(f"{kind.__name__} gives each rank an update of its own. {NEEDS_REPLICAS}")


def require_whole_world(ddp: DistributedDataParallel) -> None:
    if ddp.process_group.size() != dist.get_world_size():
        raise Unwatchable("DDP runs on a subgroup, and watch compares all ranks.")
    if ignored := ddp.parameters_to_ignore & {name for name, _ in ddp.module.named_parameters()}:
        raise Unwatchable(f"DDP is told to ignore {min(ignored)}. {NEEDS_REPLICAS}")
