"""The loop, the verifier and the checkpoints need nothing but the Engine protocol."""

import dataclasses
import os
import signal
from contextlib import contextmanager, nullcontext

import pytest
import torch
import torch.distributed as dist
from support import when_rank_reaches

from bench.backends.registry import backend_for
from bench.config.compose import compose
from bench.launch.prepare import prepare
from bench.launch.run import execute

LINE = (
    "optimizer=adamw clip=0.5 accumulate=2 batch_size=8 steps=6 lr_scaling=adascale dataset.test_samples=20"
)


class Partitioned:
    """As in ZeRO, one rank keeps a tensor's gradient and optimizer state. `p.grad` never holds a mean."""

    def __init__(self, model, make_optimizer, options):
        self.model, self.named = model, dict(model.named_parameters())
        self.owners = {name: index % options.world_size for index, name in enumerate(self.named)}
        self.divisor = options.world_size if options.average else 1
        for parameter in self.named.values():
            dist.broadcast(parameter.detach(), 0)
        self.masters = {
            n: p.detach().clone() for n, p in self.named.items() if self.owners[n] == dist.get_rank()
        }
        self.optimizer = make_optimizer(list(self.masters.values()))

    def accumulating(self, *, last):
        return nullcontext()

    def backward(self, loss):
        loss.backward()

    def finish_gradients(self):
        for name, parameter in self.named.items():
            dist.reduce(parameter.grad, self.owners[name])
            if name in self.masters:
                self.masters[name].grad = parameter.grad / self.divisor
            parameter.grad = None

    def step(self, rates, clip):
        norm = torch.nn.utils.get_total_norm(list(self.full_gradients().values()))
        torch.nn.utils.clip_grads_with_norm_(list(self.masters.values()), clip, norm)
        (self.optimizer.param_groups[0]["lr"],) = rates
        self.optimizer.step()
        self.zero_grad()
        for name, weight in self.gathered(lambda master: master.detach()).items():
            self.named[name].detach().copy_(weight)

    def zero_grad(self):
        self.optimizer.zero_grad()

    def learning_rates(self):
        return [self.optimizer.param_groups[0]["lr"]]

    def register_gradient_hook(self, name, hook):
        return self.named[name].register_hook(hook)

    def gathered(self, read):
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, {name: read(master) for name, master in self.masters.items()})
        return {name: parts[owner][name] for name, owner in self.owners.items()}

    def full_parameters(self):
        return self.named

    def full_gradients(self):
        return self.gathered(lambda master: master.grad)

    def full_optimizer_state(self):
        return self.gathered(lambda master: self.optimizer.state.get(master, {}))

    def full_model(self):
        return self.model

    def load_full_state(self, parameters, optimizer_state):
        for name, parameter in self.named.items():
            parameter.detach().copy_(parameters[name])
        for name, master in self.masters.items():
            master.copy_(parameters[name])
            self.optimizer.state[master] = {
                key: value.clone() for key, value in optimizer_state[name].items()
            }

    def residuals(self):
        return ()

    def exchange_state(self):
        return {}


@contextmanager
def partitioned(*arguments):
    yield Partitioned(*arguments)


def outcome(record):
    return record.error, record.verdict, record.weights_sha256, record.test_accuracy


def test_an_engine_without_whole_gradients_trains_and_is_verified_like_ddp(train):
    assert outcome(train(LINE, engine=partitioned).record) == outcome(ddp := train(LINE).record)
    assert ddp.verdict == "identical"


def test_its_mistake_is_named(train):
    finding = train(f"{LINE} fault=sum_not_mean", engine=partitioned).record.finding
    assert (finding.cause, finding.step, finding.figures) == (
        "gradient_scale",
        0,
        pytest.approx({"factor": 2}),
    )


@pytest.mark.parametrize(("before", "after"), [({"engine": partitioned}, {}), ({}, {"engine": partitioned})])
def test_a_checkpoint_resumes_on_another_engine(train, before, after):
    kill = when_rank_reaches(0, 5, lambda: os.kill(os.getpid(), signal.SIGKILL))
    cut = train(f"{LINE} checkpoint_every=4", inject=kill, **before)
    record = execute(dataclasses.replace(prepare(compose(LINE.split())), **after), cut.folder, resume=True)
    assert record.resumed[0].step == 4
    assert outcome(record) == outcome(train(LINE).record)


def test_an_engine_may_replace_the_parameters_of_a_users_model(train):
    """As `fully_shard` does."""
    line = "model=custom model.factory=theirs:Awkward dataset=custom dataset.factory=theirs:Noisy"
    line += " batch_size=4 steps=4"

    def replacing(model, *arguments):
        new = {id(p): torch.nn.Parameter(p.detach().clone(), p.requires_grad) for p in model.parameters()}
        for module in model.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, new[id(parameter)])
        return backend_for(compose(), ()).engine(model, *arguments)

    assert outcome(train(line, engine=replacing).record) == outcome(ddp := train(line).record)
    assert ddp.verdict == "identical"
