"""The model and the optimizer inside a script's wrappers, and whether each rank has the whole of them."""

from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.verify.watch.rendezvous import Unwatchable

_MOST_WRAPPERS = 8
NEEDS_REPLICAS = "watch needs a whole replica on every rank."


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


def optimized(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """With those that are not the model's, such as a head that was left outside DDP."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names.get(parameter, f"optimizer.param_groups[{number}]['params'][{place}]"): parameter
        for number, group in enumerate(optimizer.param_groups)
        for place, parameter in enumerate(group["params"])
    }


def is_ordinary(tensor: Tensor) -> bool:
    """Merely reading another kind, such as a DTensor, may start a collective."""
    return type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__


def has_ddp(model: nn.Module) -> bool:
    """As a wrapper anywhere in it, or applied in place by `replicate`."""
    # It is private, so it is imported where the guard can catch its absence.
    from torch.distributed._composable import _get_registry

    return any(
        isinstance(module, DistributedDataParallel) or "replicate" in (_get_registry(module) or ())
        for module in model.modules()
    )


def require_replica(model: nn.Module, optimizer: Optimizer) -> None:
    if not dist.is_initialized():
        raise Unwatchable("the process group was destroyed.")
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith("torch.distributed."):
            raise Unwatchable(f"{kind.__name__} gives each rank an update of its own. {NEEDS_REPLICAS}")
    for module in model.modules():
        # FSDP marks what it wraps, so it shows even if the script passes the module inside.
        if getattr(module, "_is_fsdp_managed_module", False):
            raise Unwatchable(f"the model is sharded by FSDP. {NEEDS_REPLICAS}")
        if isinstance(module, DistributedDataParallel):
            require_whole_world(module)
    named = optimized(model, optimizer)
    for name, tensor in (*model.named_parameters(), *named.items(), *model.named_buffers()):
        if not is_ordinary(tensor):
            raise Unwatchable(f"{name} is a {type(tensor).__name__}, and may be sharded. {NEEDS_REPLICAS}")
        if nn.parameter.is_lazy(tensor):
            raise Unwatchable(f"{name} is not initialised. Run one forward pass before the block.")
        if tensor.requires_grad and tensor.is_complex():
            raise Unwatchable(f"{name} is complex, and only real gradients can be checked.")
    if set(model.parameters()).isdisjoint(named.values()):
        raise Unwatchable(
            "the optimizer holds none of this model's parameters. It may hold flat shards or master copies, "
            "or belong to another model."
        )


def require_whole_world(ddp: DistributedDataParallel) -> None:
    if ddp.process_group.size() != dist.get_world_size():
        raise Unwatchable("DDP runs on a subgroup, and watch compares all ranks.")
    if ignored := ddp.parameters_to_ignore & {name for name, _ in ddp.module.named_parameters()}:
        raise Unwatchable(f"DDP is told to ignore {min(ignored)}. {NEEDS_REPLICAS}")
