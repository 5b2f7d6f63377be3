"""A loader's samples before collation, and the listing of its epoch."""

import pickle
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, Subset
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.weak import WeakIdKeyDictionary

from bench.system.patching import around
from bench.verify.twin import generators
from bench.verify.twin.mailbox import dumps
from bench.workloads.data import seed_everything

Loader = DataLoader[Any]
MOST_SAMPLES_LISTED = 4_000_000
_MOST_NESTED = 4
_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError)


class Collated(NamedTuple):
    batch: Any
    size: int
    samples: bytes | None
    hashes: list[int]  # of a stream's samples
    drawn_from: dict[str, int]  # the generators that the dataset moved, with their states


@dataclass
class _RecordingCollate:
    """It runs in the loader's workers."""

    collate: Callable[[Any], Any]
    is_batched: bool
    is_stream: bool
    states_before: dict[str, int] | None = None

    def __call__(self, loaded: Any) -> Collated:
        before, samples = self.states_before, loaded if self.is_batched else [loaded]
        drawn = {
            name: now for name, now in generators.state_hashes().items() if before and before[name] != now
        }
        content, hashes = None, []
        with suppress(*_UNPICKLABLE):
            content = dumps(loaded)
            hashes = [digest(dumps(sample)) for sample in samples] if self.is_stream else []
        return Collated(self.collate(loaded), len(samples), content, hashes, drawn)


def track_dataset_draws() -> None:
    @around(_MapDatasetFetcher, "fetch")
    def _(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        if isinstance(fetcher.collate_fn, _RecordingCollate):
            fetcher.collate_fn.states_before = generators.state_hashes()
        return original(fetcher, indices)


@contextmanager
def recording_samples(loader: Loader) -> Iterator[None]:
    """An iterator that is made meanwhile gives `Collated` batches."""
    collate = loader.collate_fn
    loader.collate_fn = _RecordingCollate(collate, loader.batch_sampler is not None, is_stream(loader))
    try:
        yield
    finally:
        loader.collate_fn = collate


class DatasetNumbers:
    """Frameworks make a loader anew to shard it, so a loader is known by its dataset."""

    def __init__(self) -> None:
        self._numbers, self._count = WeakIdKeyDictionary(), 0
        self._lists: list[tuple[Any, int]] = []  # and the like, which cannot be referred to weakly

    def track(self) -> None:
        @around(DataLoader, "__init__")
        def _(original: Callable[..., None], loader: Loader, *arguments: Any, **named: Any) -> None:
            original(loader, *arguments, **named)
            self.of(loader)

    def of(self, loader: Loader) -> int:
        dataset = loader.dataset
        if type(dataset).__name__ == "IterableDatasetShard":  # which Accelerate adds only for several ranks
            dataset = dataset.dataset  # type: ignore[attr-defined]
        if not type(dataset).__weakrefoffset__:
            if (known := next((n for other, n in self._lists if other is dataset), None)) is None:
                known = self._next()
                self._lists = [*self._lists[-7:], (dataset, known)]
            return known
        if dataset not in self._numbers:
            self._numbers[dataset] = self._next()
        return int(self._numbers[dataset])

    def _next(self) -> int:
        self._count += 1
        return self._count


def digest(content: bytes) -> int:
    return xxhash.xxh3_64_intdigest(content) >> 1  # so that it fits int64


def is_stream(loader: Loader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def samplers_of(loader: Loader) -> Iterator[Any]:
    """From the outside in, as a batch sampler holds a sampler."""
    sampler = loader._index_sampler
    for _ in range(_MOST_NESTED):
        yield sampler
        inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
        if (sampler := next((found for found in inner if found is not None), None)) is None:
            return


def is_shuffled(loader: Loader) -> bool:
    return any(
        isinstance(s, RandomSampler) or getattr(s, "shuffle", None) is True for s in samplers_of(loader)
    )


def whole_numbers(indices: Any) -> list[int] | None:
    """A batch's indices, unless the sampler gives keys of another kind."""
    with suppress(ValueError, TypeError):
        if (array := np.atleast_1d(np.asarray(indices))).dtype.kind in "iu" and array.ndim == 1:
            return list(array.tolist())
    return None


def list_indices(dataset: Any, batches: Iterable[Any]) -> tuple[NDArray[np.int64], int] | None:
    """The indices beneath any `Subset`, and a digest of what they index. None for an epoch without an end."""
    listed: list[int] = []
    for batch in islice(batches, MOST_SAMPLES_LISTED):
        if (indices := whole_numbers(batch)) is None or len(listed) + len(indices) >= MOST_SAMPLES_LISTED:
            return None
        listed += indices
    samples = np.array(listed, np.int64)
    while type(dataset) is Subset:
        samples, dataset = np.asarray(dataset.indices, np.int64)[samples], dataset.dataset
    return samples, _dataset_digest(dataset)


def _dataset_digest(dataset: Any) -> int:
    """Of a few samples, with any augmentation seeded. One that cannot be taken is unlike every other."""
    seed_everything(0)
    try:
        return digest(dumps([len(dataset), *(dataset[index] for index in {0, len(dataset) - 1})]))
    except Exception:
        return digest(np.random.default_rng().bytes(8))
