"""How tensors are read in blocks."""

import torch

from bench.verify.elementwise import Flat, packed


def test_tensors_read_as_one_vector_have_zeros_for_what_is_missing_or_held_elsewhere():
    tensors = [torch.tensor([[1, 2]]), None, torch.tensor([5, 6])]
    flat = Flat(tensors, [2, 1, 4], torch.float64, [range(2), range(1), range(1, 3)])
    assert flat.read(1, 8).tolist() == [2, 0, 0, 5, 6, 0, 0, 0]


def test_groups_keep_their_order_and_exceed_the_capacity_only_with_one_item():
    assert list(packed([2, 3, 1, 9, 0, 5], int, 5)) == [[2, 3], [1], [9], [0, 5]]
