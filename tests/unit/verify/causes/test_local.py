"""The cause of a wrong local gradient, where each micro-batch's gradient is a known vector."""

import numpy as np
import pytest

from bench.config.hydra_config import compose
from bench.harness.workloads.plan import Plan
from bench.verify.causes.local import LocalMismatch

GRADIENT, NOISE = np.random.default_rng(0).normal(size=(2, 50))


@pytest.mark.parametrize(
    ("observed", "cause"),
    [
        (GRADIENT, "unequal_weighting"),
        (3 * GRADIENT, "gradient_scale"),
        (NOISE, "local_gradient"),
        (np.inf * GRADIENT, "local_gradient"),
    ],
)
def test_only_a_replay_that_gives_the_observed_gradient_names_a_weighting(observed, cause):
    """The ranks have 4 and 3 samples, so rank 0's mean should weigh 8/7 and not 1."""
    plan = Plan.of(compose(["nodes=2", "batch_size=4"]), 7)
    step = plan.step(0)
    mismatch = LocalMismatch(plan, step, 0, "a", [4, 3])
    found = mismatch.diagnose(
        observed, 8 / 7 * GRADIENT, lambda weighting: weighting(step.batches[0]) * GRADIENT
    )
    assert found.cause == cause
