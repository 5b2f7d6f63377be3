"""The bytes that an exchange needs."""

import pytest
import torch

from bench.verify.bounds import Reduction
from bench.verify.replay.traffic import needed_bytes, notes_on_excess


@pytest.mark.parametrize(("times", "buffers", "notes"), [(1.4, 0, 0), (2, 0, 1), (2, 8 * 10**6, 0)])
def test_twice_the_bytes_are_noted_unless_they_are_the_buffers(times, buffers, notes):
    reduction, sizes = Reduction(torch.float32, 2, 2, traffic=2), [10**6]
    needed = needed_bytes(reduction, sizes, passes=1)
    assert (needed, len(notes_on_excess(reduction, sizes, times * 8e6, needed, buffers))) == (8e6, notes)
