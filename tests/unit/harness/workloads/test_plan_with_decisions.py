"""The plan of a run whose batch changes."""

import dataclasses

from hypothesis import given
from hypothesis import strategies as st

from bench.config.compose import compose
from bench.harness.workloads.adaptive import AdaptivePlan
from bench.harness.workloads.plan import Plan
from bench.records import Decision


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
