"""Lists what a loader gives in one epoch, however long that is, in bounded time and memory.

A sample is known by its index, or else by a hash of its content. Of a long epoch only those samples are
kept whose number is a multiple of some modulus. Every process then keeps the same ones, so what is repeated
or lacking among them is so in truth.
"""

import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler, Subset

from bench.probe import generators, loaders
from bench.probe.hooks import Loader
from bench.probe.mailbox import Mailbox, dumps, wait_until
from bench.probe.private.data import fetch_samples, index_sampler
from bench.system.devices import seed_everything
from bench.verify.evidence.twin import Epoch, Numbers, Sharing
from bench.verify.rules.loaders import LEAST_ORDERED
from bench.verify.twin.protocol import DATASETS

_MOST_KEPT = 4_000_000
_THINNING = 11  # a prime, so that it has nothing in common with the usual strides
_CHUNK = 2**16
_DRAWS_WANTED = 50_000  # from a sampler that draws at random, to know how often it gives each sample


def time_allowed(timeout: float) -> float:
    """Return the seconds that a process has for its listings, which are ten under the usual `timeout`.

    A script that ends by itself is listed as it exits, and that must not look like a stall.
    """
    return max(timeout / 30, min(10, timeout / 5))


class Listing:
    """One epoch, which can be read in several goes.

    `batches` gives the identities of a stream's samples, or else what the loader's sampler gives. If those
    are listed `by_index`, the indices are translated into those of the dataset beneath any subsets.
    """

    def __init__(self, loader: Loader, batches: Iterable[Any], by_index: bool) -> None:
        self._loader = loader
        self._by_index = by_index and not loaders.is_stream(loader)
        self._subsets = _beneath_subsets(loader.dataset)[1] if self._by_index else []
        # Some samplers do all their work in `__iter__`, which `chain` puts off until the reading.
        self._batches = map(self._numbers_of, islice(chain(batches), loaders.epoch_length(loader)))
        self._kept = [np.empty(0, np.int64)]
        self._modulus = 1
        self._read = self._batches_read = 0
        self._batch_sizes: set[int] = set()
        self._has_ended = self._is_given_up = False
        numbers = _as_range(loader) if self._by_index else None
        if numbers and len(numbers) > _MOST_KEPT and all(isinstance(s, range) for s in self._subsets):
            first, second = map(int, self._translated(numbers[:2]))
            self._take_range(range(first, first + (second - first) * len(numbers), second - first))

    def read(self, seconds: float) -> Epoch:
        """Go on for that long at most, and return all that is known by then."""
        until = time.monotonic() + seconds
        waiting: list[int] = []
        try:
            with _time_limit(1.5 * seconds):
                while not (self._has_ended or self._is_given_up) and time.monotonic() < until:
                    batch = next(self._batches, None)
                    if batch is None:
                        self._has_ended = True
                        break
                    self._batch_sizes.add(len(batch))
                    self._batches_read += 1
                    waiting += batch
                    if len(waiting) >= _CHUNK:
                        chunk, waiting = waiting, []
                        self._keep(chunk)
        except Exception:  # the script's own code has failed, and the verdict will say what is unknown
            self._is_given_up = True
        self._keep(waiting)
        return self._epoch()

    def _numbers_of(self, batch: Any) -> Any:
        if self._by_index:
            return _indices(batch)
        if loaders.is_stream(self._loader):
            return batch
        return [loaders.digest(dumps(sample)) for sample in fetch_samples(self._loader, batch)]

    def _translated(self, given: Sequence[int]) -> Numbers:
        numbers = np.array(given, np.int64)
        for indices in self._subsets:
            numbers = (
                indices.start + indices.step * numbers if isinstance(indices, range) else indices[numbers]
            )
        return numbers

    def _take_range(self, numbers: range) -> None:
        """Take the whole epoch by arithmetic, as a billion samples need."""
        while len(numbers) > _MOST_KEPT * self._modulus:
            self._modulus *= _THINNING
        multiples = (n for n, number in enumerate(numbers[: self._modulus]) if not number % self._modulus)
        first = next(multiples, None)
        if first is not None:
            kept = numbers[first :: self._modulus // np.gcd(self._modulus, numbers.step)]
            self._kept = [np.arange(kept.start, kept.stop, kept.step)]
        self._has_ended = True
        self._read = len(numbers)
        self._batch_sizes = {self._loader.batch_size or 1}
        self._batches_read = len(index_sampler(self._loader))

    def _keep(self, chunk: list[int]) -> None:
        numbers = self._translated(chunk)
        if not self._read and len(numbers) >= _CHUNK and self._stated_size() < len(numbers):
            # If the loader gives a few samples over and over, reading on would show no more.
            self._is_given_up = Epoch(numbers, 1, None, len(numbers)).goes_round
        self._read += len(numbers)
        self._kept.append(numbers[numbers % self._modulus == 0])
        if sum(map(len, self._kept)) > _MOST_KEPT:
            self._modulus *= _THINNING
            self._kept = [kept[kept % self._modulus == 0] for kept in self._kept]

    def _stated_size(self) -> int:
        """Return the sampler's number of samples, or 0. A stream's length is often that of all ranks."""
        batches = index_sampler(self._loader)
        if not loaders.is_stream(self._loader) and len(self._batch_sizes) == 1:
            with suppress(TypeError, NotImplementedError, OverflowError):
                if type(batches) is BatchSampler and not batches.drop_last:
                    return len(batches.sampler)  # type: ignore[arg-type]
                return len(batches) * max(self._batch_sizes)
        return 0

    def _epoch(self) -> Epoch:
        stated = self._stated_size() if self._stated_size() > self._read else None
        return Epoch(
            np.concatenate(self._kept),
            batch_size=max(self._batch_sizes, default=1),
            size=self._read if self._has_ended else stated,
            read=self._read,
            modulus=self._modulus,
            by_content=not self._by_index,
            workers=max(1, self._loader.num_workers) if loaders.is_stream(self._loader) else 1,
            batches=self._batches_read,
            dataset_size=loaders.size_of(self._loader.dataset),
            sharing=_sharing(self._loader, self._subsets),
        )


def _sharing(loader: Loader, subsets: list[range | Numbers]) -> Sharing:
    sampler = loaders.distributed_sampler(loader)

    def number(*names: str) -> int | None:
        found = (getattr(sampler, name, None) for name in names)
        return next((value for value in found if type(value) is int), None)

    return Sharing(
        is_stream=loaders.is_stream(loader),
        sampler=None if sampler is None else type(sampler).__name__,
        rank=number("rank", "process_index"),
        world_size=number("num_replicas", "num_processes", "world_size"),
        seed=number("seed"),
        subset=loaders.digest(dumps(subsets)) if subsets else None,
    )


def _indices(batch: Any) -> list[int]:
    if type(batch) is list and batch and type(batch[0]) is int:  # the usual case, which has to be fast
        return batch
    indices = loaders.whole_numbers(batch)
    if indices is None:
        raise TypeError("the sampler gives keys that are no indices")
    return indices


def _as_range(loader: Loader) -> range | None:
    """Return the epoch's indices, in any order, if the kind of sampler tells them."""
    sampler: Any = index_sampler(loader)
    if type(sampler) is BatchSampler:
        sampler = sampler.sampler
    if isinstance(sampler, range):
        return sampler
    if type(sampler) is DistributedSampler and (sampler.num_replicas == 1 or not sampler.shuffle):
        size = min(sampler.total_size, len(sampler.dataset))  # type: ignore[arg-type]
        return range(sampler.rank, size, sampler.num_replicas)
    is_permutation = type(sampler) is RandomSampler and not sampler.replacement
    if type(sampler) is SequentialSampler or (is_permutation and len(sampler) == len(sampler.data_source)):
        return range(len(sampler))
    return None


def _beneath_subsets(dataset: Any) -> tuple[Any, list[range | Numbers]]:
    """Return the dataset that any `Subset`s wrap, and their indices from the outside in."""
    subsets: list[range | Numbers] = []
    while type(dataset) is Subset:
        indices, dataset = dataset.indices, dataset.dataset
        subsets.append(indices if isinstance(indices, range) else np.asarray(indices, np.int64))
    return dataset, subsets


def dataset_digest(dataset: Any) -> int | None:
    """Hash a dataset's length and its two ends, with any augmentation seeded.

    Return None if its indices name no samples: it cannot be read here, or it ignores the index.
    """
    states = generators.global_states()
    try:
        dataset, _ = _beneath_subsets(dataset)
        ends = []
        for index in (0, len(dataset) - 1):
            seed_everything(0)
            ends.append(dumps(dataset[index]))
        return loaders.digest(dumps([len(dataset), *ends])) if ends[0] != ends[1] else None
    except Exception:
        return None
    finally:
        generators.restore(states)


def as_on_rank_0(mailbox: Mailbox, name: str, series: list[int], seconds: float) -> dict[int, int]:
    """Return rank 0's number for each series that trains. It may have made further loaders before those."""
    message = f"{DATASETS}.rank0"
    until = time.monotonic() + seconds / 2
    wait_until(lambda: name == "rank0" or not series or mailbox.has(message) or time.monotonic() > until)
    theirs = list(mailbox.read(message)) if mailbox.has(message) else series
    return dict(zip(series, theirs if len(theirs) == len(series) else series, strict=True))


def known_by_index(
    mailbox: Mailbox, world_size: int, digests: dict[int, int | None], seconds: float
) -> set[int]:
    """Return the series whose dataset has these digests on all ranks, so that an index names one sample."""
    same = {series for series, digest in digests.items() if digest is not None}
    names = [f"{DATASETS}.rank{rank}" for rank in range(world_size)]
    until = time.monotonic() + seconds / 2
    wait_until(lambda: not same or all(map(mailbox.has, names)) or time.monotonic() > until)
    for theirs in map(mailbox.read, filter(mailbox.has, names)):
        same -= {series for series, digest in theirs.items() if digest != digests.get(series)}
    return same


def with_further_draws(loader: Loader, epoch: Epoch, seconds: float) -> Epoch:
    """List more epochs of a sampler that picks other samples each time, as a weighted one does."""
    if epoch.by_content or not epoch.is_whole or epoch.modulus > 1 or _as_range(loader):
        return epoch
    further: list[Numbers] = []
    first = np.sort(epoch.samples)
    until = time.monotonic() + seconds / 4
    while (left := until - time.monotonic()) > 0 and sum(map(len, further)) < _DRAWS_WANTED:
        again = Listing(loader, index_sampler(loader), by_index=True).read(left)
        if not (again.is_whole and again.read):
            break
        if not further:
            # A shuffled loader that drops its last batch drops other samples each time.
            are_few_new = loader.drop_last and len(np.setdiff1d(again.samples, first)) < epoch.batch_size
            is_reshuffled = are_few_new and len(np.unique(first)) == len(first)
            if is_reshuffled or np.array_equal(first, np.sort(again.samples)):
                break
        further.append(again.samples)
    return replace(epoch, further_draws=np.concatenate(further)) if further else epoch


def changes_order(loader: Loader, stream: Callable[[], Iterator[Sequence[int]]], seconds: float) -> bool:
    """Return whether the loader begins with other samples once it is told of another epoch."""

    def opening(epoch: int) -> list[int]:
        for holder in loaders.with_set_epoch(loader):
            holder.set_epoch(epoch)
        batches = stream() if loaders.is_stream(loader) else map(_indices, index_sampler(loader))
        return list(islice(chain.from_iterable(batches), LEAST_ORDERED))

    if loaders.is_shuffled(loader):
        return True
    with suppress(Exception), _time_limit(seconds):
        return opening(0) != opening(1)
    return False


@contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Raise `TimeoutError` in code that blocks, as a stream does whose source has run dry."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise TimeoutError

    handler = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)
