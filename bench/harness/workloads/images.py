"""A set of images, and its batches."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

CROP_PADDING = 4


class DataError(Exception):
    """A data file is missing or damaged. The caller adds the key and the fix."""


class OnDisk(Protocol):
    shape: tuple[int, ...]

    def __getitem__(self, indices: NDArray[np.int64] | slice) -> NDArray[np.uint8]: ...

    def to_hash(self) -> Iterator[bytes]: ...


Pixels = NDArray[np.uint8] | OnDisk


@dataclass(frozen=True)
class Split:
    pixels: Pixels  # samples, channels, height, width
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
            if isinstance(split.pixels, np.ndarray):
                digest.update(np.ascontiguousarray(split.pixels).reshape(-1).data)
            else:
                for content in split.pixels.to_hash():
                    digest.update(content)
            digest.update(split.labels.astype("<i8").tobytes())
        return digest.hexdigest()

    def batch(
        self, indices: NDArray[np.int64], *, test: bool, seed: int, dtype: torch.dtype, augment: str
    ) -> tuple[Tensor, Tensor]:
        split = self.test if test else self.train
        pixels = split.pixels[indices]
        if augment != "none":
            _augment(pixels, augment, np.random.default_rng(seed))
        # Through a flat view: numpy's strides for a single channel can look like channels_last to torch.
        images = torch.from_numpy(pixels.reshape(-1)).view(pixels.shape).to(dtype).div_(255)
        images.sub_(_by_channel(self.mean, dtype)).div_(_by_channel(self.std, dtype))
        return images, torch.from_numpy(split.labels[indices])


def _augment(pixels: NDArray[np.uint8], augment: str, random: np.random.Generator) -> None:
    count, _, height, width = pixels.shape
    if "crop" in augment:
        padded = np.pad(pixels, [(0, 0), (0, 0), (CROP_PADDING,) * 2, (CROP_PADDING,) * 2])
        for n, (top, left) in enumerate(random.integers(0, 2 * CROP_PADDING + 1, (count, 2))):
            pixels[n] = padded[n, :, top : top + height, left : left + width]
    if "flip" in augment:
        chosen = random.random(count) < 0.5
        pixels[chosen] = pixels[chosen, :, :, ::-1]


@cache
def _by_channel(values: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype).view(-1, 1, 1)
