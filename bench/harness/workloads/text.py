"""`dataset=text`: made-up lines of uneven length, each of which says its words and then says them again."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bench.harness.workloads.targets import IGNORED

MAX_LINES = 10**7
_WORDS, _MOST_SAID = 254, 16
_AGAIN, _END = _WORDS, _WORDS + 1  # the end also pads


@dataclass(frozen=True)
class Text:
    """A sample is a line's tokens, and as labels the next ones. Those of the padding are ignored."""

    train: NDArray[np.uint8]
    test: NDArray[np.uint8]
    classes: int = _END + 1
    shape: tuple[int, ...] = (2 * _MOST_SAID + 1,)

    @classmethod
    def of(cls, train: int, test: int) -> Self:
        """Like a real set, it does not depend on the run's seed."""
        return cls(_lines(train, stream=1), _lines(test, stream=2))

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.train.tobytes() + self.test.tobytes()).hexdigest()

    def batch(
        self, indices: NDArray[np.int64], *, test: bool, seed: int, dtype: torch.dtype, augment: str
    ) -> tuple[Tensor, Tensor]:
        lines = torch.from_numpy((self.test if test else self.train)[indices]).long()
        return lines[:, :-1], lines[:, 1:].masked_fill(lines[:, :-1] == _END, IGNORED)


def _lines(count: int, stream: int) -> NDArray[np.uint8]:
    random, lines = np.random.RandomState(stream), np.full((count, 2 * _MOST_SAID + 2), _END, np.uint8)
    lengths = random.randint(1, _MOST_SAID + 1, count)
    for length in range(1, _MOST_SAID + 1):
        chosen = lengths == length
        # As in real text, a few words are most of it.
        words = (random.zipf(1.3, (chosen.sum(), length)) - 1) % _WORDS
        lines[chosen, : 2 * length + 1] = np.hstack([words, np.full((len(words), 1), _AGAIN), words])
    return lines
