"""Reads what the ranks post, and gives their samples to the twin's loaders.

The twin runs rank 0's code, so its n-th iterator corresponds to rank 0's n-th. An iterator of which the ranks
have posted no batches, such as an evaluation's, is left to read its own dataset.

An iterator may be read on a thread of its own, which then runs ahead as far as the ranks' threads have.
"""

import itertools
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from bench.probe import generators, loaders
from bench.probe.frames import script_line
from bench.probe.hooks import Listener, Loader, listening
from bench.probe.mailbox import END, wait_until
from bench.probe.private.data import drop_persistent_workers, index_sampler
from bench.verify.evidence.twin import Epoch, RankUpdate
from bench.verify.twin import listing
from bench.verify.twin.collation import collate_together
from bench.verify.twin.events import Loaded, StepData
from bench.verify.twin.protocol import DATASETS, EPOCHS, Inputs
from bench.verify.twin.updates import UpdateListener

_LOADERS_KEPT = 16

Begin = Callable[[], Iterator[Any]]  # makes a loader's real iterator


class RanksStep(NamedTuple):
    """What the ranks posted of one step, by rank."""

    updates: list[RankUpdate]
    inputs: list[Inputs]
    data: list[StepData]


class Feed(Listener):
    """Follows the ranks for a twin, queues their batches, and gives them to its iterators."""

    def __init__(self, twin: UpdateListener) -> None:
        self.steps: dict[int, RanksStep] = {}  # those that have been read, and that the twin has yet to end
        self.slices_batches = False  # every rank loads the whole batch, and takes its slice
        self.sizes: list[int] = []  # the ranks' shares of the last batch that a loader gave
        self.is_enlarged = False  # a loader has given more than its batch size, since the twin reset this
        self.doubt: str | None = None  # why a batch that a loader gave may not have been the ranks'
        self._twin = twin
        self._lock = threading.Lock()  # of the reading of a step
        self._steps_read = 0
        self._mailbox = twin.mailbox
        self._world_size = 0
        self._datasets = loaders.DatasetNumbers()
        self._iterators = itertools.count()
        # By iterator: for each batch of the twin's, the ranks' that make it up.
        self._queues: dict[int, deque[list[Loaded]]] = defaultdict(deque)
        # By the line at which their iterator began, and by rank: batches that wait for the other ranks'.
        self._waiting: dict[str, dict[int, deque[Loaded]]] = defaultdict(lambda: defaultdict(deque))
        self._ended: set[int] = set()  # the iterators that rank 0 has read to their end
        self._series: dict[int, int] = {}  # of each iterator that trains
        self._fed: dict[int, tuple[Loader, Begin]] = {}  # by series
        self._datasets_read: set[int] = set()  # by rank 0
        self._batches_for_each = 1.0  # of rank 0's
        loaders.follow_other_iterators(self, self._datasets)
        listening(self._datasets)
        listening(self)

    def present(self) -> RanksStep:
        """Wait for the ranks to make the twin's present step. If they end before it, the twin ends here."""
        if not self.read(self._twin.step):
            self._twin.after_last_step()
        return self.steps[self._twin.step]

    def read(self, step: int) -> bool:
        """Wait for the ranks to make a step, and queue its batches. Return False if they end before it."""
        mailbox = self._mailbox

        def arrives(rank: int) -> bool:
            def is_there() -> bool:
                return step < self._steps_read or mailbox.has(f"{step}/rank{rank}")

            wait_until(lambda: is_there() or mailbox.has(f"{END}.rank{rank}"))
            return is_there()

        if step < self._steps_read:
            return True
        if not arrives(0):
            return False
        self._world_size = self._world_size or mailbox.read(f"{step}/rank0").world_size
        if not all(map(arrives, range(self._world_size))):
            return False
        with self._lock, self._twin.as_ours(), self._twin.paused():
            if step == self._steps_read:  # or else another thread has just read it
                names = [f"{step}/rank{rank}" for rank in range(self._world_size)]
                updates = [mailbox.read(name) for name in names]
                inputs = [mailbox.read(f"{name}.inputs") for name in names]
                data = [mailbox.read(f"{name}.data") for name in names]
                self.steps[step] = RanksStep(updates, inputs, data)
                self._queue(updates, data)
                self._steps_read += 1
        return True

    def relaunch_interleaved(self) -> None:
        """Start again with a pass for each of every rank's, since the script accumulates more alone."""
        if not (self._twin.spec.strategy.interleaved or self._twin.step):
            self._twin.relaunch(interleaved=True)

    def _queue(self, updates: list[RankUpdate], ranks: list[StepData]) -> None:
        self._datasets_read |= {batch.dataset for batch in updates[0].batches}
        self._series |= {batch.iterator: batch.series for batch in updates[0].batches if batch.is_training}
        first, *others = loaded = [inputs.batches for inputs in ranks]
        if first and not any(others) and sum(update.rows for update in updates) > first[-1].size:
            # Rank 0 loads a batch for each rank, and sends them out.
            groups = [first[start : start + len(ranks)] for start in range(0, len(first), len(ranks))]
            self._batches_for_each = 1 / len(ranks)
        else:
            in_main_thread = [[batch for batch in own if batch.generators] for own in loaded]
            groups = _paired(in_main_thread) + self._paired_across_steps(loaded)
        for group in groups:
            queue = self._queues[group[0].batch.iterator]
            if len({part.batch.digest for part in group}) == 1 and 0 < updates[0].rows < group[0].size:
                queue.append(group[:1])
                self.slices_batches = True
            elif self._twin.spec.strategy.interleaved:
                queue.extend([part] for part in group)
                self._batches_for_each = len(ranks)
            else:
                queue.append(group)
        self._ended |= ranks[0].ended_iterators

    def _paired_across_steps(self, loaded: list[list[Loaded]]) -> list[list[Loaded]]:
        """Group the batches that threads have fetched, of which one rank's may be further ahead."""
        for rank, own in enumerate(loaded):
            for batch in own:
                if not batch.generators:
                    self._waiting[batch.line][rank].append(batch)
        groups = []
        for by_rank in self._waiting.values():
            while all(by_rank[rank] for rank in range(len(loaded))):
                groups.append([by_rank[rank].popleft() for rank in range(len(loaded))])
        return groups

    def _has_ended(self, iterator: int) -> bool:
        waiting = (batch for by_rank in list(self._waiting.values()) for batch in list(by_rank[0]))
        return iterator in self._ended and all(loaded.batch.iterator != iterator for loaded in waiting)

    def on_length(self, loader: Loader, measure: Callable[[], int]) -> int:
        """Return the number of batches that the twin will be fed, since schedules are often made from it."""
        if not self._twin.is_on:
            return measure()
        lengths = self.present().data[0].lengths
        dataset = self._datasets.of(loader)
        if (dataset, None) not in lengths or dataset not in self._datasets_read:
            return measure()
        iterated = lengths[dataset, None]
        length = lengths.get((dataset, script_line()), iterated)
        return round(length * self._batches_for_each) if length == iterated else length

    def on_iterate(self, loader: Loader, begin: Begin) -> Iterator[Any]:
        if not self._twin.is_on:
            return begin()
        return loaders.LoaderIterator(loader, self._batches(next(self._iterators), loader, begin).__next__)

    def _batches(self, iterator: int, loader: Loader, begin: Begin) -> Iterator[Any]:
        if _is_main_thread():
            self.present()
        else:
            self.read(self._twin.step)
        queue = self._queues.get(iterator)
        if not queue or any(loaded.samples is None for loaded in queue[0]):
            with self._twin.paused():
                real = begin()
            yield from loaders.LoaderIterator(loader, self._twin.paused()(real.__next__))
            return
        while True:
            self._wait_for_batch(iterator)
            if not queue:
                return
            if iterator in self._series and len(self._fed) < _LOADERS_KEPT:
                self._fed.setdefault(self._series[iterator], (loader, begin))
            yield self._collate(loader, queue.popleft())

    def _wait_for_batch(self, iterator: int) -> None:
        """Wait until the ranks have posted an iterator's next batch, or it is known to have none."""

        def is_settled() -> bool:
            with self._lock:
                return bool(self._queues[iterator]) or self._has_ended(iterator)

        if not _is_main_thread():
            while not is_settled() and self.read(self._steps_read):
                pass
            return
        if not is_settled():
            self.present()
        if not is_settled():  # a framework may fetch a batch ahead
            self.read(self._twin.step + 1)
        if not is_settled():
            self.relaunch_interleaved()
            self._twin.give_up("the twin needs more batches for a step than all the ranks together.")

    def _collate(self, loader: Loader, group: list[Loaded]) -> Any:
        with self._twin.as_ours(), self._twin.paused():
            batch, doubt = collate_together(loader, group)
            if group[0].generators:
                generators.restore(group[0].generators)
        self.doubt = self.doubt or doubt
        asked_for = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        self.sizes = [loaded.size for loaded in group]
        self.is_enlarged |= sum(self.sizes) > (asked_for or self.sizes[0])
        return batch

    def list_epochs(self) -> dict[int, Epoch]:
        """List what each series of loaders that trains on rank 0 would have given one process in an epoch."""
        wait_until(lambda: self._mailbox.has(f"{DATASETS}.rank0"))
        digests = self._mailbox.read(f"{DATASETS}.rank0")
        allowed = listing.time_allowed(self._twin.spec.timeout)
        by_index = listing.known_by_index(self._mailbox, self._world_size, digests, allowed)
        listed = {}
        for series in self._fed.keys() & digests:
            loader, begin = self._fed[series]
            seconds = allowed / len(digests)
            stream = partial(_stream, loader, begin)
            batches = stream() if loaders.is_stream(loader) else index_sampler(loader)
            source = listing.Listing(loader, batches, series in by_index)
            epoch = source.read(seconds)
            if not epoch.is_whole and self._ranks_listed_all(series):  # it has as much to read as all of them
                epoch = source.read(seconds * self._world_size)
            epoch = listing.with_further_draws(loader, epoch, seconds)
            listed[series] = replace(epoch, changes_order=listing.changes_order(loader, stream, seconds))
        return listed

    def _ranks_listed_all(self, series: int) -> bool:
        wait_until(lambda: self._mailbox.has(f"{EPOCHS}.rank0"))
        theirs = self._mailbox.read(f"{EPOCHS}.rank0") or {}
        return series in theirs and theirs[series].is_whole


def _stream(loader: Loader, begin: Begin) -> Iterator[list[int]]:
    """Yield the identities of the samples in each batch of a stream, from its beginning."""
    drop_persistent_workers(loader)
    with loaders.recording_samples(loader):
        real = begin()
    yield from (collated.identities for collated in real)


def _paired(loaded: list[list[Loaded]]) -> list[list[Loaded]]:
    """Group each of rank 0's batches of one step with the other ranks' that the same line has read.

    They are paired from the last, since rank 0 may first have peeked at one.
    """
    first, *others = loaded
    lines = {batch.line for batch in first}
    # Ranks that share no line with rank 0 run in another branch of the script.
    goes_by_line = all(lines & {batch.line for batch in own} for own in others)
    groups = []
    left = [list(own) for own in others]
    for batch in reversed(first):
        groups.append([batch])
        for own in left:
            fitting = (n for n in reversed(range(len(own))) if own[n].line == batch.line or not goes_by_line)
            number = next(fitting, None)
            if number is not None:
                groups[-1].append(own.pop(number))
    return groups[::-1]


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
