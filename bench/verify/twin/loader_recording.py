"""A rank's loaders: what they give in training is kept for the twin, and what they give a test is not."""

import itertools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from torch.utils.data import DataLoader, DistributedSampler
from torch.utils.data.dataloader import _BaseDataLoaderIter
from torch.utils.weak import WeakIdKeyDictionary

from bench.system.patching import around
from bench.verify.twin import epochs, generators
from bench.verify.twin.epochs import Collated, Loader
from bench.verify.twin.frames import script_line
from bench.verify.twin.inputs import Inputs, Loaded
from bench.verify.twin.messages import Batch, Epoch

# More than this without a backward pass is no accumulation, but a pass over the data for its statistics.
_MOST_BATCHES_A_PASS = 1024
_MOST_BYTES_A_PASS = 2**30


@dataclass
class _Sampled:
    """The batches of indices that an iterator has taken so far, and the source of the rest."""

    rest: Iterator[Any]
    taken: list[Any] = field(default_factory=list)


@dataclass
class _Pass:
    """One pass over a loader."""

    number: int
    loader: Loader
    lacks_set_epoch: bool
    is_training: bool | None = None  # None until a backward pass or a test shows it
    sampled: _Sampled | None = None
    hashes: list[int] = field(default_factory=list)
    batches: int = 0
    batch_size: int = 0
    bytes_kept: int = 0
    has_ended: bool = False
    tests_seen: int = 0  # calls of a model outside training, as of its last batch


class _Iterator:
    def __init__(self, real: Any, fetch: Callable[[Any], Any]) -> None:
        self._real, self._fetch = real, fetch

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        return self._fetch(self._real)

    def __len__(self) -> int:
        return len(self._real)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_real"), name)


class LoaderRecording:
    def __init__(
        self, is_on: Callable[[], bool], loading: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._is_on, self._loading = is_on, loading
        self._datasets, self._numbers = epochs.DatasetNumbers(), itertools.count()
        self._fetched: list[tuple[_Pass, Batch, Loaded]] = []
        self._ended: set[int] = set()
        self._lengths: dict[tuple[int, str | None], int] = {}
        self._first_epoch: _Pass | None = None
        self._tests = 0
        self._with_set_epoch = WeakIdKeyDictionary()

    def install(self) -> None:
        self._datasets.track()
        epochs.track_dataset_draws()
        around(DataLoader, "__iter__")(self._iterate)
        around(DataLoader, "__len__")(self._length)
        around(_BaseDataLoaderIter, "_next_index")(_keep_index)
        around(DistributedSampler, "set_epoch")(self._set_epoch)

    def on_test_call(self) -> None:
        self._tests += 1

    def on_backward(self) -> None:
        for of_loader, _, _ in self._fetched:
            of_loader.is_training = True

    def take(self, inputs: Inputs) -> list[Batch]:
        """What was loaded since the last time."""
        fetched, self._fetched = self._fetched, []
        inputs.batches, inputs.lengths = [loaded for _, _, loaded in fetched], self._lengths
        inputs.ended_iterators, self._ended = self._ended, set()
        return [batch for _, batch, _ in fetched]

    def first_epoch(self) -> Epoch | None:
        """It uses up the sampler, so the script must not go on."""
        if not (first := self._first_epoch) or not first.sampled:
            return None
        if epochs.is_stream(first.loader):
            listed = (np.array(first.hashes, np.int64), 0) if first.has_ended and first.hashes else None
        else:
            batches = itertools.chain(first.sampled.taken, first.sampled.rest)
            listed = epochs.list_indices(first.loader.dataset, batches)
        return listed and Epoch(first.number, listed[0], first.batch_size, listed[1], first.lacks_set_epoch)

    def _set_epoch(self, original: Callable[..., None], sampler: Any, *arguments: Any, **named: Any) -> None:
        self._with_set_epoch[sampler] = None
        original(sampler, *arguments, **named)

    def _length(self, original: Callable[[Loader], int], loader: Loader) -> int:
        length = original(loader)
        if self._is_on():
            self._lengths[self._datasets.of(loader), script_line()] = length
        return length

    def _iterate(self, original: Callable[[Loader], Any], loader: Loader) -> Any:
        is_recorded = self._is_on() and threading.current_thread() is threading.main_thread()
        if not is_recorded:  # its persistent workers may still be recording
            return _Iterator(original(loader), lambda real: _batch_of(next(real)))
        with self._loading(), epochs.recording_samples(loader):
            real = original(loader)
            with suppress(TypeError, NotImplementedError):
                self._lengths[self._datasets.of(loader), None] = DataLoader.__len__(loader)
        lacks_set_epoch = any(
            type(sampler) is DistributedSampler and sampler.shuffle and sampler not in self._with_set_epoch
            for sampler in epochs.samplers_of(loader)
        )
        of_loader = _Pass(next(self._numbers), loader, lacks_set_epoch)
        return _Iterator(real, lambda real: self._fetch(of_loader, real))

    def _fetch(self, of_loader: _Pass, real: Any) -> Any:
        if threading.current_thread() is not threading.main_thread() or not self._is_on():
            return _batch_of(next(real))
        if of_loader.is_training is None and of_loader.batches and self._is_a_test(of_loader):
            of_loader.is_training = False
            self._fetched = [entry for entry in self._fetched if entry[0] is not of_loader]
        with self._loading():
            try:
                collated = next(real)
            except StopIteration:
                of_loader.has_ended = True
                self._ended.add(of_loader.number)
                raise
            if of_loader.is_training is not False and isinstance(collated, Collated):
                self._keep(of_loader, collated, real)
        return _batch_of(collated)

    def _is_a_test(self, of_loader: _Pass) -> bool:
        is_long = of_loader.batches >= _MOST_BATCHES_A_PASS or of_loader.bytes_kept > _MOST_BYTES_A_PASS
        return is_long or of_loader.tests_seen != self._tests

    def _keep(self, of_loader: _Pass, collated: Collated, real: Any) -> None:
        loader, number, content = of_loader.loader, of_loader.batches, collated.samples
        of_loader.sampled = sampled = getattr(real, "_sampled", None)
        indices = epochs.whole_numbers(sampled.taken[number]) if sampled else None
        of_loader.batches, of_loader.tests_seen = number + 1, self._tests
        of_loader.batch_size = max(of_loader.batch_size, collated.size)
        of_loader.bytes_kept += len(content or b"")
        of_loader.hashes += collated.hashes
        if of_loader.is_training:
            self._first_epoch = self._first_epoch or of_loader
        batch = Batch(
            of_loader.number,
            self._datasets.of(loader),
            number,
            indices,
            collated.drawn_from,
            epochs.is_shuffled(loader),
            bool(of_loader.is_training),
        )
        digest = epochs.digest(content or b"")
        loaded = Loaded(of_loader.number, collated.size, digest, content, generators.global_states())
        self._fetched.append((of_loader, batch, loaded))


def _keep_index(original: Callable[[Any], Any], iterator: Any) -> Any:
    sampled = getattr(iterator, "_sampled", None)
    if sampled is None or sampled.rest is not iterator._sampler_iter:  # persistent workers begin a new epoch
        sampled = iterator._sampled = _Sampled(iterator._sampler_iter)
    sampled.taken.append(indices := original(iterator))
    return indices


def _batch_of(fetched: Any) -> Any:
    return fetched.batch if isinstance(fetched, Collated) else fetched
