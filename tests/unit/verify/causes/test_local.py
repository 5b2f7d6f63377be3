"""The cause of a wrong local gradient, where each micro-batch's gradient is a known vector."""

import math

import pytest
import torch

from bench.config.hydra_config import compose
from bench.harness.workloads.plan import Plan
from bench.verify.causes.local import LocalPasses
from bench.verify.sketch import sketch

GRADIENT, NOISE = torch.randn(2, 1000, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def passes_of_rank_0(*counts):
    plan = Plan.of(compose(["nodes=2", "batch_size=4"]), sum(counts))
    return LocalPasses(plan, plan.step(0), range(1), counts)


def cause_of(observed):
    """The ranks have 4 and 3 samples, so rank 0's mean should weigh 8/7 and not 1."""
    passes = passes_of_rank_0(4, 3)
    batch = passes.step.batches[0]
    found = passes.diagnose("a", [observed], [8 / 7 * GRADIENT], lambda weight: [weight(batch) * GRADIENT])
    return found.cause


@pytest.mark.parametrize(
    ("observed", "cause"),
    [
        (GRADIENT, "unequal_weighting"),
        (3 * GRADIENT, "gradient_scale"),
        (NOISE, "local_gradient"),
        (math.inf * GRADIENT, "local_gradient"),
    ],
)
def test_only_a_replay_that_gives_the_observed_gradient_names_a_weighting(observed, cause):
    assert cause_of(observed) == cause


@pytest.mark.parametrize(("left", "cause"), [(0.0099, "unequal_weighting"), (0.0101, "local_gradient")])
def test_a_weighting_must_explain_99_percent_of_the_difference_in_the_whole_tensor(left, cause):
    """A sketch would show nothing of what it leaves here."""
    unseen = NOISE.clone()
    unseen[:251] -= torch.from_numpy(sketch(NOISE)) * sketch(torch.ones(1))[0]
    assert sketch(unseen) == pytest.approx(0, abs=1e-12)
    assert cause_of(GRADIENT + unseen / unseen.norm() * left * GRADIENT.norm() / 7) == cause


def test_a_kernel_that_varies_is_not_taken_for_a_weighting_that_equals_the_right_one():
    """With equal samples a mean of means is right, and a further replay may flip a ReLU as the run did."""
    flipped = [GRADIENT + 1e-3 * NOISE]
    found = passes_of_rank_0(4, 4).diagnose("a", flipped, [GRADIENT], lambda weight: flipped)
    assert found.cause == "local_gradient"
