"""The tensors of a model that is not sharded. tests/integration/probe/test_shards.py has FSDP's."""

import torch
from torch import nn

from bench.probe.hooks import listening
from bench.probe.models import Model
from bench.probe.shards import GradientHooks, Piece, assemble, shards_of


def test_a_tied_tensor_has_one_name_and_only_what_is_saved_and_not_trained_is_state():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2, affine=False))
    model[1].weight = model[0].weight
    model[0].bias.requires_grad_(False)
    model.register_buffer("codebook", torch.ones(1))
    model.register_buffer("cache", torch.ones(1), persistent=False)
    shards = shards_of(Model("", model))
    assert [name for name, shard in shards.items() if not shard.is_buffer] == ["0.weight", "0.bias"]
    assert [name for name, shard in shards.items() if shard.is_state] == ["codebook", "0.bias"]


def test_pieces_are_joined_by_their_places():
    pieces = [Piece((2, 3), 4, torch.tensor([4, 5])), Piece((2, 3), 0, torch.arange(4))]
    assert assemble(pieces).tolist() == [[0, 1, 2], [3, 4, 5]]


def test_each_pass_gives_its_own_gradient_and_autograd_grad_gives_none():
    layer, seen = nn.Linear(1, 1, bias=False), []
    model, hooks = (
        Model("net", layer),
        GradientHooks(lambda name, gradient: seen.append((name, float(gradient)))),
    )
    hooks.add(shards_of(model), model.modules())
    with listening(hooks):
        layer(torch.tensor([2.0])).backward()
        torch.autograd.grad(layer(torch.tensor([5.0])), layer.weight)
        layer(torch.tensor([3.0])).backward()
        hooks.remove()
        layer(torch.tensor([7.0])).backward()
    assert seen == [("net:weight", 2), ("net:weight", 3)]
