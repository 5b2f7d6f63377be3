"""The decay of the learning rate, against torch's schedulers."""

import pytest
import torch

from bench.config.hydra_config import compose
from bench.harness.recipe import Recipe


@pytest.mark.parametrize(
    ("decay", "scheduler"),
    [
        ("step", lambda optimizer: torch.optim.lr_scheduler.MultiStepLR(optimizer, [25, 38])),
        ("cosine", lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 50)),
        (
            "exponential",
            lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.01 ** (1 / 50)),
        ),
    ],
)
def test_decay_follows_torchs_scheduler(decay, scheduler):
    recipe = Recipe.of(compose([f"decay={decay}", "lr=0.3"]), lambda step: step / 50)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    theirs = scheduler(optimizer)
    for step in range(50):
        assert 0.3 * recipe.share_of_rate(step) == pytest.approx(theirs.get_last_lr()[0])
        optimizer.step()
        theirs.step()
