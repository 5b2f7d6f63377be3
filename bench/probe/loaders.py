"""Reads a DataLoader: its samples before collation, the indices that it takes, and how its order is chosen.

A listener gets a loader from `on_iterate`. If it makes the real iterator inside `recording_samples`, that
gives `Collated` batches, which bring their samples along from the loader's workers.
"""

import inspect
import linecache
import os
import re
from collections import deque
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from types import ModuleType
from typing import Any, NamedTuple, Self

import numpy as np
import xxhash
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    default_collate,
    default_convert,
)
from torch.utils.weak import WeakIdKeyDictionary

from bench.probe import frames, generators
from bench.probe.hooks import Hook, Listener, Loader
from bench.probe.mailbox import dumps
from bench.probe.private.data import FETCH, MAKE_ITERATOR, NEXT_INDICES, index_sampler, remaining_indices
from bench.system.patching import around, once_imported

_MOST_NESTED_SAMPLERS = 4
_WITH_A_LITERAL = re.compile(r"set_epoch\((epoch\s*=)?\s*\d+\s*\)")
_SETS_A_LITERAL = re.compile(r"(epoch|seed)\s*=\s*\d+\s*([,)#]|$)")
_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"


class LoaderIterator:
    """What a script gets in the place of a loader's iterator. Further attributes are those of `real`."""

    def __init__(self, loader: Loader, fetch: Callable[[], Any], real: Any = None) -> None:
        self._loader = loader
        self._fetch = fetch
        self._real = real

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._fetch()

    def __len__(self) -> int:
        return DataLoader.__len__(self._loader) if self._real is None else len(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)


class Collated(NamedTuple):
    """A batch as the script would get it, and what it was made of."""

    batch: Any
    size: int
    samples: bytes | None  # pickled, if they can be
    hashes: list[int]  # of a stream's samples
    drawn_from: dict[str, int]  # the generators that the dataset moved, with their states
    pickled: bytes | None  # the batch, if the script has a collation of its own

    @property
    def identities(self) -> list[int]:
        """A number for each sample. One that cannot be hashed is taken to be unlike every other."""
        return self.hashes or [digest(os.urandom(16)) for _ in range(self.size)]


@dataclass
class _RecordingCollate:
    """Takes the place of a `collate_fn`, and so runs in the loader's workers."""

    collate: Callable[[Any], Any]
    is_batched: bool
    is_stream: bool
    states_before: dict[str, int] | None = None

    def __call__(self, loaded: Any) -> Collated:
        samples = loaded if self.is_batched else [loaded]
        content, hashes, drawn_from, pickled = None, [], {}, None
        with suppress(Exception):  # without these the twin reads its own dataset, and knows that it does
            drawn_from = generators.moved_since(self.states_before) if self.states_before else {}
            content = dumps(loaded)
            hashes = [digest(dumps(sample)) for sample in samples] if self.is_stream else []
        size = len(samples) if isinstance(samples, Sized) else 1
        batch = self.collate(loaded)
        if self.collate not in (default_collate, default_convert):
            with suppress(Exception):
                pickled = dumps(batch)
        return Collated(batch, size, content, hashes, drawn_from, pickled)


@contextmanager
def recording_samples(loader: Loader) -> Iterator[None]:
    """Make an iterator that is made in this block give `Collated` batches."""
    collate = loader.collate_fn
    loader.collate_fn = _RecordingCollate(collate, loader.batch_sampler is not None, is_stream(loader))
    try:
        yield
    finally:
        loader.collate_fn = collate


def follow_other_iterators(listener: Listener, *others: Listener) -> None:
    """Tell of the iterators that do not come from `DataLoader.__iter__`, for the rest of the process's life.

    A subclass may make one itself, and torchdata's `StatefulDataLoader` calls none of its parent's methods.
    The `others` only hear of new loaders.
    """

    def iterate(original: Hook, loader: Loader) -> Iterator[Any]:
        return listener.on_iterate(loader, partial(original, loader))

    @around(*MAKE_ITERATOR)
    def _(original: Hook, loader: Loader) -> Any:
        is_in_iter = frames.caller().f_globals.get("__name__") == DataLoader.__module__
        return original(loader) if is_in_iter else iterate(original, loader)

    def construct(original: Hook, loader: Loader, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        for each in (listener, *others):
            each.on_new_loader(loader)

    def follow_stateful(module: ModuleType) -> None:
        around(module.StatefulDataLoader, "__init__")(construct)
        around(module.StatefulDataLoader, "__iter__")(iterate)

    once_imported(_STATEFUL, follow_stateful)


@dataclass
class Sampled:
    """The batches of indices that an iterator has taken in this epoch, and the source of the rest."""

    rest: Iterator[Any]
    taken: list[Any] = field(default_factory=list)


def sampled_by(iterator: Any) -> Sampled | None:
    """Return what a loader's real iterator has taken since `track_sampling`, if anything."""
    return getattr(iterator, "lockstep_sampled", None)


def track_sampling() -> None:
    """Keep each iterator's indices, and fill in `Collated.drawn_from`, for the rest of the process's life."""

    @around(*NEXT_INDICES)
    def _(original: Callable[[Any], Any], iterator: Any) -> Any:
        sampled, rest = sampled_by(iterator), remaining_indices(iterator)
        if sampled is None or sampled.rest is not rest:  # persistent workers begin a new epoch
            sampled = iterator.lockstep_sampled = Sampled(rest)
        sampled.taken.append(original(iterator))
        return sampled.taken[-1]

    @around(*FETCH)
    def _(original: Callable[..., Any], fetcher: Any, indices: Any) -> Any:
        if isinstance(fetcher.collate_fn, _RecordingCollate):
            fetcher.collate_fn.states_before = generators.state_hashes()
        return original(fetcher, indices)


class OrderChoices(Listener):
    """Follows `set_epoch`, on torch's sampler and on any other sampler or dataset that has one.

    It also counts the other ways in which a script may choose an epoch's order: by assigning to the sampler's
    `epoch` or `seed`, by making a sampler with a computed seed, or by seeding a `RandomSampler`'s generator.
    A number that is written out in the script is the same in each epoch, and so is no choice.
    """

    def __init__(self) -> None:
        self.last_set_epoch: str | None = None  # its last argument that the script had computed
        self.set_epoch_calls = 0
        self.other_choices = 0
        self._classes: set[type] = set()
        self._is_in_set_epoch = False
        self._follow(DistributedSampler)
        signature = inspect.signature(DistributedSampler.__init__)

        @around(DistributedSampler, "__init__")
        def _(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            original(*args, **kwargs)
            if "seed" in signature.bind(*args, **kwargs).arguments:
                self.other_choices += not _is_called_with(_SETS_A_LITERAL)

    def on_new_loader(self, loader: Loader) -> None:
        for holder in with_set_epoch(loader):
            self._follow(type(holder))

    def begin_epoch(self, loader: Loader) -> None:
        """Count a `RandomSampler` as a choice, since the script may have seeded its generator."""
        if not with_set_epoch(loader):
            self.other_choices += any(isinstance(sampler, RandomSampler) for sampler in _samplers_of(loader))

    def _follow(self, kind: type) -> None:
        if kind in self._classes or not inspect.isfunction(inspect.getattr_static(kind, "set_epoch", None)):
            return
        self._classes.add(kind)

        @around(kind, "__setattr__")
        def _(original: Callable[..., None], holder: Any, name: str, value: Any) -> None:
            is_changed = name in ("epoch", "seed") and name in getattr(holder, "__dict__", ())
            if is_changed and not self._is_in_set_epoch:
                self.other_choices += not _is_called_with(_SETS_A_LITERAL)
            original(holder, name, value)

        @around(kind, "set_epoch")
        def _(original: Callable[..., Any], holder: Any, *args: Any, **kwargs: Any) -> Any:
            was_inside = self._is_in_set_epoch
            self.set_epoch_calls += not was_inside
            if not (was_inside or _is_called_with(_WITH_A_LITERAL)):
                self.last_set_epoch = ", ".join(map(str, [*args, *kwargs.values()]))
            self._is_in_set_epoch = True  # a wrapper passes the call on
            try:
                return original(holder, *args, **kwargs)
            finally:
                self._is_in_set_epoch = was_inside


def _is_called_with(source: re.Pattern[str]) -> bool:
    caller = frames.caller()
    return bool(source.search(linecache.getline(caller.f_code.co_filename, caller.f_lineno)))


class DatasetNumbers(Listener):
    """Numbers datasets from 1, in the order of their first loaders.

    Frameworks make a loader anew to shard it, so only its dataset names a loader alike in every process.
    """

    def __init__(self) -> None:
        self._count = count(1)
        self._numbers = WeakIdKeyDictionary()
        self._latest_lists: deque[tuple[Any, int]] = deque(maxlen=8)  # which cannot be referred to weakly

    def on_new_loader(self, loader: Loader) -> None:
        self.of(loader)

    def of(self, loader: Loader) -> int:
        dataset: Any = loader.dataset
        if type(dataset).__name__ == "IterableDatasetShard":  # which Accelerate adds only for several ranks
            dataset = dataset.dataset
        if type(dataset).__weakrefoffset__:
            if dataset not in self._numbers:
                self._numbers[dataset] = next(self._count)
            return int(self._numbers[dataset])
        if not any(other is dataset for other, _ in self._latest_lists):
            self._latest_lists.append((dataset, next(self._count)))
        return next(number for other, number in self._latest_lists if other is dataset)


def digest(content: bytes) -> int:
    """Return a hash that fits int64."""
    return xxhash.xxh3_64_intdigest(content) >> 1


def is_stream(loader: Loader) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def with_set_epoch(loader: Loader) -> list[Any]:
    """Return those of a loader's dataset and samplers that have `set_epoch`."""
    return [each for each in (loader.dataset, *_samplers_of(loader)) if hasattr(type(each), "set_epoch")]


def is_shuffled(loader: Loader) -> bool:
    """Return whether one of a loader's samplers says that it shuffles."""
    samplers = _samplers_of(loader)
    return any(isinstance(each, RandomSampler) or getattr(each, "shuffle", None) is True for each in samplers)


def epoch_length(loader: Loader) -> int | None:
    """Return the batches of an epoch, if the loader states them itself since its sampler repeats for ever."""
    if is_stream(loader) or isinstance(index_sampler(loader), Sized):
        return None
    return size_of(loader) if type(loader).__len__ is not DataLoader.__len__ else None


def size_of(container: Any) -> int | None:
    """Return the length of a dataset or a sampler, or None if it has none."""
    with suppress(Exception):
        return len(container)
    return None


def distributed_sampler(loader: Loader) -> Any:
    """Return that one of a loader's samplers which is made to give each rank a share, or None."""
    names = "num_replicas", "num_processes", "world_size"
    return next((each for each in _samplers_of(loader) if any(hasattr(each, name) for name in names)), None)


def share_of(loader: Loader, world_size: int) -> tuple[int, int] | None:
    """Return how many samples a loader gives and how many there are, if it gives just one rank's share."""
    dataset = loader.dataset
    if type(dataset) is Subset and getattr(dataset.indices, "step", 1) == world_size:
        return len(dataset), size_of(dataset.dataset) or 0
    whole, batches = size_of(dataset), size_of(index_sampler(loader))
    if not (whole and batches and distributed_sampler(loader)):
        return None
    sizes = [getattr(each, "batch_size", None) for each in (loader, *_samplers_of(loader))]
    batch_size = next(filter(None, sizes), None)
    if not batch_size or (batches - 1) * batch_size > whole / world_size or batches * batch_size >= whole:
        return None
    return min(batches * batch_size, -(-whole // world_size)), whole


def whole_numbers(indices: Any) -> list[int] | None:
    """Return a batch's indices, or None if the sampler gives keys of another kind."""
    with suppress(ValueError, TypeError):
        array = np.atleast_1d(np.asarray(indices))
        if array.dtype.kind in "iu" and array.ndim == 1:
            return list(array.tolist())
    return None


def _samplers_of(loader: Loader) -> Iterator[Any]:
    """Yield a loader's samplers from the outside in, as a batch sampler holds a sampler."""
    sampler = index_sampler(loader)
    for _ in range(_MOST_NESTED_SAMPLERS):
        yield sampler
        inner = (getattr(sampler, name, None) for name in ("batch_sampler", "sampler"))
        sampler = next((found for found in inner if found is not None), None)
        if sampler is None:
            return
