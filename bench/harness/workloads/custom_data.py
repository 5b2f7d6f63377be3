"""`dataset=custom`: the user's own map-style data set."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from bench.config.factories import Factory, user_code_errors
from bench.config.schema import DatasetConfig
from bench.errors import BadInput
from bench.harness.workloads.data import Batch, refuse_too_many
from bench.system.fork import in_child
from bench.system.gpus import use_gpu, visible_gpus
from bench.system.randomness import random_states, seed_everything
from bench.system.tensors import host_bytes
from bench.system.tensors.batches import mapped, tensors_in

_SAMPLES_HASHED = 32
# So that a sample's augmentation and the model's dropout do not draw the same numbers.
_OTHER_STREAM = 0x9E3779B9


@dataclass(frozen=True)
class _Part:
    samples: Any
    count: int

    def __len__(self) -> int:
        return self.count


@dataclass(frozen=True)
class CustomData:
    """Where there are GPUs, the launcher learns only these facts, and each rank calls the factory itself."""

    factory: Factory
    config: DatasetConfig
    train: range
    test: range
    classes: int | None
    shape: tuple[int, ...]
    sha256: str
    _samples: list["_Samples"] = field(default_factory=list)  # once this process has them

    @classmethod
    def of(cls, factory: Factory, config: DatasetConfig, gpu: str | None) -> "CustomData":
        def made() -> "CustomData":
            found = _Samples.of(factory, config)
            counts = range(len(found.train)), range(len(found.test))
            return cls(factory, config, *counts, found.classes, found.shape, found.sha256, [found])

        def facts() -> "CustomData":
            use_gpu(gpu)
            return replace(made(), _samples=[])

        return in_child(facts) if visible_gpus() else made()

    def open(self) -> None:
        if not self._samples:
            if (found := _Samples.of(self.factory, self.config)).sha256 != self.sha256:
                raise BadInput(
                    f"{self.factory} gives other samples each time it is called, so the ranks would not "
                    "agree. Draw only from torch's, numpy's or Python's global generator."
                )
            self._samples.append(found)

    def batch(
        self, indices: NDArray[np.int64], *, test: bool, seed: int, dtype: torch.dtype, augment: str
    ) -> Batch:
        return self._samples[0].batch(indices, test=test, seed=seed, dtype=dtype)

    def as_one(
        self, parts: Sequence[tuple[NDArray[np.int64], int]], dtype: torch.dtype
    ) -> tuple[Batch, bool]:
        """Each part's samples under its seed, collated together; and whether that drew at random."""
        source = self._samples[0]
        samples = [sample for indices, seed in parts for sample in source.draw(indices, False, seed)]
        before = random_states()
        batch = source.collate(samples, False, dtype)
        return batch, random_states() != before


@dataclass(frozen=True)
class _Samples:
    factory: Factory
    train: _Part
    test: _Part
    classes: int | None

    @classmethod
    def of(cls, factory: Factory, config: DatasetConfig) -> Self:
        seed_everything(0)  # like a real set, it does not depend on the run's seed
        made = factory()
        if isinstance(made, Mapping) and "train" in made:
            made = (
                made["train"],
                next((made[key] for key in ("test", "validation", "val") if key in made), None),
            )
        train, test = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
        parts: list[_Part] = []
        dataset: Any
        for key, dataset, most in (
            ("samples", train, config.samples),
            ("test_samples", test, config.test_samples),
        ):
            dataset = [] if dataset is None and parts else dataset
            is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
            if not is_indexed or isinstance(
                dataset, IterableDataset | DataLoader | Tensor | np.ndarray | str
            ):
                raise factory.wrong(dataset, "a Dataset with __len__ and __getitem__, or two: (train, test)")
            with user_code_errors(f"{factory} has no length", "Mend its __len__"):
                count = len(dataset)
            if (most or 0) > count:
                raise BadInput(f"dataset.{key}={most} is more than {factory} has. Use {count} or fewer.")
            parts.append(_Part(dataset, count if most is None else most))
            refuse_too_many(key, parts[-1].count, factory)
        if not parts[0]:
            raise BadInput(f"{factory} has no training samples. Mend that, or dataset.args.")
        named = getattr(train, "classes", None)  # as torchvision's sets have
        data = cls(
            factory, parts[0], parts[1], config.classes or (len(named) if isinstance(named, list) else None)
        )
        if data.sha256 != data._digest():
            raise BadInput(
                f"{factory} gives other samples when it is read again under the same seed, so no step could "
                f"be replayed. In __getitem__, draw only from torch's, numpy's or Python's global generator."
            )
        return data

    @cached_property
    def shape(self) -> tuple[int, ...]:
        first = self.batch(np.arange(1), test=False, seed=0, dtype=torch.float32)
        return tuple(next(tensors_in(first), torch.empty(0)).shape[1:])

    @cached_property
    def sha256(self) -> str:
        """Of its sizes and of a few samples spread over it: reading all might take hours."""
        return self._digest()

    def batch(self, indices: NDArray[np.int64], *, test: bool, seed: int, dtype: torch.dtype) -> Batch:
        return self.collate(self.draw(indices, test, seed), test, dtype)

    def draw(self, indices: NDArray[np.int64], test: bool, seed: int) -> list[Any]:
        seed_everything(seed ^ _OTHER_STREAM)
        return [(self.test if test else self.train).samples[index] for index in indices.tolist()]

    def collate(self, samples: list[Any], test: bool, dtype: torch.dtype) -> Batch:
        batch = getattr((self.test if test else self.train).samples, "collate_fn", default_collate)(samples)
        return mapped(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, batch)

    def _digest(self) -> str:
        digest = hashlib.sha256(b"%d,%d" % (len(self.train), len(self.test)))
        fix = "Mend that. Samples of unequal size need a collate_fn method on the data set"
        for test, part in enumerate((self.train, self.test)):
            if indices := range(0, len(part), 1 + len(part) // _SAMPLES_HASHED):
                with user_code_errors(f"{self.factory} gave no batch", fix):
                    batch = self.batch(np.array(indices), test=bool(test), seed=0, dtype=torch.float64)
                    for tensor in tensors_in(batch):
                        digest.update(host_bytes(tensor).data)
        return digest.hexdigest()
