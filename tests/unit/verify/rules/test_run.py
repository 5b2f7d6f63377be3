"""The rules for our own loop, on made-up evidence."""

from functools import partial

import pytest
import torch
from made_up_evidence import ranks_of, summary

from bench.config.hydra_config import compose
from bench.harness.recipe import Recipe
from bench.harness.workloads.plan import Plan
from bench.verify.evidence import GradientSums, RunEvidence, Samples
from bench.verify.rules.run import PlannedSamples, ScheduledRates, none_when_unused

ranks = partial(ranks_of, RunEvidence)


def plan_and_recipe(line="", samples=24):
    config = compose(f"nodes=2 batch_size=4 epochs=2 {line}".split())
    plan = Plan.of(config, samples)
    return plan, Recipe.of(config, plan.progress)


def test_a_rate_that_all_ranks_share_is_held_against_the_schedule():
    plan, recipe = plan_and_recipe("decay=cosine lr=0.1")  # six steps, so half the rate at step 3
    assert summary(ScheduledRates(recipe, plan, torch.nn.Linear(1, 1))(ranks(3, rates=[[0.05]] * 2))) == []
    (found,) = ScheduledRates(recipe, plan, torch.nn.Linear(1, 1))(ranks(3, rates=[[0.1]] * 2))
    assert (found.figures, found.splits_replicas) == (pytest.approx({"rate": 0.1, "expected": 0.05}), False)


def drawn(plan, index, source=None, seed=None):
    """The evidence of a step that draws the micro-batches of step `source`."""
    batches = plan.step(index if source is None else source).batches
    return [
        RunEvidence(
            index,
            epoch=plan.step(index).epoch,
            samples=[Samples(batch.rank, batch.indices.tolist(), batch.seed if seed is None else seed)],
            random_states=[(batch.rank, batch.seed)],
            uses_randomness=True,
        )
        for batch in batches
    ]


@pytest.mark.parametrize(
    ("step", "change", "cause"),
    [
        (5, {}, None),
        (3, {"source": 0}, "order_repeats"),
        (2, {"source": 1}, "duplicate_samples"),
        (1, {"source": 2}, "unexplained"),
        (1, {"seed": 5}, "unexplained"),
    ],
)
def test_samples_are_held_against_the_plan(step, change, cause):
    plan, _ = plan_and_recipe()
    rule = PlannedSamples(plan, 24)
    assert [found for index in range(step) for found in rule(drawn(plan, index))] == []
    assert [found.cause for found in rule(drawn(plan, step, **change))[:1]] == ([cause] if cause else [])


@pytest.mark.parametrize(
    ("used", "delivered", "moves_on_zero", "is_wrong"),
    [
        (True, {"a": 1}, True, False),
        (True, {}, False, True),
        (False, {"a": 1}, True, True),
        (False, {"a": 1}, False, False),
    ],
)
def test_a_gradient_is_none_just_when_no_rank_used_it(used, delivered, moves_on_zero, is_wrong):
    sums = [GradientSums([mine], [0], [float(mine)], [0], [0]) for mine in (False, used)]
    found = none_when_unused(ranks(sums=sums, gradients=[delivered] * 2), ["a"], moves_on_zero)
    assert summary(found) == ([("optimizer_update", 0, "a")] if is_wrong else [])
