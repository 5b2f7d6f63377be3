"""What differs between a checked script's ranks, or between their parameters and the twin's."""

import numpy as np
import pytest
from made_up_evidence import NAMES, judged, step

FIRST, SECOND = NAMES


def with_ranks(number=0, **by_rank):
    """Return a step. Each keyword gives a field's value on both ranks, of their evidence if it has one."""
    ranks, twin = step(number)
    for name, values in by_rank.items():
        for update, value in zip(ranks, values, strict=True):
            setattr(update.evidence if name in ("weights", "buffers", "rates") else update, name, value)
    return ranks, twin


@pytest.mark.parametrize(
    ("shards", "said"),
    [([{FIRST: (0, 20)}, {FIRST: (20, 20)}], "ShardedGradScaler"), ([{}, {}], "all_reduce")],
)
def test_a_scaler_that_skips_on_one_rank_is_a_finding(shards, said):
    (found,) = judged([with_ranks(was_skipped=[True, False], rates=[[], [0.1]], shards=shards)]).findings()
    assert (found.cause, found.rank, said in found.message) == ("optimizer_update", 0, True)


def test_a_step_that_all_ranks_skip_is_none():
    steps = [with_ranks(was_skipped=[True, True], rates=[[], []]), step(1), step(2)]
    assert judged(steps).verdict() == "equivalent"


@pytest.mark.parametrize(
    ("kind", "of_rank_1", "cause"),
    [
        ("buffers", {"b": 1, "a": 2}, "buffers_differ"),
        ("buffers", {"b": 2, "a": 1}, None),  # nothing has broadcast them
        ("buffers", {"a": 2, "b": 1}, None),  # they differ, but the gradient agrees
        ("weights", {"b": 1, "a": 2}, "replicas_differ"),
    ],
)
def test_tensors_in_another_order_are_a_finding_if_their_values_have_changed_places(kind, of_rank_1, cause):
    found = judged([with_ranks(**{kind: [{"a": 1, "b": 2}, of_rank_1]})]).finding()
    assert (found and found.cause) == cause
    assert not found or "in another order, so its b is rank 0's a" in found.message


@pytest.mark.parametrize(
    ("differences", "said"),
    [
        ({"optimizer_state": [{FIRST: {"exp_avg": 1}}, {FIRST: {}}]}, "rank 1's optimizer has no state for"),
        ({"optimizer_state": [{FIRST: {"step": 1}}, {FIRST: {"step": 2}}]}, "another state for first"),
        ({"hyperparameters": [[{"momentum": 0.9}], [{"momentum": 0.8}]]}, "momentum=0.8"),
    ],
)
def test_another_optimizer_is_named_once_the_weights_are_apart_and_not_before(differences, said):
    steps = [with_ranks(0, weights=[{FIRST: 0}] * 2, **differences), with_ranks(1, weights=[{FIRST: 1}] * 2)]
    assert judged(steps).verdict() == "equivalent"
    (found,) = judged([*steps, with_ranks(2, weights=[{FIRST: 2}, {FIRST: 3}])]).findings()
    assert (found.cause, found.step, said in found.message) == ("optimizer_update", 0, True)


def test_weights_that_began_apart_do_not_also_blame_the_update():
    after = [{FIRST: np.zeros(4)}, {FIRST: np.ones(4)}]
    steps = [with_ranks(n, weights=[{FIRST: 0}, {FIRST: 1}], weights_after=after) for n in range(2)]
    assert [found.cause for found in judged(steps).findings()] == ["replicas_differ"]


TIED, BOTH = {"optimized": [FIRST], "tied": {SECOND: FIRST}}, {"optimized": [FIRST, SECOND]}


@pytest.mark.parametrize(
    ("of_ranks", "of_twin", "said"),
    [
        (BOTH, TIED, "the ranks have a parameter that one process lacks"),
        (TIED, BOTH, "one process has a parameter that the ranks lack"),
        ({"optimized": [FIRST]}, BOTH, "one process trains second, and the ranks do not"),
        (BOTH, {"optimized": [FIRST]}, "the ranks train second, and one process does not"),
        (TIED, TIED, None),
        (TIED, {"optimized": [SECOND], "tied": {FIRST: SECOND}}, None),
        ({"optimized": [FIRST, "optimizer:parameter 0"]}, BOTH, None),  # which may be a copy of the second
    ],
)
def test_the_ranks_must_train_one_processs_parameters(of_ranks, of_twin, said):
    ranks, twin = with_ranks(**{name: [value] * 2 for name, value in of_ranks.items()})
    vars(twin).update(of_twin)
    found = judged([(ranks, twin)]).findings()
    assert [(each.cause, said in each.message) for each in found] == [("parameters_differ", True)] * bool(
        said
    )


@pytest.mark.parametrize(("decays", "cause"), [((0.1, 0.0), "optimizer_update"), ((0.1, 0.1), None)])
def test_a_group_that_the_ranks_have_lost_is_a_finding_if_its_settings_matter(decays, cause):
    ranks, twin = with_ranks(
        groups=[{FIRST: 0, SECOND: 0}] * 2, hyperparameters=[[{"weight_decay": 0.1}]] * 2
    )
    twin.groups = {FIRST: 0, SECOND: 1}
    twin.hyperparameters = [{"weight_decay": decay} for decay in decays]
    found = judged([(ranks, twin)]).finding()
    assert (found and found.cause) == cause


@pytest.mark.parametrize(
    ("theirs", "own", "pace", "length_read_at", "said"),
    [
        ([0.2, 0.4, 0.4], [0.1, 0.2, 0.2], 1, None, "scales it by the number of ranks"),
        ([0.2, 0.2, 0.2], [0.1, 0.1, 0.1], 2, None, "scales it by the number of ranks"),
        ([0.0, 0.2, 0.4], [0.0, 0.1, 0.2], 2, None, "multiply them by the number of ranks"),
        ([0.4, 0.2, 0.0], [0.4, 0.3, 0.2], 2, "train.py:9", "right for a schedule from the loader's length"),
        ([0.4, 0.2, 0.0], [0.4, 0.3, 0.2], 1, None, "may be meant"),
    ],
)
def test_only_a_hurried_schedule_that_ignores_the_loader_gets_a_remedy(
    theirs, own, pace, length_read_at, said
):
    steps = [
        with_ranks(n, hyperparameters=[[{"lr": rate, "initial_lr": 1.0}]] * 2)
        for n, rate in enumerate(theirs)
    ]
    for number, (ranks, twin) in enumerate(steps):
        twin.hyperparameters = [{"lr": own[number], "initial_lr": 0.5}]
        twin.habits.schedule_steps = number
        ranks[0].habits.schedule_steps = pace * number
        ranks[0].habits.length_read_at = length_read_at
    verifier = judged(steps)
    (note,) = verifier.notes()
    assert (verifier.verdict(), said in note, "multiply" in note) == ("equivalent", True, "multiply" in said)
