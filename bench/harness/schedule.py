"""Each parameter group's settings at a step.

A group's learning rate is the product of three things: the optimizer's own rate as the user's scheduler has
set it, the recipe's decay, and the `Scaling` for a large batch. docs/batches.md has the formulas of the last.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import nn

from bench.harness.recipe import Recipe
from bench.harness.workloads.plan import Plan
from bench.parallel.engine import Settings
from bench.system.tensors.updates import Norms, Vector, retargeted

_NAMES_FOR_LENGTH = ("total_steps", "num_training_steps", "steps")
_EPSILON = 1e-6
_MICRO_BATCHES_REMEMBERED = 1000


class Schedule:
    """Gives each step's settings. Make it while the model is plain.

    The user's scheduler drives a shadow of the optimizer, which has its groups but no parameters. So it works
    under any engine, and a resume or the verifier gets its values by running it again.
    """

    def __init__(self, recipe: Recipe, plan: Plan, model: nn.Module) -> None:
        self._recipe = recipe
        self._position = 0  # how often the scheduler has been stepped
        self._scheduler: Any = None
        self._shadow = retargeted(recipe.build_optimizer(model), {})
        self._as_made = [dict(group) for group in self._shadow.param_groups]
        self._changed: set[tuple[int, str]] = set()  # the scheduler may set the momentum too
        factory = recipe.scheduler_factory
        if factory:
            lacking = [name for name, p in factory.parameters.items() if p.default in (None, p.empty)]
            lengths = {name: plan.nominal_steps for name in lacking if name in _NAMES_FOR_LENGTH}
            if "optimizer" in list(factory.parameters)[1:]:
                self._scheduler = factory(optimizer=self._shadow, **lengths)
            else:
                self._scheduler = factory(self._shadow, **lengths)
            if not hasattr(self._scheduler, "step"):
                raise factory.wrong(self._scheduler, "a torch.optim.lr_scheduler.LRScheduler")

    def settings(self, step: int, factors: Sequence[float]) -> Sequence[Settings]:
        """Return a step's settings, for steps in rising order. `factors` has one for all groups, or each."""
        if self._scheduler is not None:
            self._advance(step * self._recipe.pace)
        share = self._recipe.share_of_rate(step)
        groups = self._shadow.param_groups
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
        """Note what the scheduler sets. Only that is passed on, as an optimizer may keep state in a group."""
        for number, (now, made) in enumerate(zip(self._shadow.param_groups, self._as_made, strict=True)):
            self._changed |= {(number, key) for key in made if key != "lr" and now[key] is not made[key]}


class Scaling:
    """Scales the rate for a large batch, linearly or by AdaScale or LENA, and warms that scale up."""

    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        self._recipe = recipe
        self._plan = plan
        self._micro_batches = plan.samples_per_step // plan.batch_size
        # Running means of the squared norms, of each micro-batch's gradient and of their mean, and how far
        # the warm-up has come. Each has one entry for the whole model, or under LENA one for each tensor.
        self._of_each = self._of_mean = self._progress = np.zeros(1)

    def factors(self, step: int, norms: Norms | None) -> list[float]:
        """Return one factor for all groups, or one for each. Call it once for each step, in order."""
        recipe, count = self._recipe, self._micro_batches
        scale: Vector = np.full(1, count if recipe.scaling == "linear" else self._plan.gain(step), np.float64)
        advance = scale
        if recipe.needs_norms:
            assert norms is not None
            advance = ratio = self._ratio(norms)
            if recipe.scaling != "linear":
                advance = scale = np.minimum(ratio, count)
        elif recipe.adapts_batch:
            advance = scale * count  # the gain is in steps of the first batch
        if recipe.warmup == "fixed":
            scale = scale * min(1.0, self._plan.progress(step) / recipe.warmup_share)
        elif recipe.warmup == "adaptive":
            length = recipe.warmup_share * self._plan.nominal_steps * count
            scale = scale * np.minimum(1, self._progress / length)
            self._progress = self._progress + advance
        return [float(factor) for factor in scale]

    def state_dict(self) -> Any:
        return [vector.tolist() for vector in (self._of_each, self._of_mean, self._progress)]

    def load_state_dict(self, state: Any) -> None:
        self._of_each, self._of_mean, self._progress = map(np.array, state)

    def _ratio(self, norms: Norms) -> Vector:
        """Update the running means and return their ratio, which grows as the gradients disagree."""
        of_each, of_mean = norms.of_each, norms.of_mean
        if self._recipe.scaling != "lena":
            of_each, of_mean = of_each.sum(keepdims=True), of_mean.sum(keepdims=True)
        new = min(1.0, self._micro_batches / _MICRO_BATCHES_REMEMBERED)
        with np.errstate(all="ignore"):  # a run that diverges is ended by its loss
            self._of_each = (1 - new) * self._of_each + new * of_each
            self._of_mean = (1 - new) * self._of_mean + new * of_mean
            return (self._of_each + _EPSILON) / (self._of_mean + _EPSILON)
