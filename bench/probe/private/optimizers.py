"""What torch's optimizers do not say in public."""

import importlib
import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable
from types import FrameType
from typing import Any, cast

from torch.optim import Optimizer

# torch runs each `step`, with its hooks, inside a function of this name.
_STEP_WRAPPER = "Optimizer.profile_hook_step.<locals>.wrapper"


def steps_under_way() -> int:
    """Return how many optimizers' steps this thread is inside."""
    return sum(
        frame.f_code.co_qualname == _STEP_WRAPPER for frame, _ in traceback.walk_stack(sys._getframe())
    )


def takes_step_hooks(optimizer: Optimizer) -> bool:
    """Return False for a wrapper that subclasses `Optimizer` without running its constructor."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def step_hooks(optimizer: Optimizer) -> tuple[Callable[..., Any], ...]:
    """Return the optimizer's own hooks: those that run before its step, and then those that run after."""
    return (*optimizer._optimizer_step_pre_hooks.values(), *optimizer._optimizer_step_post_hooks.values())


def is_zero_redundancy(optimizer: Any) -> bool:
    """Return whether it is a `ZeroRedundancyOptimizer` whose `step` updates, unlike one that overlaps DDP.

    It goes by the class's name, since importing that is slow.
    """
    is_one = any(kind.__name__ == "ZeroRedundancyOptimizer" for kind in type(optimizer).__mro__)
    return is_one and not optimizer._overlap_with_ddp


def hooks_before_step(optimizer: Optimizer) -> dict[int, Callable[..., Any]]:
    """Return the very table of the optimizer's own pre-hooks, each by its handle's id."""
    return optimizer._optimizer_step_pre_hooks


def silent_copy(optimizer: Optimizer, groups: list[dict[str, Any]]) -> Optimizer:
    """Return an optimizer with these groups and the other's very state, but without its hooks."""
    other = object.__new__(type(optimizer))
    vars(other).update(vars(optimizer), param_groups=groups)
    vars(other).pop("step", None)  # a scheduler's wrapper, which steps the original
    other._optimizer_step_pre_hooks = OrderedDict()
    other._optimizer_step_post_hooks = OrderedDict()
    return other


def step_unannounced(optimizer: Optimizer) -> None:
    """Step without the hooks that torch runs for all optimizers."""
    cast(Any, type(optimizer).step).__wrapped__(optimizer)


def treat_as_parameter(kind: type) -> None:
    """Let optimizers choose for a subclass the kernels that they choose for `nn.Parameter`."""
    torch_optimizer = importlib.import_module("torch.optim.optimizer")
    torch_optimizer._foreach_supported_types.append(kind)


def clips_or_clears(caller: FrameType) -> bool:
    """Return whether this is torch's or Accelerate's code for clipping, or one of torch's two `zero_grad`."""
    module = caller.f_globals.get("__name__")
    if module == "accelerate.accelerator":  # It sorts the gradients, and hands them to torch's clipping.
        return caller.f_code.co_qualname.startswith("Accelerator._clip_grad_norm_dtensor_aware")
    if module in ("torch.optim.optimizer", "torch.nn.modules.module"):
        return caller.f_code.co_name == "zero_grad"
    return module == "torch.nn.utils.clip_grad"
