"""A sketch is linear, and keeps a tensor's norm."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from bench.verify import sketch as sketching
from bench.verify.sketch import precise_sketch, sketch, sketch_magnitudes


@given(st.integers(1, 2000), st.lists(st.floats(0, 1), max_size=3))
def test_the_sketches_of_shards_add_up_to_the_wholes(size, shares):
    values = torch.randn(size, dtype=torch.float64, generator=torch.Generator().manual_seed(size))
    cuts = sorted(int(share * size) for share in shares)
    parts = [
        sketch(values[start:end], start, size) for start, end in zip([0, *cuts], [*cuts, size], strict=True)
    ]
    assert np.sum(parts, axis=0) == pytest.approx(sketch(values))
    assert np.linalg.norm(sketch(values)) == pytest.approx(float(values.norm()), rel=0.25)


def test_a_precise_sketch_is_that_of_the_float64_tensor_whatever_its_blocks(monkeypatch):
    monkeypatch.setattr(sketching, "_BLOCK_ELEMENTS", 300)
    values = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
    assert precise_sketch(values) == pytest.approx(sketch(values.double()), abs=1e-13)
    assert precise_sketch(torch.empty(0), total=2000).tolist() == [0] * 251


def test_the_magnitudes_of_a_sketch_are_the_norms_of_its_columns():
    assert sketch_magnitudes(torch.ones(4 * 251 + 1)).tolist() == pytest.approx([5**0.5] + [2] * 250)
