"""Which of a model's modules are gathered one at a time."""

import functools

from torch import nn

from bench.harness.workloads.blocks import find_blocks


def test_blocks_are_the_outermost_listed_modules_that_share_no_parameter():
    linear = functools.partial(nn.Linear, 2, 2)
    stages = nn.ModuleList(
        [nn.ModuleList([linear()]), nn.Sequential(linear(), linear()), nn.ReLU(), linear()]
    )
    model = nn.ModuleDict({"stages": stages, "head": linear()})
    model.head.weight = stages[3].weight
    assert find_blocks(model) == ("stages.0.0", "stages.1")
