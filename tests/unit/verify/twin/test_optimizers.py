"""What a check reads off an optimizer."""

import torch
from torch import nn

from bench.probe.models import Model
from bench.probe.shards import shards_of
from bench.verify.twin import optimizers


class Holder(torch.optim.Optimizer):
    def __init__(self, parameters, *inner):
        super().__init__(parameters, {})
        self.inner = {"all": list(inner)}

    def step(self):
        """It is never called."""


def test_an_optimizer_only_delegates_if_others_have_all_its_tensors_in_groups_of_their_own():
    layer = nn.Linear(1, 1)
    weight, bias = (torch.optim.SGD([parameter]) for parameter in layer.parameters())
    assert optimizers.only_delegates(Holder(layer.parameters(), weight, bias))
    assert not optimizers.only_delegates(Holder(layer.parameters(), weight))
    assert not optimizers.only_delegates(Holder(weight.param_groups, weight))
    assert (optimizers.has_own_step(Holder(layer.parameters())), optimizers.has_own_step(bias)) == (
        True,
        False,
    )


def test_the_hashes_of_the_state_tell_which_entry_differs():
    layer = nn.Linear(1, 1, bias=False)
    shards, optimizer = shards_of(Model("", layer)), torch.optim.Adam(layer.parameters())
    assert (optimizers.state_hashes(optimizer, shards), len(optimizer.state)) == ({"weight": {}}, 0)
    assert optimizers.has_no_gradient(optimizer)
    layer(torch.ones(1)).backward()
    assert not optimizers.has_no_gradient(optimizer)
    optimizer.step()
    before = optimizers.state_hashes(optimizer, shards)["weight"]
    optimizer.state[layer.weight]["exp_avg"] *= 2
    after = optimizers.state_hashes(optimizer, shards)["weight"]
    assert [key for key in before if before[key] != after[key]] == ["exp_avg"]
