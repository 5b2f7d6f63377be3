"""Draws that no listener has seen are traced to their generator."""

import random

import numpy as np
import torch

from bench.probe.generators import TORCH, UnseenDraws


def test_only_a_draw_after_the_set_up_and_outside_a_seen_block_counts():
    unseen = UnseenDraws()
    np.random.rand()
    unseen.restart()
    torch.rand(1)
    with unseen.seen():
        random.random()
    assert (unseen.take(), unseen.take()) == ({TORCH}, set())
