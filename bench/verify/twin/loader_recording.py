"""A rank's loaders: what they give in training is kept for the twin, and what they give a test is not."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from bench.system.patching import around
from bench.verify.twin import epochs, generators, listing
from bench.verify.twin.epochs import Collated, Loader
from bench.verify.twin.frames import script_line
from bench.verify.twin.inputs import Inputs, Loaded
from bench.verify.twin.messages import Batch, Epoch

# More than this without a backward pass is no accumulation, but a pass over the data for its statistics.
_MOST_BATCHES_A_PASS = 1024
_MOST_BYTES_A_PASS = 2**30
_MOST_LOADERS_LISTED = 4
_BATCHES_OF_A_CUT_TEST = 2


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
    series: int  # see `Batch`
    line: str  # of the script, at which it began
    set_epoch: str | None
    other_choices: int
    is_after_cut: bool
    read_before: int  # see `Epoch`
    stream: Any = None  # the real iterator, while the rest of a stream may be wanted
    is_training: bool | None = None  # None until a backward pass or a test shows it
    sampled: _Sampled | None = None
    hashes: list[list[int]] = field(default_factory=list)  # of a stream, for each batch
    batches: int = 0
    bytes_kept: int = 0
    has_ended: bool = False
    tests_seen: int = 0  # calls of a model outside training, as of its last batch
    meets_no_grad: bool = False  # the first model to run after one of its batches ran without gradients
    feeds_tests: bool = False  # and another loader was read before any model ran with them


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
        self._listed: dict[int, _Pass] = {}  # by series, the pass in training whose epoch is to be listed
        self._latest: dict[int, _Pass] = {}  # by series, in training
        self._series: dict[int, int] = {}  # by dataset
        self._unused: _Pass | None = None  # it gave the last batch, and no model has trained since
        self._streamed: Counter[int] = Counter()  # samples, by series
        self._tests = 0
        self._set_epoch = epochs.SetEpochCalls()
        self._is_cut = False

    def install(self) -> None:
        self._datasets.track()
        self._set_epoch.track()
        epochs.track_dataset_draws()
        around(DataLoader, "__iter__")(self._iterate)
        around(DataLoader, "__len__")(self._length)
        around(_BaseDataLoaderIter, "_next_index")(_keep_index)

    def on_call(self, is_training: bool) -> None:
        self._tests += not is_training
        if is_training:
            self._unused = None
        elif self._unused:
            self._unused.meets_no_grad = True

    def on_backward(self) -> None:
        for of_loader, _, _ in self._fetched:
            of_loader.is_training = True

    def take(self, inputs: Inputs) -> list[Batch]:
        """What was loaded since the last time."""
        fetched, self._fetched = self._fetched, []
        inputs.batches, inputs.lengths = [loaded for _, _, loaded in fetched], self._lengths
        inputs.ended_iterators, self._ended = self._ended, set()
        return [batch for _, batch, _ in fetched]

    def dataset_digests(self) -> dict[int, int | None]:
        """Return one for each loader that trains, by its series. None if it has no indices to go by."""
        return {
            series: listing.dataset_digest(of_loader.loader.dataset) if _has_indices(of_loader) else None
            for series, of_loader in self._in_training().items()
        }

    def list_epochs(self, by_index: set[int], seconds: float) -> dict[int, Epoch]:
        """List an epoch of each loader that trains. That uses up its iterator."""
        passes, listed = self._in_training(), {}
        for series, of_loader in passes.items():
            loader, sampled = of_loader.loader, of_loader.sampled
            if epochs.is_stream(loader):
                source = listing.Listing(loader, _whole_stream(of_loader), by_content=True)
            elif sampled:
                batches = itertools.chain(sampled.taken, sampled.rest)
                source = listing.of_sampler(loader, batches, by_content=series not in by_index)
            else:
                continue
            epoch = source.read(seconds / len(passes))
            listed[series] = replace(
                epoch, read_before=of_loader.read_before, was_finished=of_loader.has_ended
            )
        return listed

    def cut_short(self) -> None:
        """End each pass that is under way at its next batch, and each later test after a few."""
        self._is_cut = True

    def _in_training(self) -> dict[int, _Pass]:
        return {series: of_loader for series, of_loader in self._listed.items() if self._trains(of_loader)}

    def _trains(self, of_loader: _Pass) -> bool:
        """A further loader that is read between the updates may serve a test, or else a teacher model."""
        first = next(iter(self._listed.values()), of_loader)
        is_occasional = of_loader.meets_no_grad and 2 * of_loader.batches < first.batches
        is_a_test = of_loader.series != first.series and (of_loader.feeds_tests or is_occasional)
        return bool(of_loader.is_training) and not is_a_test

    def _series_of(self, loader: Loader, line: str) -> int:
        """A new dataset carries on the series of one that the same line has read to its end."""
        dataset = self._datasets.of(loader)
        ended = (
            series
            for series, latest in self._latest.items()
            if latest.line == line and (latest.has_ended or self._is_cut)
            if type(latest.loader.dataset) is type(loader.dataset)
        )
        return self._series.setdefault(dataset, next(ended, dataset))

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
        line = script_line()
        series = self._series_of(loader, line)
        self._set_epoch.on_pass(loader)
        order = self._set_epoch.last_computed, self._set_epoch.other_choices
        of_loader = _Pass(
            next(self._numbers), loader, series, line, *order, self._is_cut, self._streamed[series]
        )
        return _Iterator(real, lambda real: self._fetch(of_loader, real))

    def _fetch(self, of_loader: _Pass, real: Any) -> Any:
        if threading.current_thread() is not threading.main_thread() or not self._is_on():
            return _batch_of(next(real))
        if of_loader.is_training is None and of_loader.batches and self._is_a_test(of_loader):
            of_loader.is_training = False
            self._fetched = [entry for entry in self._fetched if entry[0] is not of_loader]
        if self._is_cut and _is_to_be_cut(of_loader):
            raise StopIteration
        with self._loading():
            try:
                collated = next(real)
            except StopIteration:
                of_loader.has_ended, of_loader.stream = True, None
                self._ended.add(of_loader.number)
                raise
            if of_loader.is_training is not False and isinstance(collated, Collated):
                self._keep(of_loader, collated, real)
            else:
                of_loader.batches += 1
        return _batch_of(collated)

    def _is_a_test(self, of_loader: _Pass) -> bool:
        is_long = of_loader.batches >= _MOST_BATCHES_A_PASS or of_loader.bytes_kept > _MOST_BYTES_A_PASS
        return is_long or of_loader.tests_seen != self._tests

    def _keep(self, of_loader: _Pass, collated: Collated, real: Any) -> None:
        loader, number, content = of_loader.loader, of_loader.batches, collated.samples
        of_loader.sampled = sampled = getattr(real, "_sampled", None)
        indices = epochs.whole_numbers(sampled.taken[number]) if sampled else None
        of_loader.batches, of_loader.tests_seen = number + 1, self._tests
        of_loader.bytes_kept += len(content or b"")
        if epochs.is_stream(loader):
            of_loader.hashes.append(collated.identities)
            self._streamed[of_loader.series] += collated.size
        if self._unused and self._unused is not of_loader and self._unused.tests_seen != self._tests:
            self._unused.feeds_tests = True
        self._unused = of_loader
        if of_loader.is_training:
            self._see_training(of_loader, real)
        digest = epochs.digest(content or b"")
        batch = Batch(
            of_loader.number,
            self._datasets.of(loader),
            number,
            indices,
            collated.drawn_from,
            epochs.is_shuffled(loader),
            self._trains(of_loader),
            of_loader.series,
            collated.hashes,
            digest,
            of_loader.set_epoch,
            of_loader.other_choices,
        )
        loaded = Loaded(of_loader.number, collated.size, digest, content, generators.global_states())
        self._fetched.append((of_loader, batch, loaded))

    def _see_training(self, of_loader: _Pass, real: Any) -> None:
        if of_loader.series not in self._listed and len(self._listed) == _MOST_LOADERS_LISTED:
            return
        self._latest[of_loader.series] = of_loader
        listed = self._listed.setdefault(of_loader.series, of_loader)
        # A stream that the script has left cannot be read on, since its workers may serve a later pass.
        if epochs.is_stream(of_loader.loader) and not listed.has_ended:
            listed.stream, of_loader.stream = None, real
            self._listed[of_loader.series] = of_loader


def _has_indices(of_loader: _Pass) -> bool:
    sampled = of_loader.sampled
    return bool(sampled and epochs.whole_numbers(sampled.taken[0]))


def _whole_stream(of_loader: _Pass) -> Iterator[list[int]]:
    yield from of_loader.hashes
    if of_loader.stream is not None:
        if of_loader.stream._sampled is not of_loader.sampled:
            raise LookupError("the stream's persistent workers have begun another pass")
        yield from (collated.identities for collated in of_loader.stream)


def _is_to_be_cut(of_loader: _Pass) -> bool:
    is_a_test = of_loader.is_training is False and of_loader.batches >= _BATCHES_OF_A_CUT_TEST
    return is_a_test or not of_loader.is_after_cut


def _keep_index(original: Callable[[Any], Any], iterator: Any) -> Any:
    sampled = getattr(iterator, "_sampled", None)
    if sampled is None or sampled.rest is not iterator._sampler_iter:  # persistent workers begin a new epoch
        sampled = iterator._sampled = _Sampled(iterator._sampler_iter)
    sampled.taken.append(indices := original(iterator))
    return indices


def _batch_of(fetched: Any) -> Any:
    return fetched.batch if isinstance(fetched, Collated) else fetched
