"""The twin's loaders. One that trains gives the ranks' samples, under its own collation."""

import itertools
import pickle
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils.data import DataLoader

from bench.system.patching import around
from bench.verify.twin import epochs, generators, listing
from bench.verify.twin.epochs import Loader
from bench.verify.twin.frames import script_line
from bench.verify.twin.inputs import Inputs, Loaded
from bench.verify.twin.messages import Epoch, RankUpdate

_LOADERS_KEPT = 16


class Feeder(Protocol):
    @property
    def is_on(self) -> bool: ...

    def paused(self) -> Any: ...

    def ranks_inputs(self) -> Sequence[Inputs]: ...

    def look_ahead(self) -> None: ...

    def on_loaded(self, sizes: list[int], asked_for: int | None) -> None: ...

    def on_starved(self) -> None: ...


class _Iterator:
    def __init__(self, loader: Loader, batches: Iterator[Any]) -> None:
        self._loader, self._batches = loader, batches

    def __iter__(self) -> "_Iterator":
        return self

    def __next__(self) -> Any:
        return next(self._batches)

    def __len__(self) -> int:
        return DataLoader.__len__(self._loader)


class LoaderFeeding:
    def __init__(self, twin: Feeder, interleaved: bool) -> None:
        self._twin, self._interleaved = twin, interleaved
        self._datasets, self._numbers = epochs.DatasetNumbers(), itertools.count()
        # By rank 0's iterator: for each batch of the twin's, the ranks' that make it up.
        self._queues: dict[int, deque[list[Loaded]]] = defaultdict(deque)
        self._ended: set[int] = set()
        self._series: dict[int, int] = {}  # of rank 0's iterators that train
        self._fed: dict[int, Loader] = {}  # by series
        self._real_iter: Callable[[Loader], Iterator[Any]] = DataLoader.__iter__
        self._batches_for_each = 1.0  # of rank 0's
        self._trained_on: set[int] = set()  # datasets
        self.world_size = 1
        self.slices_batches = False

    def install(self) -> None:
        self._datasets.track()
        around(DataLoader, "__iter__")(self._iterate)
        around(DataLoader, "__len__")(self._length)

    def add(self, updates: Sequence[RankUpdate], ranks: Sequence[Inputs]) -> None:
        """One step's batches. They are paired from the last, since rank 0 may first have peeked at one."""
        self._ended |= ranks[0].ended_iterators
        self._trained_on |= {batch.dataset for batch in updates[0].batches}
        self._series |= {b.iterator: b.series for b in updates[0].batches if b.is_training}
        self.world_size = len(ranks)
        loaded = [inputs.batches for inputs in ranks]
        groups = [
            [batches[back] for batches in loaded if len(batches) >= -back]
            for back in range(-len(loaded[0]), 0)
        ]
        if groups and not any(loaded[1:]) and sum(update.rows for update in updates) > groups[-1][0].size:
            # Rank 0 loads a batch for each rank, and sends them out.
            groups = [loaded[0][start : start + len(ranks)] for start in range(0, len(groups), len(ranks))]
            self._batches_for_each = 1 / len(ranks)
        for group in groups:
            queue = self._queues[group[0].iterator]
            if len({batch.digest for batch in group}) == 1 and 0 < updates[0].rows < group[0].size:
                queue.append(group[:1])
                self.slices_batches = True
            elif self._interleaved:
                queue.extend([batch] for batch in group)
                self._batches_for_each = len(ranks)
            else:
                queue.append(group)

    def list_epochs(
        self, wanted: Collection[int], by_index: set[int], allowed: float, ranks_ended: Callable[[int], bool]
    ) -> dict[int, Epoch]:
        """List what each of those series of loaders would have given one process in an epoch."""
        listed = {}
        for series in self._fed.keys() & wanted:
            loader, seconds = self._fed[series], allowed / len(wanted)
            stream = partial(self._stream, loader)
            if epochs.is_stream(loader):
                source = listing.Listing(loader, stream(), by_content=True)
            else:
                source = listing.of_sampler(loader, _lazily(loader._index_sampler), series not in by_index)
            epoch = source.read(seconds)
            if not epoch.is_whole and ranks_ended(series):  # it has as much to read as all of them
                epoch = source.read(seconds * self.world_size)
            epoch = listing.with_further_draws(loader, epoch, seconds)
            listed[series] = replace(epoch, changes_order=listing.changes_order(loader, stream, seconds))
        return listed

    def _stream(self, loader: Loader) -> Iterator[list[int]]:
        loader._iterator = None  # persistent workers would go on with the dataset as they first got it
        with epochs.recording_samples(loader):
            real = self._real_iter(loader)
        yield from (collated.identities for collated in real)

    def _length(self, original: Callable[[Loader], int], loader: Loader) -> int:
        if not self._twin.is_on:
            return original(loader)
        lengths, dataset = self._twin.ranks_inputs()[0].lengths, self._datasets.of(loader)
        if (iterated := lengths.get((dataset, None))) is None or dataset not in self._trained_on:
            return original(loader)
        length = lengths.get((dataset, script_line()), iterated)
        return round(length * self._batches_for_each) if length == iterated else length

    def _iterate(self, original: Callable[[Loader], Any], loader: Loader) -> Any:
        if not self._twin.is_on or threading.current_thread() is not threading.main_thread():
            return original(loader)
        return _Iterator(loader, self._batches(next(self._numbers), loader))

    def _batches(self, number: int, loader: Loader) -> Iterator[Any]:
        if threading.current_thread() is threading.main_thread():
            self._twin.ranks_inputs()
        queue = self._queues.get(number)
        if not queue or any(batch.samples is None for batch in queue[0]):
            yield from self._natural(loader)
            return
        while True:
            for read in (self._twin.ranks_inputs, self._twin.look_ahead):
                if not queue and number not in self._ended:
                    read()
            if not queue:
                if number not in self._ended:
                    self._twin.on_starved()
                return
            if number in self._series and len(self._fed) < _LOADERS_KEPT:
                self._fed.setdefault(self._series[number], loader)
            yield self._collate(loader, queue.popleft())

    def _natural(self, loader: Loader) -> Iterator[Any]:
        with self._twin.paused():
            real = self._real_iter(loader)
        while True:
            with self._twin.paused():
                batch = next(real, real)
            if batch is real:
                return
            yield batch

    def _collate(self, loader: Loader, group: list[Loaded]) -> Any:
        with self._twin.paused():
            parts = [pickle.loads(batch.samples or b"") for batch in group]
            if len(parts) == 1:
                samples = parts[0]
            elif loader.batch_sampler is not None and isinstance(parts[0], list):
                samples = [sample for part in parts for sample in part]
            else:  # the dataset makes batches itself
                samples = pytree.tree_map(_concatenate, *parts)
            batch = loader.collate_fn(samples)
            generators.restore(group[0].generators)
        asked_for = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self._twin.on_loaded([part.size for part in group], asked_for)
        return batch


def _lazily(sampler: Iterable[Any]) -> Iterator[Any]:
    """Some samplers do all their work in `__iter__`, which then falls within the listing's time."""
    yield from sampler


def _concatenate(first: Any, *others: Any) -> Any:
    is_array = isinstance(first, Tensor | np.ndarray) and first.ndim
    if not is_array or any(other.shape[1:] != first.shape[1:] for other in others):
        return first
    return torch.cat([first, *others]) if isinstance(first, Tensor) else np.concatenate([first, *others])
