"""A user's own code, right and wrong."""

from __future__ import annotations

import random
from contextlib import nullcontext

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

PASSES = 0  # for a model in another module


class Awkward(nn.Module):
    """It counts its calls, draws from numpy, returns its own loss, and has a parameter without an axis."""

    def __init__(self, width=4):
        super().__init__()
        self.calls, self.scale = 0, nn.Parameter(torch.tensor(1.0))
        self.first, self.odd, self.last = nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, 1)

    def forward(self, x, y):
        self.calls += 1
        hidden = self.first(x) * self.scale * np.random.uniform(0.9, 1.1)
        return {"loss": (self.last(self.odd(hidden) if self.calls % 2 else hidden) - y).square().mean()}


class Stack(nn.Module):
    """Blocks, partly frozen and under activation checkpoints, between two layers that share a weight."""

    def __init__(self, width=15, depth=3, skip=0.0, skip_from=0, counts=True):
        super().__init__()
        self.calls, self.counts, self.skip, self.skip_from = 0, counts, skip, skip_from
        self.stem, self.first, self.last = (
            nn.Linear(784, width),
            nn.Linear(width, width),
            nn.Linear(width, width),
        )
        self.last.weight = self.first.weight
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width).requires_grad_(False), nn.Linear(width, width), nn.Tanh())
            for _ in range(depth)
        )

    def forward(self, x):
        self.calls += self.training and self.counts
        x = self.first(self.stem(x.flatten(1))) * (1 + self.calls / 50)
        for number, block in enumerate(self.blocks):
            if number == 2:
                x = x + checkpoint(block, x, use_reentrant=False)
            elif not (
                number and self.training and self.calls >= self.skip_from and torch.rand(()) < self.skip
            ):
                x = x + block(x)
        return self.last(x)[:, :10]


class Attending(nn.Module):
    """A block's input is used four times, and the key's bias has a true gradient of zero."""

    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.norm = *(nn.Linear(28, 28) for _ in range(3)), nn.LayerNorm(28)

    def forward(self, x):
        return self.norm(x + (self.query(x) @ self.key(x).mT / 5).softmax(-1) @ self.value(x))


def attention():
    return nn.Sequential(
        nn.Flatten(1, 2), nn.Linear(28, 28), Attending(), Attending(), nn.Flatten(), linear()[1]
    )


class Recurrent(nn.Module):
    """Only its test reads a layer's weight from outside."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.LSTM(28, 8, batch_first=True), nn.Linear(8, 10)])

    def forward(self, x):
        self.last_used = [self.layers[1].weight]
        hidden = self.layers[0](x[:, 0])[0][:, -1]
        return self.layers[1](hidden) if self.training else hidden @ self.layers[1].weight.T


class Balanced(nn.Module):
    """Dropout, and a term that couples the samples and is there only in training."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(784, 10)

    def forward(self, x):
        scores = self.layer(nn.functional.dropout(x.flatten(1), 0.1, self.training))
        return scores - scores.mean(0) if self.training else scores


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        return {"x": np.full(3, index / 40 + random.gauss(0, 0.1)), "y": torch.rand(1), "name": str(index)}


def linear(inputs=784):
    return nn.Sequential(nn.Flatten(), nn.Linear(inputs, 10))


def deep(width, depth):
    blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
    return nn.Sequential(nn.Flatten(), nn.Linear(784, width), *blocks, nn.Linear(width, 10))


def pretrained(path):
    model = deep(1024, 4)
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return model


def two_groups(model, lr=0.01):
    matrices, others = ([p for p in model.parameters() if (p.dim() > 1) == kind] for kind in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0, "lr": 2 * lr}], lr)


def frozen_first(model):
    frozen, others = ([p for p in model.parameters() if p.requires_grad == kind] for kind in (False, True))
    return torch.optim.SGD([{"params": frozen}, {"params": others}], 0.1)


def halving_the_second(name, optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda _: 1, lambda step: 0.5**step])


class CountsInGroups(torch.optim.SGD):
    def __init__(self, params, **settings):
        super().__init__([{"params": params, "count": 1}], **settings)

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                p.grad /= group["count"]
        super().step()


class Lookahead(torch.optim.SGD):
    """Every `k` steps it goes half the way back. It counts them in its groups."""

    def __init__(self, params, lr, k=50):
        super().__init__([{"params": params, "count": 0, "k": k}], lr)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                slow = self.state[p].setdefault("slow", p.clone())
                p.sub_(p.grad, alpha=group["lr"])
                if group["count"] % group["k"] == 0:
                    p.copy_(slow.lerp_(p, 0.5))


def only_the_head(model):
    return torch.optim.SGD(model.fc2.parameters())


class Signs(torch.optim.Optimizer):
    """It counts its steps in a plain number, in its state or, if `forgetful`, beside it."""

    def __init__(self, params, lr, forgetful=False):
        super().__init__(params, {"lr": lr})
        self.forgetful, self.steps = forgetful, 0

    @torch.no_grad()
    def step(self):
        self.steps += 1
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                self.state[p]["count"] = self.state[p].get("count", 0) + 1
                p.sub_(
                    p.grad.sign(),
                    alpha=group["lr"] / (self.steps if self.forgetful else self.state[p]["count"]),
                )


class Normalised(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_([p for group in self.param_groups for p in group["params"]], 0.1)
        super().step()


def steep(steepness=300):
    """A loss whose float16 gradient overflows until the scale is well below its first."""
    return lambda scores, labels: steepness * nn.functional.cross_entropy(scores, labels)


def line():
    inputs = torch.linspace(-1, 1, 64)[:, None]
    return torch.utils.data.TensorDataset(inputs, 3 * inputs + 1)


def pictures():
    return [(torch.rand(3, 16, 16), n % 2) for n in range(16)]


def raises():
    raise KeyError("no such size")


def nothing(*_):
    pass


def loader():
    return torch.utils.data.DataLoader(line())


def mean_hook(state: dict, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    bucket.buffer().div_(state["divisor"] if state else dist.get_world_size())
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


class Tutorial:
    """It sends no buffers, and cannot cope with a gradient that is None."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer
        for parameter in model.parameters():
            dist.broadcast(parameter.data, 0)

    def accumulating(self, *, last):
        return nullcontext()

    def finish_gradients(self):
        for parameter in (p for p in self.model.parameters() if p.requires_grad):
            dist.all_reduce(parameter.grad.div_(dist.get_world_size()))
