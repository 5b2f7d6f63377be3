"""The reference's order, for dense gradients and for sparse ones."""

import pytest
import torch
from torch import nn

from bench.parallel.engine import EngineConfig
from bench.parallel.rank_order import summed_together
from bench.parallel.serial import SerialEngine

# In float32, 1 is lost beside BIG. So ((BIG + 1) - BIG) + 1 is 1, and (BIG + 1) + (1 - BIG) is 0.
BIG = 2.0**26
TERMS = [BIG, 1, -BIG, 1]


@pytest.mark.parametrize(
    ("layout", "groups"),
    [((1,), (1,)), ((1, 1, 1), (3,)), ((2, 1, 1), (4,)), ((1, 2), (1, 2)), ((1, 1, 2, 1), (2, 2, 1))],
)
def test_layouts_that_make_the_same_additions_have_the_same_groups(layout, groups):
    assert summed_together(layout) == groups


def mean_of(terms, layout, ordered, sparse=False):
    table = nn.Embedding(3, 1, sparse=sparse)
    options = EngineConfig(range(sum(layout)), layout, ordered=ordered)
    engine = SerialEngine(table, lambda model: torch.optim.SGD(model.parameters()), options)
    for term in terms:
        with engine.accumulating(last=True):
            engine.backward(engine.model(torch.tensor([1])).sum() * term)
    engine.finish_gradients()
    assert table.weight.grad.is_sparse == sparse
    return table.weight.grad.to_dense()[1]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("layout", "ordered", "total"), [((2, 2), True, 0), ((2, 2), False, 1), ((2, 1, 1), True, 1)]
)
def test_serial_adds_each_node_first(layout, ordered, total, sparse):
    assert mean_of(TERMS, layout, ordered, sparse) == total / 4


@pytest.mark.parametrize(("ranks", "is_negative"), [(2, True), (3, False)])
def test_an_idle_ranks_zeros_turn_a_negative_zero_positive(ranks, is_negative):
    weight = nn.Linear(1, 1, bias=False)
    options = EngineConfig(range(ranks), (ranks,), ordered=True)
    engine = SerialEngine(weight, lambda model: torch.optim.SGD(model.parameters()), options)
    for _ in range(2):
        with engine.accumulating(last=True):
            engine.backward((weight.weight * -0.0).sum())
    engine.finish_gradients()
    assert weight.weight.grad.signbit().item() == is_negative
