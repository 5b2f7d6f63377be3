"""The scale of the learning rate for a large batch."""

import numpy as np
import pytest

from bench.config.hydra_config import compose
from bench.harness.recipe import Recipe, Scaling
from bench.harness.workloads.plan import AdaptivePlan, Plan
from bench.system.tensors.updates import Norms


def scaling_of(line):
    config = compose(line.split())
    plan = (AdaptivePlan if config.adaptive_batch else Plan).of(config, 4000)
    return Scaling(Recipe.of(config, plan.progress), plan)


def test_more_than_a_thousand_micro_batches_do_not_make_the_average_overshoot():
    rule = scaling_of("lr_scaling=adascale batch_size=1 global_batch=3000")
    for step, ratio in enumerate((50.0, 2.0)):
        assert rule.factors(step, Norms(np.array([ratio]), np.array([1.0]))) == pytest.approx([ratio], 1e-5)


def test_the_adaptive_warm_up_does_not_depend_on_the_least_batch():
    def factors(more):
        scaling = scaling_of(f"adaptive_batch=true global_batch=256 epochs=10 warmup=adaptive {more}")
        return [scaling.factors(step, None)[0] for step in range(10)]

    # 5% of 160 steps is 8.
    assert factors("") == factors("min_global_batch=32") == [min(1, step / 8) for step in range(10)]
