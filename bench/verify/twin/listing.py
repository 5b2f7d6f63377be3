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
from numpy.typing import NDArray
from torch.utils.data import BatchSampler, DistributedSampler, RandomSampler, SequentialSampler, Subset

from bench.probe import generators, loaders
from bench.probe.hooks import Loader
from bench.probe.mailbox import Mailbox, dumps, wait_until
from bench.probe.private.data import fetch_samples, index_sampler
from bench.system.devices import seed_everything
from bench.verify.evidence.twin import LEAST_ORDERED, Epoch
from bench.verify.twin.protocol import DATASETS

_MOST_KEPT = 4_000_000
_THINNING = 11  # a prime, so that it has nothing in common with the usual strides
_CHUNK = 2**16
_DRAWS_WANTED = 50_000  # from a sampler that draws at random, to know how often it gives each sample

Numbers = NDArray[np.int64]


def time_allowed(timeout: float) -> float:
    """Return the seconds that a process has for its listings, which are ten under the usual `timeout`.

    A script that ends by itself is listed as it exits, and that must not look like a stall.
    """
    return max(timeout / 30, min(10, timeout / 5))


class Listing:
    """One epoch, which can be read in several goes.

    `batches` gives the samples' numbers. `translate` turns them into indices of the dataset beneath subsets.
    """

    def __init__(
        self,
        loader: Loader,
        batches: Iterable[Sequence[int]],
        by_content: bool,
        translate: Callable[[Numbers], Numbers] = lambda numbers: numbers,
    ) -> None:
        self._loader = loader
        self._batches = iter(batches)
        self._translate = translate
        self._by_content = by_content
        self._kept: list[Numbers] = []
        self._modulus = 1
        self._read = self._batches_read = 0
        self._batch_sizes: set[int] = set()
        self._has_ended = self._is_given_up = False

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

    def take_range(self, numbers: range, batch_size: int) -> None:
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
        self._batch_sizes = {batch_size}
        self._batches_read = len(index_sampler(self._loader))

    def _keep(self, chunk: list[int]) -> None:
        numbers = self._translate(np.array(chunk, np.int64))
        if not self._read and len(numbers) >= _CHUNK and not self._stated_size():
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
        size = None
        if self._has_ended:
            size = self._read
        elif self._stated_size() > self._read:
            size = self._stated_size()
        return Epoch(
            np.concatenate([np.empty(0, np.int64), *self._kept]),
            max(self._batch_sizes, default=1),
            size,
            self._read,
            self._modulus,
            self._by_content,
            workers=max(1, self._loader.num_workers) if loaders.is_stream(self._loader) else 1,
            batches=self._batches_read,
        )


def of_sampler(loader: Loader, batches: Iterable[Any], by_content: bool) -> Listing:
    """List a map-style dataset's epoch, from its sampler's batches."""
    if by_content:
        fetched = (fetch_samples(loader, indices) for indices in batches)
        return Listing(
            loader, ([loaders.digest(dumps(s)) for s in samples] for samples in fetched), by_content
        )
    _, subsets = _beneath_subsets(loader.dataset)

    def translate(numbers: Numbers) -> Numbers:
        for indices in subsets:
            if isinstance(indices, range):
                numbers = indices.start + indices.step * numbers
            else:
                numbers = indices[numbers]
        return numbers

    listing = Listing(loader, map(_indices, batches), by_content, translate)
    numbers = _as_range(loader)
    if numbers and len(numbers) > _MOST_KEPT and all(isinstance(indices, range) for indices in subsets):
        first, second = map(int, translate(np.array(numbers[:2])))
        step = second - first
        listing.take_range(range(first, first + step * len(numbers), step), loader.batch_size or 1)
    return listing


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
    if (
        type(sampler) is RandomSampler
        and not sampler.replacement
        and len(sampler) == len(sampler.data_source)
    ):
        return range(len(sampler))
    return range(len(sampler)) if type(sampler) is SequentialSampler else None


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


def known_by_index(mailbox: Mailbox, world_size: int, seconds: float) -> set[int]:
    """Return the series whose dataset is the same on all ranks, so that an index names one sample."""
    names = [f"{DATASETS}.rank{rank}" for rank in range(world_size)]
    until = time.monotonic() + seconds / 2
    wait_until(lambda: all(map(mailbox.has, names)) or time.monotonic() > until)
    ranks = [mailbox.read(name) for name in names if mailbox.has(name)]
    digests = {key: {rank[key] for rank in ranks if key in rank} for rank in ranks for key in rank}
    return {key for key, found in digests.items() if len(found) == 1 and None not in found}


def with_further_draws(loader: Loader, epoch: Epoch, seconds: float) -> Epoch:
    """List more epochs of a sampler that picks other samples each time, as a weighted one does."""
    if epoch.by_content or not epoch.is_whole or epoch.modulus > 1 or _as_range(loader):
        return epoch
    further: list[Numbers] = []
    first = np.sort(epoch.samples)
    until = time.monotonic() + seconds / 4
    while (left := until - time.monotonic()) > 0 and sum(map(len, further)) < _DRAWS_WANTED:
        again = of_sampler(loader, index_sampler(loader), by_content=False).read(left)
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
