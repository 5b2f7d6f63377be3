"""The rate's scale for a large batch, and its warm-up. docs/batches.md has the formulas."""

from typing import Any

import numpy as np

from bench.harness.recipe import Recipe
from bench.harness.workloads.plan import Plan
from bench.system.tensors.norms import Norms, Vector

_EPSILON = 1e-6
_MICRO_BATCHES_REMEMBERED = 1000


class Scaling:
    def __init__(self, recipe: Recipe, plan: Plan) -> None:
        self._recipe = recipe
        self._plan = plan
        self._micro_batches = plan.samples_per_step // plan.batch_size
        # One entry for the whole model, or one for each tensor. They start as zeros.
        self._of_each = self._of_mean = self._progress = np.zeros(1)

    def factors(self, step: int, norms: Norms | None) -> list[float]:
        """One for each of the optimizer's groups. Call it once for each step, in order."""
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
            scale = scale * np.minimum(
                1, self._progress / (recipe.warmup_share * self._plan.nominal_steps * count)
            )
            self._progress = self._progress + advance
        return [float(factor) for factor in scale]

    def state_dict(self) -> Any:
        return [vector.tolist() for vector in (self._of_each, self._of_mean, self._progress)]

    def load_state_dict(self, state: Any) -> None:
        self._of_each, self._of_mean, self._progress = map(np.array, state)

    def _ratio(self, norms: Norms) -> Vector:
        of_each, of_mean = norms.of_each, norms.of_mean
        if self._recipe.scaling != "lena":
            of_each, of_mean = of_each.sum(keepdims=True), of_mean.sum(keepdims=True)
        new = min(1.0, self._micro_batches / _MICRO_BATCHES_REMEMBERED)
        with np.errstate(all="ignore"):  # a run that diverges is ended by its loss
            self._of_each = (1 - new) * self._of_each + new * of_each
            self._of_mean = (1 - new) * self._of_mean + new * of_mean
            return (self._of_each + _EPSILON) / (self._of_mean + _EPSILON)
