"""The scale of the loss under float16."""

import math

import torch
from support import engine_of
from torch import nn

from bench.harness.loss_scale import LossScale


def test_the_scale_halves_on_an_overflow_and_doubles_after_2000_steps_without():
    model = nn.Linear(1, 1, bias=False)
    engine, scale = engine_of(model), LossScale(is_enabled=True, is_sharded=False)

    def unscaled(gradient):
        model.weight.grad = torch.full((1, 1), gradient * scale.scale)
        return model.weight.grad.item() if scale.unscale(engine) else None

    assert (unscaled(math.inf), scale.scale) == (None, 2**15)
    assert ({unscaled(3.0) for _ in range(1999)}, scale.scale) == ({3}, 2**15)
    assert (unscaled(3.0), scale.scale, scale.updates) == (3, 2**16, 2000)
