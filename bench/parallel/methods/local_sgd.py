"""Local SGD (Stich, 2019), and with an outer rate and momentum, DiLoCo (Douillard et al., 2023).

Each rank makes `period` updates by itself, with an optimizer whose state stays its own. Then the ranks
average how far their weights have moved. An outer SGD with Nesterov's momentum takes that mean for a
gradient, and applies it to the weights with which the period began. At a rate of 1 and without momentum, this
leaves the mean of the ranks' weights.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer


class LocalSgd:
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        period: int = 16,
        outer_lr: float = 1.0,
        outer_momentum: float = 0.0,
    ) -> None:
        self.model, self.optimizer = model, optimizer
        self.period, self.outer_lr, self.outer_momentum = period, outer_lr, outer_momentum
        self.parameters = [p for p in model.parameters() if p.requires_grad]
        self.updates = 0  # in this period
        self.start: Tensor | None = None  # the weights with which it began
        self.momentum = torch.zeros_like(self.weights())
        for parameter in model.parameters():
            dist.broadcast(parameter.detach(), src=0)
        optimizer.register_step_post_hook(self.after_update)

    def weights(self) -> Tensor:
        return torch.cat([parameter.detach().flatten() for parameter in self.parameters])

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        self.begin_period()
        return nullcontext()

    def finish_gradients(self) -> None:
        self.begin_period()  # on a rank that had no micro-batch. Each rank keeps its own gradient

    def begin_period(self) -> None:
        if self.start is None:
            self.start = self.weights()

    @torch.no_grad()
    def after_update(self, *_: object) -> None:
        if self.start is None:  # a step without a pass, by which a library sets the optimizer's state up
            return
        self.updates += 1
        if self.updates < self.period:
            return
        change = self.start - self.weights()
        dist.all_reduce(change)
        change /= dist.get_world_size()
        self.momentum = self.outer_momentum * self.momentum + change
        weights = self.start - self.outer_lr * (change + self.outer_momentum * self.momentum)
        pieces = weights.split([parameter.numel() for parameter in self.parameters])
        for parameter, piece in zip(self.parameters, pieces, strict=True):
            parameter.copy_(piece.view(parameter.shape))
        self.updates, self.start = 0, None

    def state_dict(self) -> dict[str, Any]:
        return {"updates": self.updates, "start": self.start, "momentum": self.momentum}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates, self.momentum = state["updates"], state["momentum"].to(self.momentum)
        self.start = None if state["start"] is None else state["start"].to(self.momentum)
