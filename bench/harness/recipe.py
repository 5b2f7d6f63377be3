"""How a gradient becomes an update: the optimizer, its clipping and its learning rate.

A group's learning rate is the product of three things: the optimizer's own rate as the user's scheduler has
set it, the recipe's decay, and the `Scaling` for a large batch. docs/batches.md has the formulas of the last.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

import numpy as np
from torch import nn, optim

from bench.config.factories import Factory, factory_of
from bench.config.schema import Config, scales_by_norms
from bench.errors import BadInput, not_one_of
from bench.harness.workloads.plan import Plan
from bench.parallel.engine import Settings
from bench.system.tensors import named_trainable
from bench.system.tensors.updates import Norms, Vector, retargeted

_FINAL_SHARE = 0.01  # of the rate, under exponential decay
_DECAYS: dict[str, Callable[[float], float]] = {
    "none": lambda progress: 1.0,
    "linear": lambda progress: max(0.0, 1 - progress),
    "exponential": lambda progress: _FINAL_SHARE**progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "step": lambda progress: 0.1 ** ((progress >= 0.5) + (progress >= 0.75)),
}
_BUILT_IN = ("sgd", "adamw")
_RATE_IF_REQUIRED = 1e-3  # torch's default
_NAMES_FOR_LENGTH = ("total_steps", "num_training_steps", "steps")
_EPSILON = 1e-6
_MICRO_BATCHES_REMEMBERED = 1000


class Reach(IntEnum):
    """What an optimizer reads in order to update one element."""

    ELEMENT = 0
    TENSOR = 1  # as Adafactor, LAMB and Muon do
    MODEL = 2


@dataclass(frozen=True)
class Recipe:
    """The config's keys for the update, resolved."""

    config: Config
    optimizer_factory: Factory | None
    scheduler_factory: Factory | None
    lr: float | None
    progress: Callable[[int], float]  # the share of the run that is done before a step
    clip: float | None
    scaling: str
    warmup: str
    adapts_batch: bool
    reach: Reach = Reach.ELEMENT  # known only after the preflight
    pace: int = 1  # how far the schedule advances in a step

    @classmethod
    def of(cls, config: Config, progress: Callable[[int], float]) -> Self:
        factory = factory_of("optimizer", config.optimizer, built_in=config.optimizer.name in _BUILT_IN)
        if not factory and config.optimizer.name not in _BUILT_IN:
            raise not_one_of("optimizer", config.optimizer.name, (*_BUILT_IN, "custom"))
        return cls(
            config=config,
            optimizer_factory=factory,
            scheduler_factory=factory_of("scheduler", config.scheduler, built_in=False),
            lr=config.lr,
            progress=progress,
            clip=config.clip,
            # An adaptive batch brings its own AdaScale, which is relative to the first batch.
            scaling="none" if config.adaptive_batch else config.lr_scaling,
            warmup="none" if config.warmup_steps else config.warmup,
            adapts_batch=config.adaptive_batch,
        )

    def share_of_rate(self, step: int) -> float:
        """Return the share of the learning rate that `warmup_steps` and the decay leave at a step."""
        step *= self.pace
        if step < self.config.warmup_steps:
            return step / self.config.warmup_steps
        warm = self.progress(self.config.warmup_steps) if self.config.warmup_steps else 0
        return _DECAYS[self.config.decay]((self.progress(step) - warm) / (1 - warm))

    @property
    def is_scheduled(self) -> bool:
        changes = self.config.decay != "none" or self.config.warmup_steps or self.scheduler_factory
        return self.lr != 0 and bool(changes)

    @property
    def needs_norms(self) -> bool:
        return scales_by_norms(self.scaling, self.warmup)

    def build_optimizer(self, model: nn.Module) -> optim.Optimizer:
        """Make the optimizer. Under LENA each tensor is a group, with a rate of its own."""
        if self.optimizer_factory:
            return _users_optimizer(self.optimizer_factory, model, self.lr)
        assert self.lr is not None
        chosen = self.config.optimizer
        parameters = list(named_trainable(model).values())
        groups: Any = [{"params": [p]} for p in parameters] if self.scaling == "lena" else parameters
        if chosen.name == "adamw":
            given: dict[str, Any] = {"betas": chosen.betas and tuple(chosen.betas), "eps": chosen.eps}
            given = {key: value for key, value in given.items() if value is not None}
            return optim.AdamW(groups, self.lr, weight_decay=chosen.weight_decay, **given)
        return optim.SGD(
            groups, self.lr, chosen.momentum, weight_decay=chosen.weight_decay, nesterov=chosen.nesterov
        )

    @property
    def moves_on_zero_gradient(self) -> bool:
        """Whether a gradient of zeros may act differently from none at all."""
        chosen = self.config.optimizer
        return chosen.name != "sgd" or bool(chosen.momentum or chosen.weight_decay)


def _users_optimizer(factory: Factory, model: nn.Module, lr: float | None) -> optim.Optimizer:
    """Call the factory with what its first argument's name asks for, and take the frozen parameters out."""
    named = named_trainable(model)
    by_name: dict[str, Any] = {"params": list(named.values()), "parameters": list(named.values())}
    by_name |= {"named_params": list(named.items()), "named_parameters": list(named.items())}
    first = by_name.get(next(iter(factory.parameters), ""), model)
    wanted = factory.parameters.get("lr")
    if lr is None and wanted and wanted.default is wanted.empty:
        lr = _RATE_IF_REQUIRED
    optimizer = factory(first) if lr is None else factory(first, lr=lr)
    if not isinstance(optimizer, optim.Optimizer):
        raise factory.wrong(optimizer, "one torch.optim.Optimizer")
    for group in optimizer.param_groups:  # one that becomes empty stays: a scheduler counts on its place
        group["params"] = [parameter for parameter in group["params"] if parameter.requires_grad]
        group.pop("param_names", None)
        if group.get("lr") is None:
            raise BadInput(f"{factory} chooses its own rate, which no schedule could check. Have it take lr.")
    return optimizer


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
            scale = scale * min(1.0, self._plan.progress(step) / recipe.config.warmup_share)
        elif recipe.warmup == "adaptive":
            length = recipe.config.warmup_share * self._plan.nominal_steps * count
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
