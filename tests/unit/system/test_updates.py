"""Norms and inner products of tensors that float32 cannot sum plainly."""

import pytest
import torch

from bench.system.tensors.updates import inner, squared_norm


def test_norms_of_large_tensors_do_not_stall_in_float32():
    tensor = torch.full((20_000_003,), 0.1)
    right = len(tensor) * float(tensor[0]) ** 2
    assert (float(squared_norm(tensor)), float(inner(tensor, tensor))) == pytest.approx(
        (right, right), rel=1e-4
    )
