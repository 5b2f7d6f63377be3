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
