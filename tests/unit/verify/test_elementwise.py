"""How tensors are read in blocks."""

import pytest
import torch

from bench.verify.elementwise import Flat, packed, shortened


def test_tensors_read_as_one_vector_have_zeros_for_what_is_missing_or_held_elsewhere():
    tensors = [torch.tensor([[1, 2]]), None, torch.tensor([5, 6])]
    flat = Flat(tensors, [2, 1, 4], torch.float64, [range(2), range(1), range(1, 3)])
    assert flat.read(1, 8).tolist() == [2, 0, 0, 5, 6, 0, 0, 0]


def test_short_vectors_keep_the_inner_products_of_a_tiny_error_beside_large_and_equal_gradients():
    parts = torch.randn(3, 50, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    rows = torch.stack([parts[0], parts[0], 0 * parts[0], 1e6 * parts[1], 1e-12 * parts[2]])
    short = shortened(rows).numpy()
    assert short.shape == (5, 5)
    assert short @ short.T == pytest.approx((rows @ rows.T).numpy(), rel=1e-9, abs=0)


def test_groups_keep_their_order_and_exceed_the_capacity_only_with_one_item():
    assert list(packed([2, 3, 1, 9, 0, 5], int, 5)) == [[2, 3], [1], [9], [0, 5]]
