"""How a gradient becomes an update: the optimizer, its clipping and its learning rate."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

from torch import Tensor, optim

from bench.config.schema import Config, OptimizerConfig
from bench.errors import not_one_of

_FINAL_SHARE = 0.01  # of the rate, under exponential decay
_DECAYS: dict[str, Callable[[float], float]] = {
    "none": lambda progress: 1.0,
    "exponential": lambda progress: _FINAL_SHARE**progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
}


@dataclass(frozen=True)
class Recipe:
    optimizer: OptimizerConfig
    lr: float
    decay: str
    total_steps: int
    clip: float | None

    @classmethod
    def of(cls, config: Config, total_steps: int) -> Self:
        if config.optimizer.name not in ("sgd", "adamw"):
            raise not_one_of("optimizer", config.optimizer.name, ("sgd", "adamw"))
        return cls(config.optimizer, config.lr, config.decay, total_steps, config.clip)

    def rate(self, step: int) -> float:
        return self.lr * _DECAYS[self.decay](step / self.total_steps)

    def build_optimizer(self, parameters: Iterable[Tensor]) -> optim.Optimizer:
        chosen = self.optimizer
        if chosen.name == "adamw":
            return optim.AdamW(parameters, self.lr, weight_decay=chosen.weight_decay)
        return optim.SGD(
            parameters, self.lr, chosen.momentum, weight_decay=chosen.weight_decay, nesterov=chosen.nesterov
        )

    @property
    def moves_on_zero_gradient(self) -> bool:
        """Whether a gradient of zeros acts differently from none at all."""
        return self.optimizer.name == "adamw" or bool(self.optimizer.momentum or self.optimizer.weight_decay)
