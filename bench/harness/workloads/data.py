"""What a data set must offer, and the batches that it gives."""

from collections.abc import Sized
from typing import Any, Protocol

import numpy as np
import psutil
import torch
from numpy.typing import NDArray

from bench.errors import BadInput

MAX_SAMPLES = 10**9

# Tensors in lists, tuples or dicts, with the samples along their first axis.
Batch = Any


class Data(Protocol):
    @property
    def train(self) -> Sized: ...

    @property
    def test(self) -> Sized: ...

    @property
    def shape(self) -> tuple[int, ...]:
        """Of a sample's input."""

    @property
    def classes(self) -> int | None: ...

    @property
    def sha256(self) -> str: ...

    def batch(
        self, indices: NDArray[np.int64], *, test: bool, seed: int, dtype: torch.dtype, augment: str
    ) -> Batch:
        """The same for the same arguments, in any process."""


def refuse_too_many(key: str, samples: int, source: object) -> None:
    """An epoch's order is held in memory, at eight bytes a sample."""
    if samples > (most := min(MAX_SAMPLES, psutil.virtual_memory().total // 8)):
        where = "" if most == MAX_SAMPLES else " in this machine's memory"
        raise BadInput(
            f"{source} has {samples:,} samples, and the limit is {most:,}{where}. "
            f"Use only the first of them, such as dataset.{key}=1000000."
        )
