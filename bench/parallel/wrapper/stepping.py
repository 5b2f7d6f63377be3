"""The hook by which an optimizer's `step()` may leave its update to the next forward pass.

The optimizer stays the user's own object, so schedulers, scalers and checkpoints treat it as ever. torch lets
a hook replace the arguments of `step`, and so this one hands it a copy of the optimizer that holds only the
parameters whose gradients have arrived.
"""

import weakref
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from bench.errors import RunFailure
from bench.parallel.crossing import guards
from bench.parallel.wrapper.passes import Passes
from bench.probe.private.compiler import uncompiled
from bench.probe.private.optimizers import hooks_before_step


class StepHook:
    """The hook on one optimizer, for one of the models whose parameters it holds."""

    def __init__(self, optimizer: Optimizer, passes: Passes) -> None:
        self.passes = passes
        self._optimizer = weakref.ref(optimizer)
        self._exchanges = 0  # that there had been by the optimizer's last step
        self.handle = optimizer.register_step_pre_hook(self)

    @uncompiled
    def __call__(self, optimizer: Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if optimizer is not self._optimizer():  # a copy of it has its table of hooks
            return None
        passes, hooks = self.passes, list(hooks_before_step(optimizer).values())
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if not passes.options.is_supervised:
            self._refuse_own_gradients(parameters, [hook for hook in hooks if isinstance(hook, StepHook)])
        if not passes.late:
            return None
        if any(closure is not None for closure in (*arguments[1:], *named.values())):
            passes.late.finish("the optimizer's step has a closure")
        elif hooks != [self]:
            passes.late.finish("the optimizer has hooks of its own, or also serves another model")
        elif passes.watch:
            passes.watch.before_step(optimizer, parameters)
        return (passes.late.defer_step(optimizer), *arguments[1:]), named

    def _refuse_own_gradients(self, parameters: list[Tensor], hooks: list["StepHook"]) -> None:
        """Refuse an update by a gradient that is not the mean, with which the ranks would drift apart."""
        if self.passes.is_in_pass:
            raise RunFailure(
                "The optimizer steps inside the backward pass, where the gradients are still this rank's "
                "own. Call optimizer.step() after backward()."
            )
        is_by_hand = self.passes.were_reached and self.passes.exchanges == self._exchanges
        self._exchanges = self.passes.exchanges
        for parameter in parameters:
            name = self.passes.names.get(parameter)
            if parameter in self.passes.unexchanged and guards.gradient_of(parameter) is not None:
                raise RunFailure(
                    f"The optimizer steps, but the gradient of {name} is still this rank's own. Make the "
                    "step's last forward and backward pass outside no_sync()."
                )
            if is_by_hand and name and guards.gradient_of(parameter) is not None:
                raise RunFailure(
                    f"The optimizer steps, but the gradient of {name} has not been averaged: those of "
                    "torch.autograd.grad never are. Use backward()."
                )
            is_foreign = name is None and not any(parameter in hook.passes.names for hook in hooks)
            if is_foreign and parameter.grad is not None:
                raise RunFailure(
                    f"The optimizer trains a tensor of shape {list(parameter.shape)} that was not in the "
                    "model given to bench.parallelize, so its gradient is not averaged. Put it into the "
                    "model first, or give it an optimizer of its own if the ranks are meant to differ in it."
                )
