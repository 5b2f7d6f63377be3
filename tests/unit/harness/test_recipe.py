"""The warm-up and the decay of the learning rate."""

import pytest
import torch
from torch import optim

from bench.config.hydra_config import compose
from bench.harness.recipe import Recipe


@pytest.mark.parametrize(
    ("decay", "name"), [("linear", "linear"), ("cosine", "cosine"), ("none", "constant_with_warmup")]
)
def test_warm_up_in_steps_and_the_decay_after_it_are_those_of_transformers(decay, name):
    def theirs():
        from transformers.optimization import get_scheduler

        return list(map(get_scheduler(name, optim.SGD([torch.ones(1)]), 7, 50).lr_lambdas[0], range(50)))

    recipe = Recipe.of(compose([f"decay={decay}", "warmup_steps=7"]), lambda step: step / 50)
    assert list(map(recipe.share_of_rate, range(50))) == pytest.approx(theirs())
