"""When the second epoch's order counts as a repeat."""

import pytest

from bench.verify.evidence.twin import Batch
from bench.verify.rules.loaders import RepeatedOrder


@pytest.mark.parametrize(
    ("first", "second", "is_after_cut", "expected"),
    [
        ({}, {}, True, "repeats"),
        ({}, {"indices": [9] * 8}, True, "compared"),
        ({}, {"is_training": False}, True, None),
        ({"set_epoch": "0"}, {"set_epoch": "0"}, False, "repeats"),
        ({"set_epoch": "0"}, {"set_epoch": "0"}, True, "undecided"),
        ({"set_epoch": "0"}, {"set_epoch": "1"}, True, "repeats"),
        ({}, {"dataset": 2}, True, "repeats"),
        ({}, {"dataset": 2, "digest": 5}, True, "undecided"),
    ],
)
def test_a_repeated_order_counts_unless_the_cut_or_another_dataset_explains_it(
    first, second, is_after_cut, expected
):
    order, batch = RepeatedOrder(), Batch(0, 1, 0, list(range(8)), {}, is_shuffled=True, is_training=True)
    assert not list(order([batch._replace(**first)], 0))
    found = list(order([batch._replace(iterator=1, **second)], 1, is_after_cut))
    states = {"repeats": found, "compared": order.compared, "undecided": order.undecided}
    assert next((name for name, holds in states.items() if holds), None) == expected


@pytest.mark.parametrize(
    ("second", "remedy"),
    [
        ({"set_epoch_calls": None}, "has no set_epoch"),
        ({"set_epoch_calls": 0}, "Call sampler.set_epoch(epoch)"),
        ({"set_epoch_calls": 2}, "with no new number"),
        ({"set_epoch_calls": 2, "set_epoch": "1"}, "does not change this loader's order"),
        ({"set_epoch_calls": 2, "is_repeating": True}, "reads ahead"),
    ],
)
def test_a_script_that_calls_set_epoch_is_not_told_to(second, remedy):
    batch = Batch(0, 1, 0, list(range(8)), {}, is_shuffled=True, is_training=True)
    (found,) = RepeatedOrder()([batch, batch._replace(iterator=1, **second)], 0)
    assert remedy in found.remedy
    assert found.message.startswith("an epoch begins")  # the step at which the check cut it would mislead
