"""The rules that hold the ranks against each other, on made-up evidence."""

import math

import pytest
from made_up_evidence import ranks_of, summary

from bench.verify.evidence import Loss, RunEvidence, WatchEvidence
from bench.verify.rules.replicas import (
    distinct_inputs,
    distinct_random_states,
    equal_buffers,
    equal_rates,
    equal_updates,
    equal_weights,
    zeroed_gradients,
)

SAME, OTHER = {"a": 1, "b": 2}, {"a": 1, "b": 3}


def weights_as_built(ranks):
    return equal_weights(ranks, ranks[0].initial_weights)


def buffers_as_left(ranks):
    return equal_buffers(ranks, ranks[0].buffers_before)


@pytest.mark.parametrize(
    ("rule", "fields", "expected"),
    [
        (equal_weights, {"weights": [SAME, SAME]}, []),
        (equal_weights, {"weights": [SAME, SAME, OTHER]}, [("replicas_differ", 2, "b")]),
        (weights_as_built, {"weights": [SAME], "initial_weights": [OTHER]}, [("replicas_differ", 0, "b")]),
        (
            equal_weights,
            {"weights": [SAME, OTHER], "may_differ": [["b"]] * 2},
            [("doubt", "replicas_differ")],
        ),
        (equal_updates, {"weights": [SAME, OTHER]}, [("optimizer_update", 1, "b")]),
        (equal_updates, {"weights": [SAME, OTHER], "may_differ": [["b"]] * 2}, []),
        (buffers_as_left, {"buffers": [SAME, None], "buffers_before": [SAME, OTHER]}, []),
        (buffers_as_left, {"buffers": [SAME], "buffers_before": [OTHER]}, [("buffers_differ", 0, "b")]),
        (
            buffers_as_left,
            {"buffers": [SAME, {"a": 1}], "buffers_before": [SAME] * 2},
            [("buffers_differ", 1, "b")],
        ),
        (equal_buffers, {"buffers": [SAME, {"a": 1}]}, []),
        (equal_buffers, {"buffers": [SAME, OTHER]}, [("buffers_differ", 1, "b")]),
        (equal_buffers, {"buffers": [SAME, OTHER], "may_differ": [["b"]] * 2}, [("doubt", "buffers_differ")]),
        (equal_rates, {"rates": [[0.1, 0.2], [0.1, 0.2]]}, []),
        (equal_rates, {"rates": [[0.1], [math.nextafter(0.1, 1)]]}, [("learning_rate", 1, None)]),
        (distinct_random_states, {"random_states": [[(0, 7)], [(1, 7)]]}, []),
        (distinct_random_states, {"random_states": [[(0, 7)], [(1, 8)]], "uses_randomness": [True] * 2}, []),
        (
            distinct_random_states,
            {"random_states": [[(0, 7)], [(1, 8), (1, 8)]], "uses_randomness": [True, False]},
            [("shared_randomness", 1, None)],
        ),
        (distinct_inputs, {"inputs": [[(1, 2)], [(1, 3)], []]}, []),
        (distinct_inputs, {"inputs": [[(9,), (1,)], [(2,)], [(1,)]]}, [("duplicate_samples", 2, None)]),
        (
            distinct_inputs,
            {"inputs": [[(1,)], [(1,)]], "loss": [Loss(value=1), Loss(value=2)]},
            [("doubt", "duplicate_samples")],
        ),
        (zeroed_gradients, {"left_over": [{}, {}]}, []),
        (zeroed_gradients, {"left_over": [{}, {"a": True}]}, [("stale_gradient", 1, "a")]),
        (zeroed_gradients, {"left_over": [{"a": False}]}, [("doubt", "stale_gradient")]),
    ],
)
def test_a_rule_names_the_cause_the_rank_and_the_tensor(rule, fields, expected):
    found = rule(
        ranks_of(RunEvidence if rule in (weights_as_built, buffers_as_left) else WatchEvidence, **fields)
    )
    if rule in (distinct_inputs, zeroed_gradients):  # these find one thing at most
        found = [found] if found else []
    assert summary(found) == expected
