"""What torch's optimizers do not say in public."""

import sys
import traceback
from collections.abc import Callable
from typing import Any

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
