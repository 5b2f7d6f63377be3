"""Backends as users write them: some that change weights behind the update's back, and some with state."""

from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.utils import parameters_to_vector

ODD_STEP = 5  # check=auto does not replay it


class Mean:
    """A correct backend."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = model, optimizer
        self.trainable = [p for p in model.parameters() if p.requires_grad]
        for parameter in model.parameters():
            dist.broadcast(parameter.data, src=0)

    @contextmanager
    def accumulating(self, *, last):
        yield

    def finish_gradients(self):
        for parameter in self.trainable:
            dist.all_reduce(parameter.grad)
            parameter.grad /= dist.get_world_size()


class Meddles(Mean):
    """Rounds the first weight to bfloat16 on all ranks alike, once, at the moment that `where` names."""

    def __init__(self, model, optimizer, where):
        super().__init__(model, optimizer)
        self.where, self.step = where, -1
        model.register_forward_pre_hook(lambda *_: self.reach("forward" if model.training else "test"))
        optimizer.register_step_pre_hook(lambda *_: self.reach("before_update"))
        optimizer.register_step_post_hook(lambda *_: self.reach("after_update"))

    def reach(self, moment):
        if moment == self.where and (self.step == ODD_STEP or moment == "close"):
            weight = next(self.model.parameters())
            if moment == "momentum":
                weight = self.optimizer.state[weight]["momentum_buffer"]
            weight.data.copy_(weight.bfloat16())

    @contextmanager
    def accumulating(self, *, last):
        self.step += 1
        self.reach("accumulating")
        yield

    def finish_gradients(self):
        super().finish_gradients()
        self.reach("exchange")
        self.reach("momentum")

    def close(self):
        self.reach("close")


class Shrinks(nn.Linear):
    """A model that itself writes to its weight, but only from its fifth pass on."""

    passes = 0

    def forward(self, images):
        self.passes += 1
        if self.passes > 4:
            self.weight.data.mul_(0.99)
        return super().forward(images.flatten(1))


def shrinks():
    return Shrinks(784, 10)


def frozen_first():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 16).requires_grad_(False), nn.Linear(16, 10))


class LocalSteps(Mean):
    """Local SGD: each rank trains alone, and a hook of the optimizer averages the weights now and then."""

    def __init__(self, model, optimizer, period=8):
        super().__init__(model, optimizer)
        updates = 0

        def average(*_):
            nonlocal updates
            updates += 1
            if updates % period == 0:
                flat = parameters_to_vector(model.parameters()).detach()
                dist.all_reduce(flat)
                means = (flat / dist.get_world_size()).split([p.numel() for p in model.parameters()])
                for parameter, mean in zip(model.parameters(), means, strict=True):
                    parameter.data.copy_(mean.view_as(parameter))

        optimizer.register_step_post_hook(average)

    def finish_gradients(self):
        pass


class Sparse(Mean):
    """Sends a random tenth of the elements, and keeps the rest for later, in three kinds of place."""

    def __init__(self, model, optimizer):
        super().__init__(model, optimizer)
        self.generator, self.by_parameter = torch.Generator().manual_seed(0), {}
        self.first = torch.zeros_like(self.trainable[0])

    def residual(self, parameter):
        if parameter is self.trainable[0]:
            return self.first
        if parameter.dim() == 1:
            return vars(parameter).setdefault("residual", torch.zeros_like(parameter))
        return self.by_parameter.setdefault(parameter, torch.zeros_like(parameter))

    def finish_gradients(self):
        for parameter in self.trainable:
            owed = self.residual(parameter).add_(parameter.grad)
            parameter.grad = owed * (torch.rand(owed.shape, generator=self.generator) < 0.1)
            owed -= parameter.grad
        super().finish_gradients()


class LowRank:
    """torch's PowerSGD in DDP, whose state is an object of torch's."""

    def __init__(self, model, optimizer):
        self.model, self.optimizer = nn.parallel.DistributedDataParallel(model), optimizer
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
        self.model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)

    @contextmanager
    def accumulating(self, *, last):
        yield

    def finish_gradients(self):
        pass


class Hidden(Mean):
    """Its state is in a running generator, which nothing can save."""

    def __init__(self, model, optimizer):
        super().__init__(model, optimizer)
        self.factors = (1 / step for step in range(1, 10**6))

    def finish_gradients(self):
        super().finish_gradients()
        self.trainable[0].grad *= next(self.factors)


def fading_hook(state, bucket):
    """A hook for DDP that keeps a count in the state that it is given."""
    state["calls"] += 1
    state["url"] = f"https://example.org/{state['calls']}?key={state.get('hub_token')}"
    mean = bucket.buffer().div_(dist.get_world_size() * state["calls"])
    return dist.all_reduce(mean, async_op=True).get_future().then(lambda done: done.value()[0])


class LateViews(Mean):
    """It makes a flat buffer and views of it only in its first step."""

    flat = None

    def finish_gradients(self):
        if self.flat is None:
            self.flat = torch.zeros(4)
            self.parts = list(self.flat.split(2))
        self.flat += 1
        super().finish_gradients()


def normed():
    """Its weights depend on a buffer, which each rank moves in its own way unless it is broadcast."""
    return nn.Sequential(nn.Flatten(), nn.utils.parametrizations.spectral_norm(nn.Linear(784, 10)))
