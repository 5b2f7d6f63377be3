"""Each parameter group's settings at a step.

The user's scheduler drives an optimizer without parameters. So it works under any engine, and a resume or
the verifier gets its values by running it again.
"""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import nn

from bench.harness.recipe import Recipe
from bench.harness.workloads.plan import Plan
from bench.parallel.engine import Settings
from bench.system.tensors.optimizers import retargeted

_NAMES_FOR_LENGTH = ("total_steps", "num_training_steps", "steps")


class Schedule:
    def __init__(self, recipe: Recipe, plan: Plan, model: nn.Module) -> None:
        """`model` is a plain one."""
        self._recipe, self._position = recipe, 0
        self._scheduler: Any = None
        self._shadow = retargeted(recipe.build_optimizer(model), {})
        self._as_made = [dict(group) for group in self._shadow.param_groups]
        self._changed: set[tuple[int, str]] = set()  # the scheduler may set the momentum too
        if factory := recipe.scheduler_factory:
            lacking = [name for name, p in factory.parameters.items() if p.default in (None, p.empty)]
            lengths = {name: plan.nominal_steps for name in lacking if name in _NAMES_FOR_LENGTH}
            if "optimizer" in list(factory.parameters)[1:]:
                self._scheduler = factory(optimizer=self._shadow, **lengths)
            else:
                self._scheduler = factory(self._shadow, **lengths)
            if not hasattr(self._scheduler, "step"):
                raise factory.wrong(self._scheduler, "a torch.optim.lr_scheduler.LRScheduler")

    def settings(self, step: int, factors: Sequence[float]) -> Sequence[Settings]:
        """For steps in rising order. `factors` has one for all groups, or one for each."""
        if self._scheduler is not None:
            self._advance(step * self._recipe.pace)
        share, groups = self._recipe.share_of_rate(step), self._shadow.param_groups
        settings = [
            {"lr": float(group["lr"]) * share * factors[n % len(factors)]} for n, group in enumerate(groups)
        ]
        for number, key in self._changed:
            settings[number][key] = groups[number][key]
        return settings

    def _advance(self, position: int) -> None:
        self._see_changes()
        while self._position < position:
            with warnings.catch_warnings(action="ignore"):  # that its optimizer never steps
                self._scheduler.step()
            self._position += 1
            self._see_changes()

    def _see_changes(self) -> None:
        """Only these are passed on, since an optimizer may keep state of its own in a group."""
        for number, (now, made) in enumerate(zip(self._shadow.param_groups, self._as_made, strict=True)):
            self._changed |= {(number, key) for key in made if key != "lr" and now[key] is not made[key]}
