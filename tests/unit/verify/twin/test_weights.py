"""Which weights are synced for a step, and which of their hashes the ranks must share."""

import pytest
import torch
from torch import nn

from bench.probe.hooks import Unwatchable, listening
from bench.probe.models import Model, Models
from bench.probe.shards import GradientHooks, shards_of
from bench.system.tensors import fingerprint
from bench.verify.evidence.twin import RankUpdate
from bench.verify.twin.replica import ReplicaHashes
from bench.verify.twin.weights import LOOSE, StepWeights, Use


@pytest.fixture
def synced():
    return []


@pytest.fixture
def weights(synced):
    models = Models()
    with listening(models):
        yield StepWeights(models, GradientHooks(print), lambda model, _, use: synced.append((model, use)))


def test_all_that_an_optimizer_holds_is_synced_with_the_first_model_that_trains(weights, synced):
    body, table, temperature = nn.Linear(1, 1), nn.Embedding(1, 1), torch.ones(1, requires_grad=True)
    optimizer = torch.optim.SGD([body.weight, table.weight, temperature])
    for use in (Use.EVALUATION, Use.TRAINING, Use.TRAINING):
        weights.sync_for_call(body, use)
    assert synced == [
        *(("Linear", Use.EVALUATION), ("Linear", Use.TRAINING)),
        *(("Embedding", Use.UNCALLED), (LOOSE, Use.TRAINING)),
    ]
    assert list(weights.optimized(optimizer)) == ["Linear:weight", "Embedding:weight", f"{LOOSE}parameter 0"]
    assert not weights.have_changed()
    table.weight.data += 1
    assert weights.have_changed()


def test_a_master_copy_is_known_by_its_values(weights):
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2, bias=False)).bfloat16()
    optimizer = torch.optim.SGD([layer.weight.detach().float().requires_grad_() for layer in model[::-1]])
    weights.sync_for_call(model, Use.TRAINING)
    assert [weights.masters[f"Sequential:{n}.weight"] for n in (1, 0)] == list(weights.optimized(optimizer))


def test_a_tensor_that_trains_and_cannot_be_read_is_not_passed_over(weights):
    class Odd(torch.Tensor):
        pass

    odd = torch.ones(2).as_subclass(Odd).requires_grad_()
    odd.grad = torch.ones(2)
    optimizer = torch.optim.SGD([odd])
    with pytest.raises(Unwatchable, match="holds a Odd"):
        weights.optimized(optimizer)


def test_only_what_trains_must_be_equal_and_only_what_was_used_may_explain_a_gradient():
    names = "student", "teacher", "average", "evaluated"
    job = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in names})
    job["student"].register_buffer("rate", torch.zeros(1))
    shards, replica, update = shards_of(Model("", job)), ReplicaHashes(), RankUpdate()
    replica.on_sync(shards, dict.fromkeys(shards, 0), is_evaluation=False)
    job["student"].rate += 1  # as DDP's broadcast does
    replica.on_first_call(job["student"])
    replica.on_first_call(job["teacher"])
    replica.on_pass_end()
    replica.on_first_call(job["evaluated"])
    replica.fill_in(update, held={id(job["student"].weight)}, reached=())
    assert (list(update.evidence.weights), list(update.frozen)) == (["student.weight"], ["teacher.weight"])
    assert update.evidence.buffers == {"student.rate": fingerprint(torch.ones(1))}
