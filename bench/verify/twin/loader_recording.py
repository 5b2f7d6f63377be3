"""A rank's loaders. What they give in training is kept for the twin, and what they give an evaluation is not.

Nothing tells which loader trains, so its batches are kept until that shows. If a backward pass follows one,
it trains. If a model is called without gradients first, it serves an evaluation. A series is a loader and its
successors, since a script may make a new dataset for each epoch.
"""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import Any

from torch.utils.data import DataLoader

from bench.probe import generators, loaders
from bench.probe.frames import script_line
from bench.probe.hooks import Listener, Loader, listening
from bench.probe.loaders import Collated, LoaderIterator
from bench.verify.evidence.twin import Batch, Epoch
from bench.verify.twin import listing
from bench.verify.twin.protocol import Inputs, Loaded

# More than this without a backward pass is no accumulation, but a pass over the data for its statistics.
_MOST_BATCHES_A_PASS = 1024
_MOST_BYTES_A_PASS = 2**30
_MOST_LOADERS_LISTED = 4
_BATCHES_OF_A_CUT_EVALUATION = 2


class _Purpose(Enum):
    UNKNOWN = auto()
    TRAINING = auto()
    EVALUATION = auto()


@dataclass
class _Reading:
    """One iterator's way through a loader."""

    loader: Loader
    batch: Batch  # what all of its batches have in common
    line: str  # of the script, at which it began
    is_after_cut: bool
    read_before: int  # as in `Epoch`
    purpose: _Purpose = _Purpose.UNKNOWN
    stream: Any = None  # the real iterator, while the rest of a stream may be wanted
    sampled: loaders.Sampled | None = None
    hashes: list[list[int]] = field(default_factory=list)  # of a stream's samples, for each batch
    batches: int = 0
    bytes_kept: int = 0
    has_ended: bool = False
    no_grad_calls: int = 0  # how many the rank had made, as of its last batch
    meets_no_grad: bool = False  # the first model to run after one of its batches ran without gradients
    feeds_evaluation: bool = False  # and another loader was read before any model ran with them

    def whole_epoch(self) -> Iterator[Any]:
        """Yield each batch as a `Listing` takes it, reading on where the script stopped."""
        if self.sampled and not loaders.is_stream(self.loader):
            yield from itertools.chain(self.sampled.taken, self.sampled.rest)
        yield from self.hashes
        if self.stream is not None:
            if loaders.sampled_by(self.stream) is not self.sampled:
                raise LookupError("the stream's persistent workers have begun another epoch")
            yield from (collated.identities for collated in self.stream)


class LoaderRecording(Listener):
    """Records the batches that the main thread reads while `is_on`. Each is read inside `loading`."""

    def __init__(
        self, is_on: Callable[[], bool], loading: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._is_on = is_on
        self._loading = loading
        self._datasets = loaders.DatasetNumbers()
        self._order = loaders.OrderChoices()
        self._numbers = itertools.count()
        self._lengths: dict[tuple[int, str | None], int] = {}  # as in `Inputs`
        self._series: dict[int, int] = {}  # by dataset
        self._no_grad_calls = 0
        self._unused: _Reading | None = None  # it gave the last batch, and no model has trained since
        self._is_cut = False
        # Of this step:
        self._fetched: list[tuple[_Reading, Loaded]] = []
        self._ended: set[int] = set()
        # By series:
        self._listed: dict[int, _Reading] = {}  # the reading in training whose epoch is to be listed
        self._latest: dict[int, _Reading] = {}  # the last in training
        self._streamed = Counter[int]()  # samples

        loaders.track_sampling()
        for listener in (self._datasets, self._order, self):
            listening(listener)

    # What the recorder tells and asks.

    def on_model_call(self, is_training: bool) -> None:
        if is_training:
            self._unused = None
            return
        self._no_grad_calls += 1
        if self._unused:
            self._unused.meets_no_grad = True

    def on_pass_end(self) -> None:
        for reading, _ in self._fetched:
            reading.purpose = _Purpose.TRAINING

    def take(self, inputs: Inputs) -> None:
        """Put what this step has loaded into its inputs."""
        inputs.batches = [loaded for _, loaded in self._fetched]
        inputs.ended_iterators = self._ended
        inputs.lengths = self._lengths
        self._fetched, self._ended = [], set()

    def dataset_digests(self) -> dict[int, int | None]:
        """Return a digest for each series that trains, or None for one that has no indices to go by."""
        digests = {}
        for series, reading in self._in_training().items():
            has_indices = reading.sampled and loaders.whole_numbers(reading.sampled.taken[0])
            digests[series] = listing.dataset_digest(reading.loader.dataset) if has_indices else None
        return digests

    def list_epochs(self, by_index: set[int], seconds: float) -> dict[int, Epoch]:
        """List an epoch of each series that trains. That uses up its iterator."""
        readings = self._in_training()
        listed = {}
        for series, reading in readings.items():
            source = listing.Listing(reading.loader, reading.whole_epoch(), series in by_index)
            epoch = source.read(seconds / len(readings))
            listed[series] = replace(epoch, read_before=reading.read_before, was_finished=reading.has_ended)
        return listed

    def cut_short(self) -> None:
        """End each reading that is under way at its next batch, and each later evaluation after a few."""
        self._is_cut = True

    def _in_training(self) -> dict[int, _Reading]:
        return {series: reading for series, reading in self._listed.items() if self._trains(reading)}

    def _trains(self, reading: _Reading) -> bool:
        # A further loader that is read between the updates may serve an evaluation, or else a teacher model.
        first = next(iter(self._listed.values()), reading)
        is_occasional = reading.meets_no_grad and 2 * reading.batches < first.batches
        is_further = reading.batch.series != first.batch.series
        is_evaluation = is_further and (reading.feeds_evaluation or is_occasional)
        return reading.purpose == _Purpose.TRAINING and not is_evaluation

    # The probe's events.

    def on_length(self, loader: Loader, measure: Callable[[], int]) -> int:
        length = measure()
        if self._is_on():
            self._lengths[self._datasets.of(loader), script_line()] = length
        return length

    def on_iterate(self, loader: Loader, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if not self._is_recording():  # its persistent workers may still give `Collated` batches
            real = begin()
            return LoaderIterator(loader, lambda: _batch_of(next(real)), real)
        with self._loading(), loaders.recording_samples(loader):
            real = begin()
            with suppress(TypeError, NotImplementedError):
                self._lengths[self._datasets.of(loader), None] = DataLoader.__len__(loader)
        self._order.begin_epoch(loader)
        line = script_line()
        batch = Batch(
            iterator=next(self._numbers),
            dataset=self._datasets.of(loader),
            is_shuffled=loaders.is_shuffled(loader),
            series=self._series_of(loader, line),
            set_epoch=self._order.last_set_epoch,
            other_choices=self._order.other_choices,
        )
        reading = _Reading(loader, batch, line, self._is_cut, self._streamed[batch.series])
        return LoaderIterator(loader, partial(self._fetch, reading, real), real)

    def _is_recording(self) -> bool:
        return self._is_on() and threading.current_thread() is threading.main_thread()

    def _series_of(self, loader: Loader, line: str) -> int:
        """Return a loader's series. A new dataset carries on one that the same line has read to its end."""
        dataset = self._datasets.of(loader)
        ended = (
            series
            for series, latest in self._latest.items()
            if latest.line == line and (latest.has_ended or self._is_cut)
            if type(latest.loader.dataset) is type(loader.dataset)
        )
        return self._series.setdefault(dataset, next(ended, dataset))

    def _fetch(self, reading: _Reading, real: Iterator[Any]) -> Any:
        if not self._is_recording():
            return _batch_of(next(real))
        if reading.purpose == _Purpose.UNKNOWN and reading.batches:
            is_long = reading.batches >= _MOST_BATCHES_A_PASS or reading.bytes_kept > _MOST_BYTES_A_PASS
            if is_long or reading.no_grad_calls != self._no_grad_calls:
                reading.purpose = _Purpose.EVALUATION
                self._fetched = [entry for entry in self._fetched if entry[0] is not reading]
        is_evaluation = reading.purpose == _Purpose.EVALUATION
        has_had_enough = is_evaluation and reading.batches >= _BATCHES_OF_A_CUT_EVALUATION
        if self._is_cut and (has_had_enough or not reading.is_after_cut):
            raise StopIteration
        with self._loading():
            try:
                fetched = next(real)
            except StopIteration:
                reading.has_ended = True
                reading.stream = None
                self._ended.add(reading.batch.iterator)
                raise
            reading.batches += 1
            if isinstance(fetched, Collated) and not is_evaluation:
                self._follow(reading, fetched, real)
                self._keep(reading, fetched)
        return _batch_of(fetched)

    def _follow(self, reading: _Reading, collated: Collated, real: Iterator[Any]) -> None:
        """Bring what is known of a reading up to date with its latest batch."""
        series = reading.batch.series
        is_stream = loaders.is_stream(reading.loader)
        reading.sampled = loaders.sampled_by(real)
        reading.no_grad_calls = self._no_grad_calls
        reading.bytes_kept += len(collated.samples or b"")
        if is_stream:
            reading.hashes.append(collated.identities)
            self._streamed[series] += collated.size
        unused, self._unused = self._unused, reading
        if unused and unused is not reading and unused.no_grad_calls != self._no_grad_calls:
            unused.feeds_evaluation = True
        has_room = series in self._listed or len(self._listed) < _MOST_LOADERS_LISTED
        if reading.purpose == _Purpose.TRAINING and has_room:
            self._latest[series] = reading
            listed = self._listed.setdefault(series, reading)
            # A stream that the script has left cannot be read on, since its workers may serve a later epoch.
            if is_stream and not listed.has_ended:
                listed.stream = None
                reading.stream = real
                self._listed[series] = reading

    def _keep(self, reading: _Reading, collated: Collated) -> None:
        number = reading.batches - 1
        batch = reading.batch._replace(
            number=number,
            indices=loaders.whole_numbers(reading.sampled.taken[number]) if reading.sampled else None,
            drawn_from=collated.drawn_from,
            is_training=self._trains(reading),
            hashes=collated.hashes,
            digest=loaders.digest(collated.samples or b""),
        )
        loaded = Loaded(batch, collated.size, collated.samples, generators.global_states())
        self._fetched.append((reading, loaded))


def _batch_of(fetched: Any) -> Any:
    return fetched.batch if isinstance(fetched, Collated) else fetched
