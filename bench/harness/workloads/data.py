"""The three kinds of data: images, made-up text, and the user's own data set.

Each has a `train` and a `test` part with a length, the `shape` of a sample's input, the number of `classes`
and a `sha256`. Its `batch` gives the same tensors for the same arguments in any process.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Protocol

import numpy as np
import psutil
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from bench.config.factories import Factory, user_code_errors
from bench.config.schema import DatasetConfig
from bench.errors import BadInput
from bench.harness.workloads.plan import Indices
from bench.system.devices import random_states, seed_everything
from bench.system.gpus import use_gpu, visible_gpus
from bench.system.processes import in_child
from bench.system.tensors import host_bytes, mapped, tensors_in

# A batch is tensors in lists, tuples or dicts, with the samples along their first axis.
Batch = Any
IGNORED = -100  # the label of padding, as in torch's cross_entropy

_MAX_SAMPLES = 10**9
_CROP_PADDING = 4
_SAMPLES_HASHED = 32
# This keeps a sample's augmentation from drawing the same numbers as the model's dropout.
_OTHER_STREAM = 0x9E3779B9
# Text has this many words, and two further tokens. The one that ends a line also pads it.
_WORDS = 254
_AGAIN = _WORDS
_END = _WORDS + 1
_MOST_WORDS_SAID = 16


class DataError(Exception):
    """A data file is missing or damaged. Whoever catches this adds the key and the fix."""


def validate_counts(config: DatasetConfig, train: int, test: int, source: object) -> None:
    """Refuse to take more samples than `source` has, or so many that an epoch's order would not fit."""
    most = min(_MAX_SAMPLES, psutil.virtual_memory().total // 8)  # An order takes eight bytes a sample.
    for key, count in (("samples", train), ("test_samples", test)):
        wanted = getattr(config, key)
        if wanted and wanted > count:
            raise BadInput(f"dataset.{key}={wanted} is more than {source} has. Use {count} or fewer.")
        if (count if wanted is None else wanted) > most:
            raise BadInput(
                f"{source} has {count:,} samples, and the limit is {most:,} on this machine. "
                f"Use only the first of them, such as dataset.{key}=1000000."
            )


class OnDisk(Protocol):
    """Pixels that are indexed like an array, but read only when they are asked for."""

    shape: tuple[int, ...]

    def __getitem__(self, indices: Indices | slice) -> NDArray[np.uint8]: ...

    def to_hash(self) -> Iterator[bytes]: ...


@dataclass(frozen=True)
class Split:
    """The training or the test part of a set of images."""

    pixels: NDArray[np.uint8] | OnDisk  # samples, channels, height, width
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def first(self, count: int | None) -> "Split":
        return Split(self.pixels[:count], self.labels[:count])


@dataclass(frozen=True)
class Images:
    """Labelled images, which are kept as bytes and normalised by channel as each batch is made."""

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
        """Hash the samples themselves, so that the same data has one checksum in every file format."""
        digest = hashlib.sha256()
        for split in (self.train, self.test):
            if isinstance(split.pixels, np.ndarray):
                digest.update(np.ascontiguousarray(split.pixels).reshape(-1).data)
            else:
                for content in split.pixels.to_hash():
                    digest.update(content)
            digest.update(split.labels.astype("<i8").tobytes())
        return digest.hexdigest()

    def batch(self, indices: Indices, *, test: bool, seed: int, dtype: torch.dtype, augment: str) -> Batch:
        split = self.test if test else self.train
        pixels = split.pixels[indices]
        if augment != "none":
            _augment(pixels, augment, np.random.default_rng(seed))
        # It goes through a flat view, since numpy's strides for one channel can look like channels_last.
        images = torch.from_numpy(pixels.reshape(-1)).view(pixels.shape).to(dtype).div_(255)
        images.sub_(_by_channel(self.mean, dtype)).div_(_by_channel(self.std, dtype))
        return images, torch.from_numpy(split.labels[indices])


def _augment(pixels: NDArray[np.uint8], augment: str, random: np.random.Generator) -> None:
    count, _, height, width = pixels.shape
    if "crop" in augment:
        padded = np.pad(pixels, [(0, 0), (0, 0), (_CROP_PADDING,) * 2, (_CROP_PADDING,) * 2])
        for n, (top, left) in enumerate(random.integers(0, 2 * _CROP_PADDING + 1, (count, 2))):
            pixels[n] = padded[n, :, top : top + height, left : left + width]
    if "flip" in augment:
        chosen = random.random(count) < 0.5
        pixels[chosen] = pixels[chosen, :, :, ::-1]


@cache
def _by_channel(values: tuple[float, ...], dtype: torch.dtype) -> Tensor:
    return torch.tensor(values, dtype=dtype).view(-1, 1, 1)


class Text:
    """Made-up lines of uneven length, each of which says its words and then says them again.

    A sample is a line's tokens, with the next tokens as its labels. The labels of the padding are ignored.
    """

    classes = _END + 1
    shape = (2 * _MOST_WORDS_SAID + 1,)

    def __init__(self, train: int, test: int) -> None:
        self.train = _lines(train, stream=1)
        self.test = _lines(test, stream=2)
        self.sha256 = hashlib.sha256(self.train.tobytes() + self.test.tobytes()).hexdigest()

    def batch(self, indices: Indices, *, test: bool, seed: int, dtype: torch.dtype, augment: str) -> Batch:
        lines = torch.from_numpy((self.test if test else self.train)[indices]).long()
        return lines[:, :-1], lines[:, 1:].masked_fill(lines[:, :-1] == _END, IGNORED)


def _lines(count: int, stream: int) -> NDArray[np.uint8]:
    random = np.random.RandomState(stream)
    lines = np.full((count, 2 * _MOST_WORDS_SAID + 2), _END, np.uint8)
    lengths = random.randint(1, _MOST_WORDS_SAID + 1, count)
    for length in range(1, _MOST_WORDS_SAID + 1):
        chosen = lengths == length
        # As in real text, a few words are most of it.
        words = (random.zipf(1.3, (chosen.sum(), length)) - 1) % _WORDS
        lines[chosen, : 2 * length + 1] = np.hstack([words, np.full((len(words), 1), _AGAIN), words])
    return lines


class CustomData:
    """The sets that the user's factory returns, and the facts about them that the launcher needs.

    Where there are GPUs, the launcher must not run the user's code. It then gets only the facts, from a
    child, and each process that needs samples calls the factory again in `open`.
    """

    def __init__(self, factory: Factory, config: DatasetConfig) -> None:
        self._factory = factory
        self._config = config
        seed_everything(0)  # Like a real set, it does not depend on the run's seed.
        self._sets = _train_and_test(factory)
        with user_code_errors(f"{factory} has no length", "Mend its __len__"):
            train, test = map(len, self._sets)
        validate_counts(config, train, test, factory)
        self.train = range(train)[: config.samples]
        self.test = range(test)[: config.test_samples]
        if not self.train:
            raise BadInput(f"{factory} has no training samples. Mend that, or dataset.args.")
        names = getattr(self._sets[0], "classes", None)  # torchvision's sets have them.
        self.classes = config.classes or (len(names) if isinstance(names, list) else None)
        self.sha256 = self._digest()
        if self._digest() != self.sha256:
            raise BadInput(
                f"{factory} gives other samples when it is read again under the same seed, so no step could "
                "be replayed. In __getitem__, draw only from torch's, numpy's or Python's global generator."
            )
        first = self.batch(np.arange(1), test=False, seed=0, dtype=torch.float32)
        self.shape = tuple(next(tensors_in(first), torch.empty(0)).shape[1:])

    @classmethod
    def of(cls, factory: Factory, config: DatasetConfig, gpu: str | None) -> "CustomData":
        def only_facts() -> CustomData:
            use_gpu(gpu)
            data = cls(factory, config)
            data._sets = []
            return data

        return in_child(only_facts) if visible_gpus() else cls(factory, config)

    def open(self) -> None:
        """Call the factory, unless this process has the samples already."""
        if self._sets:
            return
        again = CustomData(self._factory, self._config)
        if again.sha256 != self.sha256:
            raise BadInput(
                f"{self._factory} gives other samples each time it is called, so the ranks would not "
                "agree. Draw only from torch's, numpy's or Python's global generator."
            )
        self._sets = again._sets

    def batch(
        self, indices: Indices, *, test: bool, seed: int, dtype: torch.dtype, augment: str = "none"
    ) -> Batch:
        dataset = self._sets[1 if test else 0]
        return _collate(dataset, _draw(dataset, indices, seed), dtype)

    def as_one(self, parts: Sequence[tuple[Indices, int]], dtype: torch.dtype) -> tuple[Batch, bool]:
        """Draw each part under its seed and collate them together. Also return whether that was random."""
        samples = [sample for indices, seed in parts for sample in _draw(self._sets[0], indices, seed)]
        before = random_states()
        batch = _collate(self._sets[0], samples, dtype)
        return batch, random_states() != before

    def _digest(self) -> str:
        """Hash the sizes and a few samples from across each set, since reading all might take hours."""
        digest = hashlib.sha256(b"%d,%d" % (len(self.train), len(self.test)))
        fix = "Mend that. Samples of unequal size need a collate_fn method on the data set"
        for test, part in ((False, self.train), (True, self.test)):
            indices = np.array(part[:: 1 + len(part) // _SAMPLES_HASHED])
            if len(indices):
                with user_code_errors(f"{self._factory} gave no batch", fix):
                    for tensor in tensors_in(self.batch(indices, test=test, seed=0, dtype=torch.float64)):
                        digest.update(host_bytes(tensor).data)
        return digest.hexdigest()


def _train_and_test(factory: Factory) -> list[Any]:
    """Call the factory, which may return one set, a pair, or a dict of splits as `datasets` does."""
    made = factory()
    if isinstance(made, Mapping) and "train" in made:
        train = made["train"]
        test = next((made[key] for key in ("test", "validation", "val") if key in made), None)
    else:
        train, test = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    sets: list[Any] = [train, [] if test is None else test]
    for dataset in sets:
        is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
        if not is_indexed or isinstance(dataset, (IterableDataset, DataLoader, Tensor, np.ndarray, str)):
            raise factory.wrong(dataset, "a Dataset with __len__ and __getitem__, or two: (train, test)")
    return sets


def _draw(dataset: Any, indices: Indices, seed: int) -> list[Any]:
    seed_everything(seed ^ _OTHER_STREAM)
    return [dataset[index] for index in indices.tolist()]


def _collate(dataset: Any, samples: list[Any], dtype: torch.dtype) -> Batch:
    batch = getattr(dataset, "collate_fn", default_collate)(samples)
    return mapped(lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, batch)


Data = Images | Text | CustomData
