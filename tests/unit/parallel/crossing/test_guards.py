"""A guard runs before a parameter's value is first read, and only then."""

import torch
from torch import nn

from bench.parallel.crossing import guards
from bench.parallel.crossing.aside import run_aside


def test_an_operation_sees_what_the_guard_wrote_and_a_look_at_the_shape_does_not_set_it_off():
    weight, calls = nn.Parameter(torch.ones(3)), []
    guards.guard([weight], lambda _: calls.append(run_aside(lambda: weight.data.mul_(2))), {})
    assert (weight.shape, weight.numel(), calls) == ((3,), 3, [])
    assert torch.cat([weight, weight]).tolist() == [2] * 6
    assert (weight.sum().item(), len(calls), type(weight)) == (6, 1, nn.Parameter)


def test_a_released_parameter_is_read_as_it_is():
    weight = nn.Parameter(torch.ones(3))
    guards.guard([weight], lambda _: run_aside(lambda: weight.data.mul_(2)), {})
    guards.release([weight])
    assert weight.sum().item() == 3
