"""How a gradient becomes an update: the optimizer, its clipping and its learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, Self

from torch import nn, optim

from bench.config.factories import Factory, factory_of
from bench.config.schema import Config, OptimizerConfig, scales_by_norms
from bench.errors import BadInput, not_one_of
from bench.system.tensors import named_trainable

_FINAL_SHARE = 0.01  # of the rate, under exponential decay
_DECAYS: dict[str, Callable[[float], float]] = {
    "none": lambda progress: 1.0,
    "linear": lambda progress: max(0.0, 1 - progress),
    "exponential": lambda progress: _FINAL_SHARE**progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}
_BUILT_IN = ("sgd", "adamw")
_RATE_IF_REQUIRED = 1e-3  # torch's default


class Reach(IntEnum):
    """What an optimizer reads in order to update one element."""

    ELEMENT = 0
    TENSOR = 1  # as Adafactor, LAMB and Muon do
    MODEL = 2


@dataclass(frozen=True)
class Recipe:
    """The config's keys for the update, resolved."""

    optimizer: OptimizerConfig
    optimizer_factory: Factory | None
    scheduler_factory: Factory | None
    lr: float | None
    decay: str
    progress: Callable[[int], float]  # the share of the run that is done before a step
    clip: float | None
    scaling: str
    warmup: str
    warmup_share: float
    warmup_steps: int
    adapts_batch: bool
    reach: Reach = Reach.ELEMENT  # known only after the preflight
    pace: int = 1  # how far the schedule advances in a step

    @classmethod
    def of(cls, config: Config, progress: Callable[[int], float]) -> Self:
        factory = factory_of("optimizer", config.optimizer, built_in=config.optimizer.name in _BUILT_IN)
        if not factory and config.optimizer.name not in _BUILT_IN:
            raise not_one_of("optimizer", config.optimizer.name, (*_BUILT_IN, "custom"))
        return cls(
            optimizer=config.optimizer,
            optimizer_factory=factory,
            scheduler_factory=factory_of("scheduler", config.scheduler, built_in=False),
            lr=config.lr,
            decay=config.decay,
            progress=progress,
            clip=config.clip,
            # An adaptive batch brings its own AdaScale, which is relative to the first batch.
            scaling="none" if config.adaptive_batch else config.lr_scaling,
            warmup="none" if config.warmup_steps else config.warmup,
            warmup_share=config.warmup_share,
            warmup_steps=config.warmup_steps,
            adapts_batch=config.adaptive_batch,
        )

    def share_of_rate(self, step: int) -> float:
        """Return the share of the learning rate that `warmup_steps` and the decay leave at a step."""
        step *= self.pace
        if step < self.warmup_steps:
            return step / self.warmup_steps
        warm = self.progress(self.warmup_steps) if self.warmup_steps else 0
        return _DECAYS[self.decay]((self.progress(step) - warm) / (1 - warm))

    @property
    def is_scheduled(self) -> bool:
        return self.lr != 0 and bool(self.decay != "none" or self.warmup_steps or self.scheduler_factory)

    @property
    def needs_norms(self) -> bool:
        return scales_by_norms(self.scaling, self.warmup)

    def build_optimizer(self, model: nn.Module) -> optim.Optimizer:
        """Make the optimizer. Under LENA each tensor is a group, with a rate of its own."""
        if self.optimizer_factory:
            return _users_optimizer(self.optimizer_factory, model, self.lr)
        assert self.lr is not None
        chosen = self.optimizer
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
        return self.optimizer.name != "sgd" or bool(self.optimizer.momentum or self.optimizer.weight_decay)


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
