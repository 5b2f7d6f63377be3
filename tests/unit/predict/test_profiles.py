"""The layers of the models that `predict` knows or counts."""

import json

import torch
from torch import nn

from bench.harness.workloads.layers import counted_timeline
from bench.predict.profiles import KNOWN_MODELS, known_profile
from bench.studies.publish.layers import NAMES, layers_of


def test_the_known_models_are_torchvisions():
    assert json.loads(KNOWN_MODELS.read_bytes()) == {name: layers_of(name) for name in NAMES}
    # torchvision's documentation gives their parameters, and their multiplications in billions.
    for name, (parameters, billions) in {
        "resnet50": (25_557_032, 4.09),
        "vgg16": (138_357_544, 15.47),
    }.items():
        profile = known_profile(name)
        assert (profile.gradient_bytes, round(profile.forward / 2e9, 2)) == (4 * parameters, billions)


def test_layers_are_counted_in_the_order_of_their_use():
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.late = nn.Embedding(100, 8), nn.Linear(4, 8, bias=False)
            self.early, self.unused = nn.Linear(8, 4, bias=False), nn.Parameter(torch.zeros(3))

        def forward(self, ids):
            return self.late(self.early(self.tokens(ids).to(self.late.weight.dtype))) @ self.tokens.weight.T

    layers = sorted(counted_timeline(Tied(), [5]).layers, key=lambda layer: layer.turn)
    found = [(layer.name.partition(".")[0], layer.forward) for layer in layers]
    assert found == [("late", 2 * 5 * (32 + 800)), ("early", 2 * 5 * 32), ("tokens", 0), ("unused", 0)]
