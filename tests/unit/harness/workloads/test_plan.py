"""Which samples, seeds and weights each step has."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.config.hydra_config import compose
from bench.config.schema import Config
from bench.harness.workloads.plan import AdaptivePlan, Plan
from bench.records import Decision

sizes = {"samples": st.integers(2, 200), "batch": st.integers(2, 9), "per_step": st.integers(1, 7)}


def plan(samples, batch, per_step, ranks, **more):
    return Plan.of(
        Config(nodes=ranks, batch_size=batch, global_batch=batch * per_step, epochs=2, **more), samples
    )


@given(**sizes, ranks=st.integers(1, 8))
def test_an_epoch_holds_each_sample_once_and_weighs_all_in_a_step_alike(samples, batch, per_step, ranks):
    steps = list(plan(samples, batch, per_step, ranks).steps())
    for epoch in (0, 1):
        drawn = [b.indices for step in steps if step.epoch == epoch for b in step.batches]
        assert sorted(np.concatenate(drawn)) == list(range(samples))
        assert min(map(len, drawn)) > 1
    for step in steps:
        each = [b.weight / len(b.indices) / ranks for b in step.batches]
        assert each == pytest.approx([1 / sum(len(b.indices) for b in step.batches)] * len(each))
        for rank in {b.rank for b in step.batches}:
            *earlier, last = step.micro_batches(range(rank, rank + 1))
            assert last.is_last
            assert not any(b.is_last for b in earlier)


@given(**sizes, ranks=st.integers(2, 8))
def test_micro_batches_and_their_seeds_do_not_depend_on_the_world_size(samples, batch, per_step, ranks):
    def contents(world):
        steps = plan(samples, batch, per_step, world).steps()
        return [sorted((b.position, b.seed, b.indices.tolist()) for b in step.batches) for step in steps]

    assert contents(ranks) == contents(1)


def test_samples_are_dropped_or_left_in_order_only_when_asked():
    steps = list(plan(10, 2, 2, 2, drop_last=True, shuffle=False).steps())
    assert [[b.indices.tolist() for b in step.batches] for step in steps] == [
        [[0, 1], [2, 3]],
        [[4, 5], [6, 7]],
    ] * 2


@pytest.mark.parametrize(
    ("line", "steps"), [("", 189), ("steps=500", 500), ("epochs=1 steps=99", 63), ("epochs=9 steps=5", 5)]
)
def test_a_run_ends_at_the_first_of_its_limits(line, steps):
    assert Plan.of(compose(line.split()), 4000).total_steps == steps


@pytest.mark.parametrize(
    ("reduction", "offsets"), [("native", [0, 0, 0, 3, 3, 3]), ("exact", [0, 0, 0, 0, 0, 0])]
)
def test_with_same_masks_all_ranks_take_the_seeds_of_rank_0(reduction, offsets):
    first = plan(12, 2, 6, 3).step(0).batches[0].seed
    batches = plan(12, 2, 6, 3, same_masks=True, reduction=reduction).step(0).batches
    assert [b.seed - first for b in sorted(batches, key=lambda b: b.position)] == offsets


def adaptive_plan(samples, **changes):
    return AdaptivePlan.of(dataclasses.replace(ADAPTIVE, **changes), samples)


ADAPTIVE = compose(["adaptive_batch=true", "batch_size=4", "nodes=1", "epochs=3", "max_global_batch=100000"])


@given(st.integers(4, 200), st.dictionaries(st.integers(1, 60), st.integers(1, 12), max_size=6))
def test_whatever_is_decided_each_epoch_has_each_sample_once(samples, sizes):
    plan, epochs = adaptive_plan(samples), {}
    for step in plan.steps():
        epochs.setdefault(step.epoch, []).extend(i for batch in step.batches for i in batch.indices.tolist())
        assert min(len(batch.indices) for batch in step.batches) > 1
        assert step.index < plan.total_steps
        if step.index + 1 in sizes:
            plan.decide(Decision(step.index + 1, 4 * sizes[step.index + 1], 10.0))
    assert [sorted(drawn) for drawn in epochs.values()] == [list(range(samples))] * 3


@given(st.integers(4, 200), st.booleans())
def test_without_decisions_it_is_the_fixed_plan(samples, drop_last):
    config = dataclasses.replace(ADAPTIVE, drop_last=drop_last)
    assert [s.place for s in AdaptivePlan.of(config, samples).steps()] == [
        s.place for s in Plan.of(config, samples).steps()
    ]
