"""How a loss was made is read from its graph."""

import pytest
import torch
from torch.nn.functional import mse_loss

from bench.probe.hooks import BackwardPass
from bench.verify.losses import describe_loss


@pytest.mark.parametrize(
    ("make", "constants", "is_mean"),
    [
        (lambda x: x.mean() * 3 / 4, (0.25, 3), True),
        (lambda x: -mse_loss(x, 2 * x) / 2, (0.5,), True),
        (lambda x: x.sum() / 8, (0.125,), False),
        (lambda x: x.mean() + x.norm(), (), True),
        (lambda x: x.mean() + x.square().mean(), (), False),
        (lambda x: (x * torch.tensor([0.1, 0.9])).mean(), (), False),
    ],
)
def test_the_constants_and_the_mean_at_the_end_of_a_loss_are_found(make, constants, is_mean):
    loss = make(torch.ones(2, requires_grad=True))
    described = describe_loss(BackwardPass([loss], [torch.ones(())], None))
    assert (described.by_script, described.is_mean, described.value) == (constants, is_mean, loss.item())


def test_a_loss_for_which_the_script_brings_a_gradient_is_not_described():
    loss = torch.ones(2, requires_grad=True).mean()
    described = describe_loss(BackwardPass([loss], [torch.tensor(0.5)], None))
    assert (described.is_mean, described.value) == (False, None)
