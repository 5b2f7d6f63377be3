"""The choice of a batch by its goodput."""

import dataclasses

import pytest

from bench.config.hydra_config import compose
from bench.harness.adaptive_batch import best_batch
from bench.harness.workloads.plan import AdaptivePlan


def test_the_chosen_batch_is_where_goodput_peaks():
    """M / ((aM + b)(noise + M)) peaks at the root of noise times b / a."""
    config = compose(["adaptive_batch=true", "batch_size=4", "nodes=1", "max_global_batch=100000"])
    plan, batch = AdaptivePlan.of(config, 10**6), 4
    for _ in range(12):
        batch = best_batch(plan, batch, noise_scale=400, each=4 * 0.001, fixed=0.1)
    assert batch == pytest.approx((400 * 0.1 / 0.001) ** 0.5, rel=0.35)  # within 2% of the peak's goodput
    assert best_batch(plan, 4000, 400, 0.004, 0.1) == 200
    assert best_batch(dataclasses.replace(plan, most=64), 48, 400, 0.004, 0.1) == 64
