"""How a gradient becomes an update: the optimizer, its clipping and its learning rate."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from torch import nn, optim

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
    progress: Callable[[int], float]
    clip: float | None
    scaling: str
    warmup: str
    warmup_share: float
    adapts_batch: bool

    @classmethod
    def of(cls, config: Config, progress: Callable[[int], float]) -> Self:
        if config.optimizer.name not in ("sgd", "adamw"):
            raise not_one_of("optimizer", config.optimizer.name, ("sgd", "adamw"))
        return cls(
            optimizer=config.optimizer,
            lr=config.lr,
            decay=config.decay,
            progress=progress,
            clip=config.clip,
            # An adaptive batch brings its own AdaScale, which is relative to the first batch.
            scaling="none" if config.adaptive_batch else config.lr_scaling,
            warmup=config.warmup,
            warmup_share=config.warmup_share,
            adapts_batch=config.adaptive_batch,
        )

    def rate(self, step: int) -> float:
        """Before scaling and warm-up."""
        return self.lr * _DECAYS[self.decay](self.progress(step))

    @property
    def needs_norms(self) -> bool:
        return self.scaling in ("adascale", "lena") or (self.scaling, self.warmup) == ("linear", "adaptive")

    def build_optimizer(self, model: nn.Module) -> optim.Optimizer:
        """Under LENA each tensor is a group, with a rate of its own."""
        chosen, parameters = self.optimizer, [p for p in model.parameters() if p.requires_grad]
        groups: Any = [{"params": [p]} for p in parameters] if self.scaling == "lena" else parameters
        if chosen.name == "adamw":
            return optim.AdamW(groups, self.lr, weight_decay=chosen.weight_decay)
        return optim.SGD(
            groups, self.lr, chosen.momentum, weight_decay=chosen.weight_decay, nesterov=chosen.nesterov
        )

    @property
    def moves_on_zero_gradient(self) -> bool:
        """Whether a gradient of zeros acts differently from none at all."""
        return self.optimizer.name == "adamw" or bool(self.optimizer.momentum or self.optimizer.weight_decay)
