"""A model whose weights wait on the disk."""

import copy

import pytest
import torch
from torch import nn

from bench.harness.model_copy import PagedWeights, Spill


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


@pytest.mark.parametrize(
    "tensor", [torch.arange(6).view(2, 3).T, torch.tensor(1.5, dtype=torch.bfloat16), torch.zeros(0, 3)]
)
def test_a_spill_gives_back_the_latest_value_of_any_dense_tensor(tensor):
    spill = Spill(2)
    spill[1] = torch.zeros_like(tensor)
    spill[1] = tensor
    nothing, read = spill
    assert (nothing, read.dtype, torch.equal(read, tensor)) == (None, tensor.dtype, True)
