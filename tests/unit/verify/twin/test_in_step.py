"""An exchange inside the optimizer's step, on made-up evidence of two ranks under SGD."""

import numpy as np
import pytest

from bench.verify.evidence import ScriptEvidence
from bench.verify.evidence.twin import FLOAT32_ROUNDOFF, Gradients, RankUpdate, TwinStep, TwinUpdate
from bench.verify.twin import in_step

WEIGHTS, FIRST, SECOND = np.random.default_rng(0).normal(size=(3, 40))
MEAN = (FIRST + SECOND) / 2


def step(stepped_by, rate=0.1, hashes_after=(7, 7), control=None):
    def weights(gradient):
        return {"weights_before": {"w": WEIGHTS}, "weights_after": {"w": WEIGHTS - rate * gradient}}

    ranks = [
        RankUpdate(
            gradients=Gradients({"w": own}),
            evidence=ScriptEvidence(0, gradients={"w": rank}),
            updated={"w": hashes_after[rank]},
            roundoff=FLOAT32_ROUNDOFF,
            **weights(stepped_by),
        )
        for rank, own in enumerate([FIRST, SECOND])
    ]
    twin = TwinUpdate(**weights(MEAN))
    disturbed = None if control is None else TwinUpdate(**weights(control))
    return TwinStep(in_step.as_exchanged(ranks, twin), twin, disturbed)


def test_ranks_that_end_the_step_alike_are_taken_to_have_had_the_mean():
    right = step(MEAN)
    assert right.ranks[1].exchanges_in_step
    assert right.ranks[1].gradients.delivered["w"] == pytest.approx(MEAN)
    assert (in_step.why_not_comparable(right), in_step.same_update(right)) == (None, None)


def test_ranks_that_end_the_step_apart_have_exchanged_nothing():
    assert not step(FIRST, hashes_after=(7, 8)).ranks[0].exchanges_in_step


@pytest.mark.parametrize(
    ("stepped_by", "cause"),
    [
        (2 * MEAN, "gradient_scale"),
        (FIRST / 2, "optimizer_update"),
        (np.roll(MEAN, 20), "optimizer_update"),
        (0.505 * FIRST + 0.495 * SECOND, "optimizer_update"),
        (0 * MEAN, "optimizer_update"),
    ],
    ids=["a sum", "a missing rank", "swapped shards", "unequal weights", "no update"],
)
def test_any_other_update_is_wrong(stepped_by, cause):
    wrong = step(stepped_by)
    assert (in_step.why_not_comparable(wrong), in_step.same_update(wrong).cause) == (None, cause)


@pytest.mark.parametrize("rate", [0, 1e-6])
def test_an_update_that_is_lost_in_the_weights_rounding_proves_nothing(rate):
    assert "too small" in in_step.why_not_comparable(step(2 * MEAN, rate))


def test_the_control_widens_the_bound_until_nothing_can_be_told():
    assert in_step.same_update(step(1.02 * MEAN, control=1.01 * MEAN)) is None
    assert "rounding alone" in in_step.why_not_comparable(step(1.5 * MEAN, control=1.3 * MEAN))
