"""A data set as it is held in memory."""

import hashlib
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


class DataError(Exception):
    """A data file is missing or damaged. The caller adds the key and the fix."""


@dataclass(frozen=True)
class Split:
    pixels: NDArray[np.uint8]  # samples, channels, height, width
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def first(self, count: int | None) -> "Split":
        return Split(self.pixels[:count], self.labels[:count])


@dataclass(frozen=True)
class Images:
    train: Split
    test: Split
    classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.train.pixels.shape[1:])

    @cached_property
    def sha256(self) -> str:
        """Of the samples themselves, so the same data has one checksum in every layout."""
        digest = hashlib.sha256()
        for split in (self.train, self.test):
            digest.update(np.ascontiguousarray(split.pixels).reshape(-1).data)
            digest.update(split.labels.astype("<i8").tobytes())
        return digest.hexdigest()
