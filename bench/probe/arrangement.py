"""Reads off a rank's models where they really train, and how the ranks share the work.

A script's settings do not tell: a framework may take another device or strategy than it was asked for.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn

from bench.probe.libraries import LIBRARIES, joined
from bench.probe.models import Model, has_ddp
from bench.probe.parallelized import is_parallelized
from bench.probe.private import fsdp

OWN_EXCHANGE = "the script's own exchange"


@dataclass(frozen=True)
class Arrangement:
    """What a rank's update was made with. Each field may name several, joined by "and"."""

    device: str = ""  # the type of the trained parameters' device, such as `cuda`
    transport: str = ""  # such as `nccl`
    strategy: str = ""  # such as `FSDP2`


def arrangement_of(models: Iterable[Model], optimizers: Iterable[Any]) -> Arrangement:
    """Describe the training of some models, given all the script's optimizers."""
    modules = [module for model in models for _, module in model.modules()]
    optimizers = list(optimizers)
    held = (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
    parameters = [p for module in modules for p in module.parameters(recurse=False)] or list(held)
    devices = {parameter.device.type for parameter in parameters if parameter.requires_grad}
    libraries = {library for user in (*modules, *optimizers) for library in _libraries_of(user)}
    strategies = {*libraries, *filter(None, map(_strategy_of, modules))}
    if any(type(optimizer).__name__ == "ZeroRedundancyOptimizer" for optimizer in optimizers):
        strategies.add("ZeroRedundancyOptimizer")
    transports = {library.transport for library in joined} or set(map(_transport_of, devices))
    return Arrangement(_joined(devices), _joined(transports), _joined(strategies) or OWN_EXCHANGE)


def _strategy_of(module: nn.Module) -> str | None:
    if is_parallelized(module):
        return "bench.parallelize"
    if has_ddp(module):
        return "DDP"
    if any(kind.__name__ == "DeepSpeedEngine" for kind in type(module).__mro__):
        engine: Any = module
        return f"DeepSpeed's ZeRO stage {int(engine.zero_optimization_stage())}"
    return fsdp.version_of(module)


def _libraries_of(user: object) -> Iterator[str]:
    """Yield the library that has wrapped a model or an optimizer. It may copy its methods to a new class."""
    for name in ("step", "forward"):
        method = getattr(type(user), name, None)
        package = str(getattr(method, "__module__", "")).partition(".")[0]
        if package in LIBRARIES:
            yield LIBRARIES[package].name


def _transport_of(device: str) -> str:
    """Return the backend through which the default process group sends that device's tensors."""
    if not dist.is_initialized():
        return ""
    backends = dict(entry.split(":") for entry in dist.get_backend_config().split(","))
    return backends.get(device, "")


def _joined(names: set[str]) -> str:
    return " and ".join(sorted(names - {""}))
