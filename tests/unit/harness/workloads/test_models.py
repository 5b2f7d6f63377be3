"""The built-in models, and torchvision's."""

import functools

import pytest
import torch
from torch import nn

from bench.config.hydra_config import compose
from bench.harness.workloads.models import MODELS, architecture_of, find_blocks


@pytest.mark.parametrize(("shape", "classes"), [((1, 28, 28), 10), ((3, 32, 32), 100)])
@pytest.mark.parametrize("name", MODELS)
def test_every_model_fits_every_data_set_and_is_as_it_declares(name, shape, classes):
    with torch.device("meta"):
        model = MODELS[name].build(shape, classes).eval()
        assert model(torch.empty(2, *shape)).shape == (2, classes)
    assert MODELS[name].batch_norm == bool(list(model.buffers()))


@pytest.mark.parametrize("name", ["alexnet", "googlenet", "inception_v3", "vit_b_32"])
def test_torchvision_models_with_demands_take_small_grey_images(name):
    with torch.device("meta"):
        model = architecture_of(compose([f"model={name}"]).model).build((1, 28, 28), 7)
        assert model(torch.zeros(2, 1, 28, 28)).shape == (2, 7)


def test_blocks_are_the_outermost_listed_modules_that_share_no_parameter():
    linear = functools.partial(nn.Linear, 2, 2)
    stages = nn.ModuleList(
        [nn.ModuleList([linear()]), nn.Sequential(linear(), linear()), nn.ReLU(), linear()]
    )
    model = nn.ModuleDict({"stages": stages, "head": linear()})
    model.head.weight = stages[3].weight
    assert find_blocks(model) == ("stages.0.0", "stages.1")


def test_resnet20_has_the_papers_layers():
    """Section 4.2: 1 + 2n layers on 32 pixels with 16 filters, 2n on 16 with 32, and 2n on 8 with 64."""
    model, seen = MODELS["resnet20"].build((3, 32, 32), 10), []
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d):
            layer.register_forward_hook(lambda _, __, output: seen.append(output.shape[1:3]))
    model(torch.zeros(2, 3, 32, 32))
    assert seen == [(16, 32)] * 7 + [(32, 16)] * 6 + [(64, 8)] * 6
    weights = 9 * (3 * 16 + 6 * 16**2 + 16 * 32 + 5 * 32**2 + 32 * 64 + 5 * 64**2)
    assert sum(p.numel() for p in model.parameters()) == weights + 2 * (7 * 16 + 6 * 32 + 6 * 64) + 650


def test_the_users_own_resnet20_is_not_taken_for_ours():
    config = compose(["model=resnet20", "model.factory=meddling:normed"])
    assert architecture_of(config.model).from_factory
