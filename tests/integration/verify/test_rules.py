"""The verifier's rules and its ledger, on made-up evidence. No process is started."""

import dataclasses
import math

import numpy as np
import pytest
import torch

from bench.config.compose import compose
from bench.harness.recipe import Recipe
from bench.harness.workloads.plan import Plan
from bench.records import Cause
from bench.verify.bounds import Reduction
from bench.verify.evidence import Evidence, Fit, GradientSums, Loss, Samples
from bench.verify.ledger import Ledger
from bench.verify.observations import Doubt, Note, Stage, Violation
from bench.verify.rules.checksums import Checksums
from bench.verify.rules.gradients import none_when_unused, zeroed_gradients
from bench.verify.rules.rates import ScheduledRates, equal_rates
from bench.verify.rules.replicas import equal_buffers, equal_updates, equal_weights
from bench.verify.rules.samples import PlannedSamples, distinct_inputs, distinct_random_states
from bench.verify.rules.scale import ScaleRule, StepLosses
from bench.verify.rules.streak import Streak
from bench.verify.rules.traffic import NeededBytes, Sent


def ranks(step=4, **by_rank):
    """Each keyword gives one field's value on every rank."""
    return [
        Evidence(step, **dict(zip(by_rank, row, strict=True))) for row in zip(*by_rank.values(), strict=True)
    ]


def summary(observations):
    return [
        (found.cause, found.rank, found.tensor) if isinstance(found, Violation) else ("doubt", found.cause)
        for found in observations
    ]


SAME, OTHER = {"a": 1, "b": 2}, {"a": 1, "b": 3}


@pytest.mark.parametrize(
    ("rule", "fields", "expected"),
    [
        (equal_weights, {"weights": [SAME, SAME]}, []),
        (equal_weights, {"weights": [SAME, SAME, OTHER]}, [("replicas_differ", 2, "b")]),
        (equal_weights, {"weights": [SAME], "initial_weights": [OTHER]}, [("replicas_differ", 0, "b")]),
        (
            equal_weights,
            {"weights": [SAME, OTHER], "may_differ": [["b"]] * 2},
            [("doubt", "replicas_differ")],
        ),
        (equal_updates, {"weights": [SAME, OTHER]}, [("optimizer_update", 1, "b")]),
        (equal_updates, {"weights": [SAME, OTHER], "may_differ": [["b"]] * 2}, []),
        (equal_buffers, {"buffers": [SAME, None], "buffers_before": [SAME, OTHER]}, []),
        (equal_buffers, {"buffers": [SAME], "buffers_before": [OTHER]}, [("buffers_differ", 0, "b")]),
        (
            equal_buffers,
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
    assert summary(rule(ranks(**fields))) == expected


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
        Evidence(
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


NAMES = [f"tensor{n}" for n in range(12)]
LOCAL = np.random.default_rng(0).normal(size=(3, len(NAMES)))


def exchanged(weights, step=0):
    """Rank r receives the ranks' checksums under `weights[r]`, divided by three."""
    delivered = np.broadcast_to(weights, (3, 3)) @ LOCAL / 3
    ones, zeros = [1.0] * len(NAMES), [0.0] * len(NAMES)
    return ranks(
        step,
        sums=[
            GradientSums(ones, list(mine), ones, zeros, list(got))
            for mine, got in zip(LOCAL, delivered, strict=True)
        ],
        gradients=[dict(zip(NAMES, map(hash, got), strict=True)) for got in delivered],
    )


def checksums(clip=None):
    return Checksums(Reduction(torch.float32, 3, 3), dict.fromkeys(NAMES, 100), clip)


@pytest.mark.parametrize(
    ("weights", "clip", "expected"),
    [
        ([1, 1, 1], None, []),
        ([1 + 1e-7, 1, 1], None, []),
        ([3, 3, 3], None, [("gradient_scale", 0, {"factor": 3})]),
        ([1 / 3] * 3, None, [("gradient_scale", 0, {"factor": 1 / 3})]),
        ([1, 0, 1], None, [("missing_rank", 1, {})]),
        ([1.5, 1.5, 0], None, [("missing_rank", 2, {})]),
        ([1, 1, 2], None, [("unequal_weighting", 2, {"weight": 2})]),
        ([0.5, 0.9, 1], 1.0, [("local_gradient", 0, {})]),
        (3 * np.eye(3), None, [("not_reduced", 0, {})]),
        ([[1, 1, 1], [math.nan, 1, 1], [1, 1, 1]], None, [("corrupt_gradient", 1, {})]),
    ],
)
def test_checksums_show_which_weighted_sum_was_delivered(weights, clip, expected):
    found = [(x.cause, x.rank, pytest.approx(x.figures)) for x in checksums(clip)(exchanged(weights))]
    assert found == expected


def test_last_steps_gradient_is_stale():
    rule, before, now = checksums(), exchanged([1, 1, 1]), exchanged([1, 1, 1], step=1)
    for evidence in now:
        evidence.sums.local[5] += 1
    assert summary([*rule(before), *rule(now)]) == [("stale_gradient", 0, "tensor5")]


def test_an_overflow_ends_the_checking_and_never_counts_as_agreement():
    evidence, ledger, rule = exchanged([math.nan] * 3), Ledger(), checksums()
    evidence[1].sums.local_norms = [math.inf] * len(NAMES)
    ledger.apply([rule.overflow, rule], evidence)
    assert (ledger.is_closed, ledger.verdict(checked=True, lossy=False)) == (True, "unchecked")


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


@pytest.mark.parametrize(("times", "buffers", "notes"), [(1.4, 0, 0), (2, 0, 1), (2, 8 * 10**6, 0)])
def test_twice_the_bytes_are_noted_unless_they_are_the_buffers(times, buffers, notes):
    needed = NeededBytes(Reduction(torch.float32, 2, 2, traffic=2), [10**6], buffers=buffers)
    assert (needed.for_step(passes=1), len(list(needed.notes(Sent(times * 8e6, 1))))) == (8e6, notes)


@pytest.mark.parametrize(
    ("factors", "loss", "wrong", "doubts"),
    [
        ([1], Loss(is_mean=True), None, 0),
        ([4], Loss(is_mean=True), 4, 0),
        ([4], Loss(by_script=(1 / 4,), is_mean=True), None, 0),
        ([4], Loss(), None, 1),
        ([1 / 4], Loss(is_mean=True), 1 / 4, 0),
        ([0.31, 0.47, 0.38], Loss(is_mean=True), None, 0),  # clipping
        ([0.37] * 3, Loss(is_mean=True), None, 1),
        ([1 / 1024], Loss(by_scaler=1024, is_mean=True), None, 0),
    ],
)
def test_a_factor_on_a_scripts_gradient_is_wrong_only_if_nothing_may_explain_it(factors, loss, wrong, doubts):
    rule, losses = ScaleRule(), [loss._replace(value=rank) for rank in range(4)]
    step = StepLosses.of(ranks(loss=losses, passes=[1] * 4, input_samples=[7] * 4, input_elements=[77] * 4))
    *_, found = (rule.first_wrong([Fit("a", factor, 0 if factor == 1 else 1e-6)], step) for factor in factors)
    assert (found and found[1], sum(isinstance(note, Doubt) for note in rule.close())) == (wrong, doubts)


def violation(stage, cause, **more):
    return Violation(stage, Cause(cause), 0, 0, None, "it was seen.", "Mend it.", **more)


DUPLICATES, SCALE = violation(Stage.DATA, "duplicate_samples"), violation(Stage.EXCHANGE, "gradient_scale")
MISSING, APART = violation(Stage.EXCHANGE, "missing_rank"), violation(Stage.WEIGHTS, "replicas_differ")


@pytest.mark.parametrize(
    ("steps", "kind"),
    [("abc", Violation), ("ab", Violation), ("a", Doubt), ("aa", Doubt), ("a-b", Doubt), ("-ab", Doubt)],
)
def test_a_streak_needs_a_new_occasion_on_every_step(steps, kind):
    streak = Streak(3, "It may be meant.")
    found = [x for occasion in steps for x in streak.add(None if occasion == "-" else SCALE, occasion)]
    assert {type(observation) for observation in found + streak.close()} == {kind}


@pytest.mark.parametrize(
    ("expected", "observations", "verdict", "cause"),
    [
        ([], [Note("So it is.")], "equivalent", None),
        ([], [DUPLICATES, SCALE], "different", "duplicate_samples"),
        ([], [SCALE.as_doubt("Perhaps.")], "unchecked", None),
        ([], [SCALE.as_doubt("Perhaps."), MISSING], "different", "missing_rank"),
        ([], [Doubt("Blind.", waives=(Stage.EXCHANGE,)), MISSING], "unchecked", None),
        ([], [Doubt("Ended.", waives=tuple(Stage)), APART], "unchecked", None),
        (["duplicate_samples"], [DUPLICATES, DUPLICATES.as_doubt("Perhaps.")], "equivalent", None),
        (["duplicate_samples"], [DUPLICATES, SCALE], "different", "gradient_scale"),
        (["gradient_scale"], [SCALE, MISSING], "unchecked", None),
        (["gradient_scale"], [SCALE, APART], "different", "replicas_differ"),
        (["gradient_scale"], [dataclasses.replace(SCALE, splits_replicas=True), APART], "unchecked", None),
    ],
)
def test_the_ledgers_verdict(expected, observations, verdict, cause):
    ledger = Ledger(expected)
    ledger.add(*observations)
    assert (ledger.verdict(checked=True, lossy=False), ledger.finding and ledger.finding.cause) == (
        verdict,
        cause,
    )


def test_agreement_is_only_as_strong_as_what_was_checked():
    verdicts = [
        Ledger().verdict(checked=checked, lossy=lossy, bit_identical=True)
        for checked, lossy in ((True, False), (True, True), (False, False))
    ]
    assert verdicts == ["identical", "approximate", "unchecked"]


def test_a_cause_is_noted_once_however_often_it_is_seen():
    ledger = Ledger(["duplicate_samples"])
    ledger.add(*(dataclasses.replace(DUPLICATES, step=step) for step in range(3)))
    assert ledger.notes() == ["Expected, duplicate_samples: at step 0 it was seen. Mend it."]
