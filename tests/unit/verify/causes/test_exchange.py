"""The cause of a wrong exchange, from the inner products of whole tensors."""

import numpy as np
import pytest
import torch

from bench.verify.causes.exchange import Mismatch, diagnose, infer_clipping, shards_clipped_apart
from bench.verify.elementwise import TensorErrors, shortened

LOCAL = np.random.default_rng(0).normal(size=(3, 100)) * [[1], [2], [3]]
NORMS = np.linalg.norm(LOCAL, axis=1)
MISMATCH = Mismatch(0, 0, "a", [1, 1, 1], everywhere=True, divisor=3)


def wrong_tensor(rows):
    return TensorErrors(rows.shape[1], rows.shape[1], shortened(torch.tensor(rows)).numpy(), 1e-12, None)


def errors(weights):
    rows = np.vstack([LOCAL, (np.array(weights) - 1) @ LOCAL / 3])
    return [wrong_tensor(rows)]


@pytest.mark.parametrize(
    ("weights", "cause", "rank", "figures"),
    [
        ([3, 3, 3], "gradient_scale", 0, {"factor": 3}),
        ([1 + 1e-5] * 3, "gradient_scale", 0, {"factor": 1 + 1e-5}),
        ([1, 0, 1], "missing_rank", 1, {}),
        ([1, 1, 2], "unequal_weighting", 2, {"weight": 2}),
        ([1, 1, np.nan], "corrupt_gradient", 0, {}),
    ],
)
def test_the_weights_of_the_ranks_name_the_cause(weights, cause, rank, figures):
    found = diagnose(MISMATCH, errors(weights))
    assert (found.cause, found.rank, found.figures) == (cause, rank, pytest.approx(figures, rel=1e-9))


def test_noise_is_never_fitted_by_huge_weights_on_ranks_with_equal_gradients():
    for seed in range(100):
        own, noise = np.random.default_rng(seed).normal(size=(2, 60))
        rows = np.array([own, own, own, 1e-2 * noise - own / 3])
        assert diagnose(MISMATCH, [wrong_tensor(rows)]).cause == "unexplained"


def test_clipping_is_inferred_only_where_two_ranks_were_brought_to_one_norm():
    assert infer_clipping(errors(15 / np.maximum(NORMS, 15)), 3) == pytest.approx((15, 1))
    assert infer_clipping(errors([1, 1, 0.5]), 3) == (None, pytest.approx(1))


def test_shards_that_were_shrunk_by_different_factors_are_named():
    mean = 1000 * LOCAL[0]
    halves = np.repeat(np.eye(2), 50, axis=1) * mean
    found = shards_clipped_apart(MISMATCH, halves * [[0.8], [0.5]], mean)
    assert (found.cause, found.rank, found.figures) == ("local_gradient", 1, pytest.approx({"factor": 0.5}))
    assert shards_clipped_apart(MISMATCH, halves * 0.5, mean) is None
