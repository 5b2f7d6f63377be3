"""What `bench.parallelize` refuses, and the options that it chooses."""

import numbers
import os
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from bench.config.schema import BackendConfig, Config, Key, keys
from bench.errors import BadInput, did_you_mean, listed, near, not_one_of
from bench.parallel.crossing import guards
from bench.parallel.crossing.obstacles import lasting_obstacles
from bench.parallel.engine import EngineConfig, is_ordered
from bench.parallel.job import Job, join
from bench.parallel.transport import measure_link
from bench.parallel.wrapper.lifetime import managed
from bench.parallel.wrapper.model import Parallelized
from bench.parallel.wrapper.passes import Connect, connect_by_torch
from bench.probe.private.distributed import IGNORED_BY_DDP
from bench.probe.private.fsdp import is_managed
from bench.system.collectives import all_gather_object, using_group
from bench.system.tensors import is_dense

_OF_BUCKETS = {"bucket_mb": None, "cross_barrier": "auto", "compression": "none", "reduction": "native"}
# Each backend's own settings.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "bucketed": _OF_BUCKETS,
    "byteps": _OF_BUCKETS | {"colocate": True, "archive": None},
    "topk": {"ratio": BackendConfig.ratio},
    "local_sgd": {name: getattr(BackendConfig, name) for name in ("period", "outer_lr", "outer_momentum")},
}
_CHOICES = {
    "compression": ("none", "fp16"),
    "reduction": ("native", "ordered", "unordered"),
    "colocate": (True, False),
    "broadcast_buffers": (True, False),
}
_OF_DDP = ("device_ids", "output_device", "find_unused_parameters", "gradient_as_bucket_view", "static_graph")
# The living ones, from which `check` and `watch` learn what a script runs under.
wrappers: weakref.WeakSet[Parallelized] = weakref.WeakSet()


def take_over(model: nn.Module) -> Job:
    """End any wrapper that the model has had, and join the script's job on the model's device."""
    retire_earlier_wrappers(model)
    device = next(model.parameters()).device
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return join(device)


def join_and_wrap(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    backend: str,
    settings: dict[str, Any],
    maker: str,
    within_ddp: bool = False,
) -> Parallelized:
    """Join the script's job, start the backend's services, and wrap the model. `maker` names the call.

    `within_ddp`, the weights have been broadcast, and the caller hooks the optimizers as they appear.
    """
    job = take_over(model)
    with using_group(job.group):
        refuse_unlike_ranks(model, {"backend": backend, **settings, "archive": None}, maker)
        options = replace(
            job.options,
            broadcast_weights=not within_ddp,
            broadcast_buffers=settings["broadcast_buffers"],
            ordered=is_ordered(
                settings["reduction"], settings["compression"], job.options.transport == "gloo"
            ),
            half_precision=settings["compression"] == "fp16",
            bucket_mb=settings["bucket_mb"],
        )
        options, why_barrier = with_crossing(options, model, optimizers, settings["cross_barrier"])
        options = measure_link(options)
        connect: Connect = connect_by_torch
        if backend == "byteps":
            # Only now, since these bring the builder with them.
            from bench.parallel.byteps import transport
            from bench.parallel.byteps.serving import serve_byteps

            served = serve_byteps(job, settings["colocate"], settings["archive"])
            options, connect = replace(options, server_hosts=served.server_hosts), transport.connect
        wrapper = wrap(model, [] if within_ddp else optimizers, connect, options, why_barrier)
    wrapper.settings, wrapper.maker = {"backend": backend, **settings}, maker
    return wrapper


def wrap(
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    connect: Connect,
    options: EngineConfig,
    why_barrier: str | None,
) -> Parallelized:
    """Make a script's wrapper. All ranks call it together, with a group for bookkeeping in use."""
    # Nobody has tried the loop, so it may leave any parameter unused.
    options = replace(options, is_supervised=False, find_unused=True)
    wrapper = managed(partial(Parallelized, model, optimizers, connect, options))
    assert wrapper.passes
    wrapper.passes.barrier.why_kept = why_barrier
    wrappers.add(wrapper)
    return wrapper


def validated(backend: str, given: dict[str, Any], maker: str) -> dict[str, Any]:
    """Return all settings, or refuse one that is unknown or has a wrong value."""
    if backend not in list(_DEFAULTS):
        meant = 'backend="local_sgd", outer_lr=0.7, outer_momentum=0.9'
        raise not_one_of("backend", backend, _DEFAULTS, meant if str(backend).lower() == "diloco" else None)
    defaults = _DEFAULTS[backend] | {"broadcast_buffers": True}
    rules = {name.removeprefix("backend."): found for name, found, _ in keys(Config())}
    for name, value in given.items():
        if name in _OF_DDP:
            raise BadInput(f"{maker} needs no {name}. Leave it out.")
        if name not in defaults:
            guess = did_you_mean(near(name, defaults))
            raise BadInput(f'backend="{backend}" has no setting {name}.{guess} It has {listed(defaults)}.')
        choices = _CHOICES.get(name) or rules[name].choices
        # The types are compared too, since 1 == True.
        if choices and not any(value == choice and type(value) is type(choice) for choice in choices):
            raise BadInput(f"{name}={value!r} is not available. Use one of: {', '.join(map(repr, choices))}.")
        if not choices and rules[name].most is not None and not (value is defaults[name] is None):
            _refuse_other_number(name, value, rules[name], defaults[name])
    settings = defaults | given
    if settings.get("reduction") == "ordered" and settings["compression"] != "none":
        raise BadInput('compression="fp16" does not go with reduction="ordered". Leave one out.')
    return settings


def _refuse_other_number(name: str, value: Any, rules: Key, default: float | None) -> None:
    kind, what = (numbers.Integral, "whole number") if type(default) is int else (numbers.Real, "number")
    if not (isinstance(value, kind) and (rules.least or 0) <= float(value) <= (rules.most or 0)):
        limits = f"from {rules.least} to {rules.most}{', or None' if default is None else ''}"
        raise BadInput(f"{name}={value!r} is not available. Use a {what} {limits}.")


def refuse_unfit(model: object, optimizers: Sequence[Any]) -> None:
    if not isinstance(model, nn.Module):
        raise BadInput(
            f"bench.parallelize takes an nn.Module first, not a {type(model).__name__}. Call it once for "
            "each model, or put them into an nn.ModuleDict."
        )
    reason = next(flaws(model), None)
    if not reason and getattr(model, IGNORED_BY_DDP, None):
        reason = "it has tensors that DDP is told to ignore. Keep them outside the model, or keep DDP"
    if reason:
        raise BadInput(f"bench.parallelize cannot take this model: {reason}.")
    own = set(model.parameters())
    for optimizer in optimizers:
        if not isinstance(optimizer, Optimizer):
            raise BadInput(
                f"bench.parallelize takes an optimizer or a list of them second, not a "
                f"{type(optimizer).__name__}. Make the optimizer first, from the plain model's parameters."
            )
        if own.isdisjoint(parameter for group in optimizer.param_groups for parameter in group["params"]):
            raise BadInput(
                f"The optimizer {type(optimizer).__name__} holds none of the model's parameters. Make it "
                "from this model, after that has been moved to its device."
            )


def flaws(model: nn.Module) -> Iterator[str]:
    """Yield what a model has that cannot be replicated, each with its fix."""
    for path, module in model.named_modules():
        if isinstance(module, DistributedDataParallel | nn.DataParallel) or is_managed(module):
            yield f"{path or 'it'} is already a {type(module).__name__}. Give the plain model"
    parameters = dict(model.named_parameters())
    for name, tensor in (parameters | dict(model.named_buffers())).items():
        if is_lazy(tensor):
            yield f"{name} is lazy. Run one forward pass first, and then make the optimizer"
    for name, parameter in parameters.items():
        if hasattr(parameter, "placements"):
            yield f"{name} is a DTensor, of which each rank has only a part. Give the plain model"
        if parameter.requires_grad and not is_dense(parameter):
            yield f"{name} is a sparse parameter. Keep it dense; its gradient may be sparse"
        if parameter.requires_grad and cast(Any, parameter).grad_dtype != parameter.dtype:
            yield f"{name} has a grad_dtype of its own. Leave that as it comes"
    if not any(parameter.requires_grad for parameter in parameters.values()):
        yield "it has nothing to train. Use it as it is"
    devices = {str(parameter.device) for parameter in parameters.values()}
    if len(devices) > 1:
        yield f"it lies on {listed(sorted(devices))}. Move all of it to one device"


def retire_earlier_wrappers(model: nn.Module) -> None:
    """Take the model over from any wrapper that it, or a part of it, has had."""
    own = set(model.parameters())
    for wrapper in list(wrappers):
        if wrapper.passes and not own.isdisjoint(wrapper.passes.names):
            if wrapper.module not in model.modules() and model not in wrapper.module.modules():
                raise BadInput(
                    "This model shares parameters with another that has been parallelized. Put both into one "
                    "nn.ModuleDict, and parallelize that."
                )
            wrapper.retire()


def refuse_unlike_ranks(model: nn.Module, settings: dict[str, Any], maker: str) -> None:
    """Refuse, on all ranks, a model or a setting in which two differ. Their exchanges would not pair up."""
    lines = [f"{name}={value!r}" for name, value in settings.items()]
    buffers = model.named_buffers() if settings["broadcast_buffers"] else ()
    for name, tensor in (*model.named_parameters(), *buffers):
        layout = "" if not is_dense(tensor) or tensor.is_contiguous() else f" with strides {tensor.stride()}"
        kind = "trainable" if tensor.requires_grad else "fixed"
        lines.append(f"{name}, a {kind} {tensor.dtype} of shape {list(tensor.shape)}{layout}")
    first, *others = all_gather_object([*lines, "nothing more"])
    for rank, other in enumerate(others, 1):
        for ours, theirs in zip(first, other, strict=False):
            if ours != theirs:
                raise BadInput(
                    f"Rank 0 has {ours} where rank {rank} has {theirs}. Give {maker} the same "
                    "model and settings on all ranks."
                )


def with_crossing(
    options: EngineConfig,
    model: nn.Module,
    optimizers: Sequence[Optimizer],
    choice: bool | str,
    as_key: bool = False,
) -> tuple[EngineConfig, str | None]:
    """Return the options with leave to cross the barrier, or with the reason why no step will.

    `choice` is the keyword `cross_barrier`, or `as_key` a run's `backend.cross_barrier`.
    """
    given = f"backend.cross_barrier={choice}".lower() if as_key else f"cross_barrier={choice}"
    reason = next(lasting_obstacles(dict(model.named_parameters()), optimizers), None)
    if choice is True and reason:
        auto = "auto" if as_key else '"auto"'
        raise BadInput(f"{given} cannot be kept: {reason}. Use {auto}, or change that.")
    if choice is False:
        reason = given
    elif choice == "auto":
        reason = options.why_crossing_is_futile(on_gpu=options.device.name == "cuda") or reason
    return replace(options, cross_barrier=reason is None, always_cross=choice is True), reason


# A forked process, such as a loader's worker, would have the guards but not the exchange behind them.
os.register_at_fork(before=guards.use_all)
