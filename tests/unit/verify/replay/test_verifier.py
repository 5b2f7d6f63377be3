"""Which steps `check=auto` replays."""

import pytest

from bench.config.hydra_config import compose
from bench.harness.workloads.plan import Plan
from bench.verify.replay.verifier import is_replayed


def replayed_steps(line):
    config = compose(f"nodes=2 batch_size=64 dataset.samples=8000 {line}".split())
    plan = Plan.of(config, config.dataset.samples)
    return [step for step in range(plan.total_steps) if is_replayed(plan, config.seed, step)]


def test_auto_replays_the_first_steps_the_last_the_boundaries_and_a_sample():
    steps = replayed_steps("steps=20000")
    fixed = {0, 1, 2, 19_999} | {63 * epoch - side for epoch in range(1, 318) for side in (0, 1)}
    assert fixed < set(steps)
    assert len(set(steps) - fixed) == pytest.approx(100, abs=35)
    assert steps != replayed_steps("steps=20000 seed=1")
    assert len(replayed_steps("steps=1000 dataset.samples=128")) < 90
