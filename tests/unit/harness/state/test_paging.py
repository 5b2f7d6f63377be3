"""A model whose weights wait on the disk."""

import copy

import torch
from torch import nn

from bench.harness.state.paging import PagedWeights, Spill


def test_a_paged_model_gives_the_plain_gradient_and_keeps_no_weight():
    plain = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2))
    model, weights = copy.deepcopy(plain), Spill(4)
    for index, parameter in enumerate(plain.parameters()):
        weights[index] = parameter
    plain(torch.ones(5, 3)).square().sum().backward()
    with PagedWeights(model, ["0", "2"]).of(weights):
        model(torch.ones(5, 3)).square().sum().backward()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
        assert ours.isnan().all()
