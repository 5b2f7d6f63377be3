"""A loader's samples before collation, and what its samplers are."""

import inspect
import linecache
import os
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import xxhash
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.weak import WeakIdKeyDictionary

from bench.system.patching import around
from bench.verify.twin import generators
from bench.verify.twin.mailbox import dumps

Loader = DataLoader[Any]
_MOST_NESTED = 4
_WITH_A_LITERAL = re.compile(r"set_epoch\((epoch\s*=)?\s*\d+\s*\)")
_SETS_A_LITERAL = re.compile(r"(epoch|seed)\s*=\s*\d+\s*([,)#]|$)")
_UNPICKLABLE = (pickle.PicklingError, TypeError, AttributeError, RuntimeError)


class Collated(NamedTuple):
    batch: Any
    size: int
    samples: bytes | None
    hashes: list[int]  # of a stream's samples
    drawn_from: dict[str, int]  # the generators that the dataset moved, with their states

    @property
    def identities(self) -> list[int]:
        """A sample that cannot be hashed is taken to be unlike every other."""
        return self.hashes or [digest(os.urandom(16)) for _ in range(self.size)]


@dataclass
class _RecordingCollate:
    """It runs in the loader's workers."""

    collate: Callable[[Any], Any]
    is_batched: bool
    is_stream: bool
    states_before: dict[str, int] | None = None

    def __call__(self, loaded: Any) -> Collated:
        before, samples = self.states_before, loaded if self.is_batched else [loaded]
        drawn = {n: now for n, now in generators.state_hashes().items() if before[n] != now} if before else {}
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


def fetch_hashes(loader: Loader, indices: Any) -> list[int]:
    """Read one batch of a map-style dataset in this process, and hash its samples."""
    is_batched = loader.batch_sampler is not None
    loaded = _MapDatasetFetcher(loader.dataset, is_batched, lambda samples: samples, False).fetch(indices)
    return [digest(dumps(sample)) for sample in (loaded if is_batched else [loaded])]


class SetEpochCalls:
    """Follows `set_epoch`, on torch's sampler and on any other sampler or dataset that has one.

    It also counts the other ways in which a script may choose an epoch's order: by assigning to the sampler's
    `epoch` or `seed`, by making a sampler with a computed seed, or by seeding a `RandomSampler`'s generator.
    """

    def __init__(self) -> None:
        self.last_computed: str | None = None  # the last argument that was not written out as a number
        self.other_choices = 0
        self._classes: set[type] = set()
        self._is_inside = False

    def track(self) -> None:
        self._follow(DistributedSampler)
        signature = inspect.signature(DistributedSampler.__init__)

        @around(DistributedSampler, "__init__")
        def _(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
            original(*arguments, **named)
            if "seed" in signature.bind(*arguments, **named).arguments:
                self._count_choice(sys._getframe(2))

        @around(DataLoader, "__init__")
        def _(original: Callable[..., None], loader: Loader, *arguments: Any, **named: Any) -> None:
            original(loader, *arguments, **named)
            for holder in with_set_epoch(loader):
                self._follow(type(holder))

    def on_pass(self, loader: Loader) -> None:
        if not with_set_epoch(loader):
            self.other_choices += any(isinstance(sampler, RandomSampler) for sampler in samplers_of(loader))

    def _count_choice(self, caller: FrameType) -> None:
        line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
        self.other_choices += not _SETS_A_LITERAL.search(line)

    def _follow(self, kind: type) -> None:
        if kind in self._classes or not inspect.isfunction(inspect.getattr_static(kind, "set_epoch", None)):
            return
        self._classes.add(kind)

        @around(kind, "__setattr__")
        def _(original: Callable[..., None], holder: Any, name: str, value: Any) -> None:
            if name in ("epoch", "seed") and name in getattr(holder, "__dict__", ()) and not self._is_inside:
                self._count_choice(sys._getframe(2))
            original(holder, name, value)

        @around(kind, "set_epoch")
        def _(original: Callable[..., Any], holder: Any, *arguments: Any, **named: Any) -> Any:
            caller, was_inside = sys._getframe(2), self._is_inside
            line = linecache.getline(caller.f_code.co_filename, caller.f_lineno)
            if not (was_inside or _WITH_A_LITERAL.search(line)):
                self.last_computed = ", ".join(map(str, [*arguments, *named.values()]))
            self._is_inside = True  # a wrapper passes the call on
            try:
                return original(holder, *arguments, **named)
            finally:
                self._is_inside = was_inside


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


def with_set_epoch(loader: Loader) -> list[Any]:
    return [holder for holder in (loader.dataset, *samplers_of(loader)) if hasattr(type(holder), "set_epoch")]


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
