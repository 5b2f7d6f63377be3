"""The model that waits in place of computing."""

import torch

from bench.harness.workloads.paced import PacedModel
from bench.records.timeline import Layer, Timeline


def test_blocks_change_neither_a_paced_models_names_nor_its_gradients():
    names = ["stem.weight", "layers.0.weight", "layers.0.bias", "layers.1.weight"]
    timeline = Timeline(1, tuple(Layer(name, (3,), turn=3 - place) for place, name in enumerate(names)))
    models = [PacedModel(timeline, torch.float32, in_blocks) for in_blocks in (False, True)]
    for model in models:
        torch.manual_seed(0)
        model(torch.zeros(1)).backward()
    whole, in_blocks = ([(name, p.grad.tolist()) for name, p in model.named_parameters()] for model in models)
    assert whole == in_blocks
    assert [len(model.blocks) for model in models] == [0, 2]
