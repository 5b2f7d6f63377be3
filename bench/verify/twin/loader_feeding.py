"""The twin's loaders. One that trains gives the ranks' samples, under the twin's own collation.

The twin runs rank 0's code, so its n-th iterator corresponds to rank 0's n-th. An iterator of which the ranks
have posted no batches, such as an evaluation's, is left to read its own dataset.
"""

import itertools
import pickle
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from bench.probe import generators, loaders
from bench.probe.frames import script_line
from bench.probe.hooks import Listener, Loader, listening
from bench.probe.private.data import drop_persistent_workers, index_sampler
from bench.probe.private.tensors import map_leaves
from bench.verify.evidence.twin import Epoch, RankUpdate
from bench.verify.twin import listing
from bench.verify.twin.protocol import Inputs, Loaded

if TYPE_CHECKING:
    from bench.verify.twin.twin import Twin

_LOADERS_KEPT = 16

Begin = Callable[[], Iterator[Any]]  # makes a loader's real iterator


class LoaderFeeding(Listener):
    """Queues the ranks' batches, and gives them to the twin's iterators."""

    def __init__(self, twin: "Twin") -> None:
        self.world_size = 1
        self.slices_batches = False  # every rank loads the whole batch, and takes its slice
        self._twin = twin
        self._datasets = loaders.DatasetNumbers()
        self._iterators = itertools.count()
        # By iterator: for each batch of the twin's, the ranks' that make it up.
        self._queues: dict[int, deque[list[Loaded]]] = defaultdict(deque)
        self._ended: set[int] = set()  # the iterators that rank 0 has read to their end
        self._series: dict[int, int] = {}  # of each iterator that trains
        self._fed: dict[int, tuple[Loader, Begin]] = {}  # by series
        self._datasets_read: set[int] = set()  # by rank 0
        self._batches_for_each = 1.0  # of rank 0's

    def install(self) -> None:
        listening(self._datasets)
        listening(self)

    def add(self, updates: Sequence[RankUpdate], ranks: Sequence[Inputs]) -> None:
        """Queue the ranks' batches of one step."""
        self.world_size = len(ranks)
        self._ended |= ranks[0].ended_iterators
        self._datasets_read |= {batch.dataset for batch in updates[0].batches}
        self._series |= {batch.iterator: batch.series for batch in updates[0].batches if batch.is_training}
        first, *others = loaded = [inputs.batches for inputs in ranks]
        if first and not any(others) and sum(update.rows for update in updates) > first[-1].size:
            # Rank 0 loads a batch for each rank, and sends them out.
            groups = [first[start : start + len(ranks)] for start in range(0, len(first), len(ranks))]
            self._batches_for_each = 1 / len(ranks)
        else:  # they are paired from the last, since rank 0 may first have peeked at one.
            groups = [[own[back] for own in loaded if len(own) >= -back] for back in range(-len(first), 0)]
        for group in groups:
            queue = self._queues[group[0].iterator]
            if len({batch.digest for batch in group}) == 1 and 0 < updates[0].rows < group[0].size:
                queue.append(group[:1])
                self.slices_batches = True
            elif self._twin.spec.strategy.interleaved:
                queue.extend([batch] for batch in group)
                self._batches_for_each = len(ranks)
            else:
                queue.append(group)

    def on_length(self, loader: Loader, measure: Callable[[], int]) -> int:
        """Return the number of batches that the twin will be fed, since schedules are often made from it."""
        if not self._twin.is_on:
            return measure()
        lengths = self._twin.ranks().inputs[0].lengths
        dataset = self._datasets.of(loader)
        if (dataset, None) not in lengths or dataset not in self._datasets_read:
            return measure()
        iterated = lengths[dataset, None]
        length = lengths.get((dataset, script_line()), iterated)
        return round(length * self._batches_for_each) if length == iterated else length

    def on_iterate(self, loader: Loader, begin: Begin) -> Iterator[Any]:
        if not self._twin.is_on or threading.current_thread() is not threading.main_thread():
            return begin()
        return loaders.LoaderIterator(loader, self._batches(next(self._iterators), loader, begin).__next__)

    def _batches(self, iterator: int, loader: Loader, begin: Begin) -> Iterator[Any]:
        twin = self._twin
        if threading.current_thread() is threading.main_thread():
            twin.ranks()
        queue = self._queues.get(iterator)
        if not queue or any(batch.samples is None for batch in queue[0]):
            yield from self._own_batches(begin)
            return
        while True:
            if not (queue or iterator in self._ended):
                twin.ranks()
            if not (queue or iterator in self._ended):  # a framework may fetch a batch ahead
                twin.read(twin.step + 1)
            if not queue:
                if iterator not in self._ended:
                    twin.on_starved()
                return
            if iterator in self._series and len(self._fed) < _LOADERS_KEPT:
                self._fed.setdefault(self._series[iterator], (loader, begin))
            yield self._collate(loader, queue.popleft())

    def _own_batches(self, begin: Begin) -> Iterator[Any]:
        with self._twin.paused():
            real = begin()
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
                samples = map_leaves(_concatenate, *parts)
            batch = loader.collate_fn(samples)
            generators.restore(group[0].generators)
        asked_for = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self._twin.on_loaded([part.size for part in group], asked_for)
        return batch

    def list_epochs(
        self, wanted: Collection[int], by_index: set[int], allowed: float, is_whole: Callable[[int], bool]
    ) -> dict[int, Epoch]:
        """List what each wanted series of loaders would have given one process in an epoch.

        `is_whole` says whether the ranks came to the end of theirs.
        """
        listed = {}
        for series in self._fed.keys() & wanted:
            loader, begin = self._fed[series]
            seconds = allowed / len(wanted)
            stream = partial(_stream, loader, begin)
            if loaders.is_stream(loader):
                source = listing.Listing(loader, stream(), by_content=True)
            else:
                # Some samplers do all their work in `__iter__`, which this puts within the listing's time.
                batches = itertools.chain(index_sampler(loader))
                source = listing.of_sampler(loader, batches, by_content=series not in by_index)
            epoch = source.read(seconds)
            if not epoch.is_whole and is_whole(series):  # it has as much to read as all the ranks
                epoch = source.read(seconds * self.world_size)
            epoch = listing.with_further_draws(loader, epoch, seconds)
            listed[series] = replace(epoch, changes_order=listing.changes_order(loader, stream, seconds))
        return listed


def _stream(loader: Loader, begin: Begin) -> Iterator[list[int]]:
    """Yield the identities of the samples in each batch of a stream, from its beginning."""
    drop_persistent_workers(loader)
    with loaders.recording_samples(loader):
        real = begin()
    yield from (collated.identities for collated in real)


def _concatenate(first: Any, *others: Any) -> Any:
    is_array = isinstance(first, Tensor | np.ndarray) and first.ndim
    if not is_array or any(other.shape[1:] != first.shape[1:] for other in others):
        return first
    return torch.cat([first, *others]) if isinstance(first, Tensor) else np.concatenate([first, *others])
