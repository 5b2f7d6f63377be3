"""The hook by which an optimizer's `step()` may leave its update to the next forward pass.

The optimizer stays the user's own object, so schedulers, scalers and checkpoints treat it as ever. torch lets
a hook replace the arguments of `step`, and so this one hands it a copy of the optimizer that holds only the
parameters whose gradients have arrived.
"""

import weakref
from typing import Any

import torch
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
        # Of the optimizer's last step: the exchanges that there had been, and the gradients that it applied.
        self._exchanges = 0
        self._applied: dict[Tensor, weakref.ref[Tensor]] = {}
        self._late: set[Tensor] = set()  # the parameters whose gradients had not arrived
        self.handle = optimizer.register_step_pre_hook(self)

    @uncompiled
    def __call__(self, optimizer: Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        if optimizer is not self._optimizer():  # a copy of it has its table of hooks
            return None
        passes, hooks = self.passes, list(hooks_before_step(optimizer).values())
        parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        if passes.is_in_pass and not passes.options.is_supervised:
            raise RunFailure(
                "The optimizer steps inside the backward pass, where the gradients are still this rank's "
                "own. Call optimizer.step() after backward()."
            )
        # A script that was written for DDP may do all that DDP lets it, such as to average by hand.
        if not passes.options.is_supervised and passes.is_asked_by_ddp is None:
            passes.updates += 1
            self._refuse_own_gradients(parameters, [hook for hook in hooks if isinstance(hook, StepHook)])
        if not passes.late:
            return None
        closure = arguments[1] if len(arguments) > 1 else named.get("closure")
        if hooks != [self]:
            passes.late.finish("the optimizer has hooks of its own, or also serves another model")
        elif passes.watch:
            if closure is not None:  # An optimizer that may be late would call it once, before all else.
                with torch.enable_grad():
                    loss = closure()
                arguments, named = (optimizer, lambda: loss), {}
            passes.watch.before_step(optimizer, parameters)
        return (passes.late.defer_step(optimizer), *arguments[1:]), named

    def _refuse_own_gradients(self, parameters: list[Tensor], hooks: list["StepHook"]) -> None:
        """Refuse an update by a gradient that is not the mean, with which the ranks would drift apart."""
        has_exchanged = self.passes.exchanges > self._exchanges
        self._exchanges = self.passes.exchanges
        applied, self._applied = self._applied, {}
        were_late, self._late = self._late, set(self.passes.late.unsettled() if self.passes.late else ())
        for parameter in parameters:
            name = self.passes.names.get(parameter)
            if name is None:
                if not any(parameter in hook.passes.names for hook in hooks) and parameter.grad is not None:
                    raise RunFailure(
                        f"The optimizer trains a tensor of shape {list(parameter.shape)} that was not in the "
                        "model given to bench.parallelize, so its gradient is not averaged. Put it into the "
                        "model first, or give it an optimizer of its own if the ranks are to differ in it."
                    )
                continue
            gradient = guards.gradient_of(parameter)
            if gradient is None:  # It has none, or that is still on its way.
                continue
            self._applied[parameter] = weakref.ref(gradient)
            if parameter in self.passes.unexchanged:
                raise RunFailure(
                    f"The optimizer steps, but the gradient of {name} is still this rank's own. Make the "
                    "step's last forward and backward pass outside no_sync()."
                )
            # A loop may step twice with one gradient, which the first time may not have arrived yet.
            before = applied.get(parameter)
            is_the_last_steps = before() is gradient if before else parameter in were_late
            is_averaged = self.passes.has_averaged(parameter) if has_exchanged else is_the_last_steps
            if not is_averaged and gradient.any():  # torch's checkpoints step with zeros, to make the state
                raise RunFailure(
                    f"The optimizer steps, but the gradient of {name} has not been averaged, as one from "
                    "torch.autograd.grad or torch.func never is. Use backward()."
                )
