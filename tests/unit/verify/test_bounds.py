"""The bounds on an exchange are those that docs/verdicts.md gives."""

import pytest
import torch

from bench.verify.bounds import Reduction


@pytest.mark.parametrize(
    ("reduction", "relative"),
    [
        (Reduction(torch.float32, 8, 8), 2 * 9 * 2**-24),
        (Reduction(torch.float64, 8, 8), 4 * 9 * 2**-53),
        (Reduction(torch.float32, 8, 8, compressed_to=torch.float16), 10 * 2**-11),
        (Reduction(torch.float32, 8, 8, exchanges=3), 2 * 11 * 2**-24),
    ],
)
def test_the_relative_bound(reduction, relative):
    assert reduction.bound.relative == relative
