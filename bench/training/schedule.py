"""Each parameter group's settings at a step.

The user's scheduler drives an optimizer without parameters. So it works under any engine, and a resume or
the verifier gets its values by running it again.
"""

import warnings
from collections.abc import Sequence

from torch import nn

from bench.backends.engine import Settings
from bench.state.optimizers import retargeted
from bench.training.recipe import Recipe
from bench.workloads.plan import Plan

_NAMES_FOR_LENGTH = ("total_steps", "num_training_steps", "steps")


class Schedule:
    def __init__(self, recipe: Recipe, plan: Plan, model: nn.Module) -> None:
        """`model` is a plain one."""
        self._recipe, self._scheduler, self._position = recipe, None, 0
        self._shadow = retargeted(recipe.build_optimizer(model), {})
        self._keys = [["lr"] for _ in self._shadow.param_groups]
        if factory := recipe.scheduler_factory:  # it may set the momentum too
            self._keys = [[key for key in group if key != "params"] for group in self._shadow.param_groups]
            lacking = [name for name, p in factory.parameters.items() if p.default in (None, p.empty)]
            lengths = {name: plan.nominal_steps for name in lacking if name in _NAMES_FOR_LENGTH}
            self._scheduler = factory(self._shadow, **lengths)
            if not hasattr(self._scheduler, "step"):
                raise factory.wrong(self._scheduler, "a torch.optim.lr_scheduler.LRScheduler")

    def settings(self, step: int, factors: Sequence[float]) -> list[Settings]:
        """For steps in rising order. `factors` has one for all groups, or one for each."""
        while self._scheduler is not None and self._position < step * self._recipe.pace:
            with warnings.catch_warnings(action="ignore"):  # that its optimizer never steps
                self._scheduler.step()
            self._position += 1
        share, groups = self._recipe.share_of_rate(step), self._shadow.param_groups
        return [
            {key: group[key] for key in keys} | {"lr": float(group["lr"]) * share * factors[n % len(factors)]}
            for n, (group, keys) in enumerate(zip(groups, self._keys, strict=True))
        ]
