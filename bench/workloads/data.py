"""What a data set must offer, and the batches that it gives."""

import random
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, Protocol, cast

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor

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


def mapped(function: Callable[[Tensor], Tensor], batch: Batch) -> Batch:
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: mapped(function, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [mapped(function, item) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch


def tensors_in(batch: Batch) -> Iterator[Tensor]:
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(item)


def seed_everything(seed: int) -> None:
    """For the user's code, which may draw from any of the global generators."""
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():  # as it is in a process that has taken a GPU
        torch.cuda.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def random_states() -> object:
    """Of the host's global generators, to tell whether anything has drawn from them."""
    numpy = cast(Any, np.random.get_state(legacy=False))["state"]
    return (torch.get_rng_state().tolist(), numpy["key"].tolist(), numpy["pos"], random.getstate())
