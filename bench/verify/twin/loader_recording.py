"""A rank's loaders. What they give in training is kept for the twin, and what they give an evaluation is not.

Nothing tells which loader trains, so its batches are kept until that shows. If a backward pass follows one,
it trains. If its batches meet only calls without gradients, it serves an evaluation. A series is a loader
and its successors, since a script may make a new dataset for each epoch.

A loader may be read on a thread of its own. Its batches then count for the step during which they come.
"""

import itertools
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from functools import partial
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from bench.probe import generators, loaders
from bench.probe.frames import script_line
from bench.probe.hooks import Listener, Loader, listening
from bench.probe.loaders import Collated, LoaderIterator
from bench.verify.evidence.twin import Batch, Epoch
from bench.verify.twin import listing
from bench.verify.twin.evaluations import Evaluations
from bench.verify.twin.events import Loaded, StepData

if TYPE_CHECKING:
    from bench.verify.twin.updates import UpdateListener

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
    is_after_cut: bool
    read_before: int  # as in `Epoch`
    period: int | None  # the batches of an epoch, if it goes on into the next by itself
    collectives: int  # how many the rank had made when it began
    purpose: _Purpose = _Purpose.UNKNOWN
    stream: Any = None  # the real iterator, while the rest of a stream may be wanted
    sampled: loaders.Sampled | None = None
    hashes: list[list[int]] = field(default_factory=list)  # of a stream's samples, for each batch
    batches: int = 0
    bytes_kept: int = 0
    has_ended: bool = False
    no_grad_calls: int = 0  # how many the rank had made, as of its last batch
    training_calls: int = 0  # likewise
    evaluated: int = 0  # how many of its batches were followed only by calls without gradients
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
    """Records the batches that the script reads while the listener is on. Each is read inside `loading`."""

    def __init__(
        self,
        listener: "UpdateListener",
        loading: Callable[[], AbstractContextManager[None]],
        evaluations: Evaluations,
    ) -> None:
        self._listener = listener
        self._loading = loading
        self._evaluations = evaluations
        self._lock = threading.Lock()  # of what this step has fetched
        self._datasets = loaders.DatasetNumbers()
        self._order = loaders.OrderChoices()
        self._numbers = itertools.count()
        self._lengths: dict[tuple[int, str | None], int] = {}  # as in `StepData`
        self._series: dict[int, int] = {}  # by dataset
        self._no_grad_calls = self._training_calls = 0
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
        loaders.follow_other_iterators(self, self._datasets, self._order)
        for each in (self._datasets, self._order, self):
            listening(each)

    # What the recorder tells and asks.

    def on_model_call(self, is_training: bool) -> None:
        if is_training:
            self._training_calls += 1
            self._unused = None
            return
        self._no_grad_calls += 1
        if self._unused:
            self._unused.meets_no_grad = True

    def on_pass_end(self) -> None:
        with self._lock:
            for reading, _ in self._fetched:
                reading.purpose = _Purpose.TRAINING

    def take(self, data: StepData) -> None:
        """Put what this step has loaded into its data."""
        self.on_pass_end()  # once the twin has one of a reading's batches, it needs them all
        with self._lock:
            data.batches = [loaded for _, loaded in self._fetched]
            data.ended_iterators = self._ended
            data.lengths = dict(self._lengths)
            self._fetched, self._ended = [], set()

    def dataset_digests(self) -> dict[int, int | None]:
        """Return a digest for each series that trains, or None for one that has no indices to go by."""
        digests = {}
        for series, reading in self._in_training().items():
            has_indices = reading.sampled and loaders.whole_numbers(reading.sampled.taken[0])
            digests[series] = listing.dataset_digest(reading.loader.dataset) if has_indices else None
        return digests

    def list_epochs(self, by_index: set[int], seconds: float, is_resumed: bool) -> dict[int, Epoch]:
        """List an epoch of each series that trains. That uses up its iterator."""
        readings = self._in_training()
        listed = {}
        for series, reading in readings.items():
            source = listing.Listing(reading.loader, reading.whole_epoch(), series in by_index)
            epoch = source.read(seconds / len(readings))
            was_finished = reading.has_ended or reading.batches >= (reading.period or math.inf)
            listed[series] = replace(
                epoch, read_before=reading.read_before, was_finished=was_finished, is_resumed=is_resumed
            )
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
        if self._listener.is_on:
            self._lengths[self._datasets.of(loader), script_line()] = length
        return length

    def on_iterate(self, loader: Loader, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        if not self._listener.is_on:  # its persistent workers may still give `Collated` batches
            real = begin()
            return LoaderIterator(loader, lambda: _batch_of(next(real)), real)
        with self._loading(), loaders.recording_samples(loader):
            real = begin()
        reading = self._listener.guarded(self._begin, loader)
        return LoaderIterator(loader, partial(self._fetch, reading, real), real)

    def _begin(self, loader: Loader) -> _Reading:
        with suppress(Exception):  # it has no length
            self._lengths[self._datasets.of(loader), None] = DataLoader.__len__(loader)
        self._order.begin_epoch(loader)
        line, period = script_line(), loaders.epoch_length(loader)
        batch = Batch(
            iterator=next(self._numbers),
            dataset=self._datasets.of(loader),
            is_shuffled=loaders.is_shuffled(loader),
            series=self._series_of(loader, line),
            set_epoch=self._order.last_set_epoch,
            other_choices=self._order.other_choices,
            is_repeating=period is not None,
            line=line,
        )
        read_before = self._streamed[batch.series]
        return _Reading(loader, batch, self._is_cut, read_before, period, self._evaluations.collectives)

    def _series_of(self, loader: Loader, line: str) -> int:
        """Return a loader's series. A new dataset carries on one that the same line has read to its end."""
        dataset = self._datasets.of(loader)
        ended = (
            series
            for series, latest in self._latest.items()
            if latest.batch.line == line and (latest.has_ended or self._is_cut)
            if type(latest.loader.dataset) is type(loader.dataset)
        )
        return self._series.setdefault(dataset, next(ended, dataset))

    def _fetch(self, reading: _Reading, real: Iterator[Any]) -> Any:
        if not self._listener.is_on:
            return _batch_of(next(real))
        self._listener.guarded(self._find_purpose, reading, 2)
        is_evaluation = reading.purpose == _Purpose.EVALUATION
        has_had_enough = is_evaluation and reading.batches >= _BATCHES_OF_A_CUT_EVALUATION
        # The script counts the batches of a loader that repeats, and would take its end for an error.
        if self._is_cut and not reading.period and (has_had_enough or not reading.is_after_cut):
            self._listener.guarded(self._end, reading)
            raise StopIteration
        try:
            with self._loading():
                fetched = next(real)
        except StopIteration:
            reading.has_ended = True
            reading.stream = None
            self._listener.guarded(self._end, reading)
            raise
        reading.batches += 1
        if isinstance(fetched, Collated) and not is_evaluation:
            self._listener.guarded(self._follow, reading, fetched, real)
            self._listener.guarded(self._keep, reading, fetched)
        return _batch_of(fetched)

    def _find_purpose(self, reading: _Reading, least_evaluated: int) -> None:
        """Take a reading for an evaluation once enough of its batches have met only calls without gradients.

        One is not enough while it lasts: a loader that trains may have been read ahead before an evaluation.
        """
        if reading.purpose != _Purpose.UNKNOWN or not reading.batches:
            return
        if reading.no_grad_calls != self._no_grad_calls and reading.training_calls == self._training_calls:
            reading.evaluated += 1
            reading.no_grad_calls = self._no_grad_calls
        is_long = reading.batches >= _MOST_BATCHES_A_PASS or reading.bytes_kept > _MOST_BYTES_A_PASS
        if is_long or reading.evaluated >= least_evaluated:
            reading.purpose = _Purpose.EVALUATION
            with self._lock:
                self._fetched = [entry for entry in self._fetched if entry[0] is not reading]

    def _end(self, reading: _Reading) -> None:
        self._find_purpose(reading, 1)
        with self._lock:
            self._ended.add(reading.batch.iterator)
        if (
            reading.purpose == _Purpose.EVALUATION
            and reading.evaluated
            and reading.batch.series not in self._listed
        ):
            self._evaluations.on_evaluation(reading.loader, reading.batch.line, reading.collectives)

    def _follow(self, reading: _Reading, collated: Collated, real: Iterator[Any]) -> None:
        """Bring what is known of a reading up to date with its latest batch."""
        series = reading.batch.series
        is_stream = loaders.is_stream(reading.loader)
        reading.sampled = loaders.sampled_by(real)
        reading.no_grad_calls, reading.training_calls = self._no_grad_calls, self._training_calls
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
        taken = reading.sampled.taken if reading.sampled else []
        can_set_epoch = bool(loaders.with_set_epoch(reading.loader))
        batch = reading.batch._replace(
            number=number % reading.period if reading.period else number,
            indices=loaders.whole_numbers(taken[number]) if number < len(taken) else None,
            drawn_from=collated.drawn_from,
            is_training=self._trains(reading),
            hashes=collated.hashes,
            digest=loaders.digest(collated.samples or b""),
            set_epoch_calls=self._order.set_epoch_calls if can_set_epoch else None,
        )
        is_in_main_thread = threading.current_thread() is threading.main_thread()
        states = generators.global_states() if is_in_main_thread else None
        loaded = Loaded(batch, collated.size, collated.samples, collated.pickled, states)
        with self._lock:
            self._fetched.append((reading, loaded))


def _batch_of(fetched: Any) -> Any:
    return fetched.batch if isinstance(fetched, Collated) else fetched
