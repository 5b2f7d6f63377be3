"""The bytes that an exchange needs."""

import pytest
import torch

from bench.verify.bounds import Reduction
from bench.verify.replay.traffic import NeededBytes, Sent


@pytest.mark.parametrize(("times", "buffers", "notes"), [(1.4, 0, 0), (2, 0, 1), (2, 8 * 10**6, 0)])
def test_twice_the_bytes_are_noted_unless_they_are_the_buffers(times, buffers, notes):
    needed = NeededBytes(Reduction(torch.float32, 2, 2, traffic=2), [10**6], buffers=buffers)
    assert (needed.for_step(passes=1), len(list(needed.notes(Sent(times * 8e6, 1))))) == (8e6, notes)
