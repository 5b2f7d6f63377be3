"""Models that use their weights in ways that a crossed barrier must follow, or be kept for."""

from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn
from torch.nn import functional as F


class Roundabout(nn.Module):
    """Made last to first. Weights are tied, used outside their layers, in lists, and by only some ranks."""

    def __init__(self):
        super().__init__()
        self.head, self.never = nn.Linear(32, 10), nn.Linear(32, 32)
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.attention = nn.MultiheadAttention(32, 2, dropout=0.1, batch_first=True)
        self.recurrent, self.norm = nn.GRU(32, 32, batch_first=True), nn.BatchNorm1d(32)
        self.embed, self.token = nn.Linear(196, 32), nn.Parameter(torch.randn(1, 1, 32))
        self.embed.afterwards = nn.Parameter(torch.ones(10))

    def forward(self, x):
        x = self.embed(x.view(-1, 4, 196).to(self.head.weight.dtype))
        x = self.recurrent(torch.cat([self.token.expand(len(x), -1, -1), x], 1))[0]
        x = self.norm(self.attention(x, x, x)[0].mean(1))
        x = x + self.experts[int(torch.randint(3, ()))](x)
        return self.head(x) * self.embed.afterwards + F.linear(x, self.embed.weight.T)[:, :10]


class OwnLayer(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.matrix = nn.Parameter(torch.randn(inputs, outputs) / inputs**0.5)

    def forward(self, x):
        return x.flatten(1) @ self.matrix


def own_layers():
    return nn.Sequential(OwnLayer(784, 32), nn.Tanh(), OwnLayer(32, 10))


class _Around(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = OwnLayer(784, 10), nn.Linear(10, 10)


class Viewing(_Around):
    """From that pass on, it first reads a weight through a view."""

    def __init__(self, after=0):
        super().__init__()
        self.view, self.left = self.first.matrix.detach()[0], after

    def forward(self, x):
        self.left -= 1
        shift = 0 if self.left >= 0 else self.view.sum()
        return self.last(self.first(x + shift))


class Taught(_Around):
    def forward(self, x):
        x, teacher = self.first(x), {"weight": torch.eye(10), "bias": torch.zeros(10)}
        return torch.func.functional_call(self.last, teacher, x) + self.last(x)


class Threaded(_Around):
    def forward(self, x):
        with ThreadPoolExecutor(1) as pool:
            return self.last(pool.submit(self.first, x).result())


class Tangent(_Around):
    def forward(self, x):
        x = self.first(x)
        return sum(torch.func.jvp(self.last, (x,), (torch.ones_like(x),)))


class SelfTaught(nn.Module):
    """In eval(), torch takes a fused path through the layer, unless a weight is of a subclass."""

    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(28, 2, 32, batch_first=True)

    def forward(self, x):
        was_training = self.training
        with torch.no_grad():
            clean = self.layer.eval()(x[:, 0])
        return (self.layer.train(was_training)(x[:, 0]) * clean).mean(1)[:, :10]


class Special(nn.Parameter):
    pass


def subclassed():
    model = own_layers()
    model[2].matrix = Special(model[2].matrix.data)
    return model


def self_compiled():
    return nn.Sequential(OwnLayer(784, 32), torch.compile(OwnLayer(32, 10), backend="eager"))


def hooked_optimizer(params):
    optimizer = torch.optim.SGD(params, lr=0.01)
    optimizer.register_step_post_hook(lambda *_: None)
    return optimizer


class Foreach(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            used = [p for p in group["params"] if p.grad is not None]
            torch._foreach_add_(used, [p.grad for p in used], alpha=-group["lr"])
