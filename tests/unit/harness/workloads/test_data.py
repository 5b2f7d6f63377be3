"""The batches of each kind of data."""

import numpy as np
import torch

from bench.config.hydra_config import compose
from bench.harness.workloads.data import IGNORED, Text
from bench.harness.workloads.datasets import load_data
from bench.harness.workloads.plan import Plan
from bench.harness.workloads.workload import Workload


def test_augmentation_shifts_by_up_to_four_pixels_and_flips_some():
    line = ["dataset=synthetic", "dataset.samples=64", "batch_size=64", "nodes=1"]
    config = compose([*line, "augment=crop_flip"])
    data = load_data(config.dataset, None)
    augmented, usual = Workload.of(config, data), Workload.of(compose(line), data)
    (batch,) = Plan.of(config, 64).step(0).batches
    padded = torch.nn.functional.pad(usual.load(batch)[0], [4] * 4, value=-0.5 / 0.2)
    moves = []
    for image, original in zip(augmented.load(batch)[0], padded, strict=True):
        (move,) = [
            (top, left, flip)
            for top, left, flip in np.ndindex(9, 9, 2)
            if torch.allclose(original[:, top : top + 32, left : left + 32].flip([2] * flip), image)
        ]
        moves.append(move)
    assert [set(values) for values in zip(*moves, strict=True)] == [set(range(9)), set(range(9)), {0, 1}]


def test_a_line_of_text_repeats_its_words_and_its_padding_has_no_labels():
    tokens, labels = Text(50, 0).batch(np.arange(50), test=False, seed=0, dtype=torch.float32, augment="none")
    for line, following in zip(tokens.tolist(), labels.tolist(), strict=True):
        words = line[: line.index(254)]
        assert following == [*words[1:], 254, *words, 255] + [IGNORED] * (32 - 2 * len(words))
