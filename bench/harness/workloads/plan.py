"""What each step of a run consists of: its micro-batches, with their samples, seeds and weights.

An epoch's order is cut into steps and each step into micro-batches, which are dealt to the ranks in turn. All
of that is a pure function of the config and of any decisions to change the batch, so one process can replay
any step of any rank.
"""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import NamedTuple, Protocol, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from bench.config import changes
from bench.config.schema import DEFAULT_EPOCHS, Config
from bench.errors import BadInput
from bench.records import Decision

Indices = NDArray[np.int64]


class Slot(NamedTuple):
    """A micro-batch's place in the run."""

    step: int
    epoch: int
    position: int  # among the step's micro-batches
    rank: int
    start: int  # in the epoch's order
    size: int


class SampleSource(Protocol):
    """Decides which samples fill a slot. The samplers and the injected faults have sources of their own."""

    def indices(self, slot: Slot) -> Indices: ...

    def seed(self, slot: Slot) -> int:
        """Return the seed for the micro-batch's dropout and augmentation."""


@dataclass(frozen=True)
class SeededSource:
    """The default source, under which a step has the same samples and masks at every world size."""

    config: Config
    samples: int

    def indices(self, slot: Slot) -> Indices:
        if not self.config.shuffle:
            return np.arange(slot.start, slot.start + slot.size)
        return _order(self.config.seed, slot.epoch, self.samples)[slot.start : slot.start + slot.size]

    def seed(self, slot: Slot) -> int:
        position = slot.position
        if self.config.same_masks:
            # Every rank's n-th micro-batch gets rank 0's seed, as when all ranks of a script set one seed.
            # An exact run is the same at any number of ranks, and so as if each micro-batch had its own rank.
            position -= position if self.config.reduction == "exact" else position % self.config.world_size
        # torch's generator keeps 32 bits. Counting up from the step's seed keeps its micro-batches apart.
        return (xxhash.xxh3_64_intdigest(b"%d,%d" % (self.config.seed, slot.step)) + position) % 2**32


@lru_cache(maxsize=3)
def _order(seed: int, epoch: int, samples: int) -> Indices:
    # numpy promises that the stream of a RandomState will never change.
    return np.random.RandomState([seed, epoch]).permutation(samples)


def _steps_in(samples: int, per_step: int, batch_size: int, drop_last: bool) -> int:
    """Count the steps that these samples make. A single sample that is left over joins the step before."""
    full, rest = divmod(samples, per_step)
    if drop_last or not rest or (rest == 1 and batch_size > 1):
        return max(1, full)
    return full + 1


def _run_length(steps: int | None, epochs: int | None, steps_per_epoch: int) -> int:
    """Return the number of steps until the first of the two limits."""
    return min(limit for limit in (steps, epochs and epochs * steps_per_epoch) if limit)


def _epochs(config: Config) -> int | None:
    return config.epochs or (None if config.steps else DEFAULT_EPOCHS)


class Place(NamedTuple):
    """A step's place in the run."""

    epoch: int
    start: int  # in the epoch's order
    samples: int
    is_full: bool
    ends_epoch: bool
    ends_run: bool


@dataclass(frozen=True)
class MicroBatch:
    """The samples of one forward and backward pass, and how much its loss weighs in the step."""

    rank: int
    position: int
    indices: Indices
    seed: int
    count: int  # what its loss is the mean of: its samples, or its targets
    weight: float  # of that mean
    is_last: bool  # of its rank in this step
    is_filler: bool = False  # It weighs nothing, and only has its rank join the others' collectives.


@dataclass(frozen=True)
class Step:
    """One update of the weights, with the micro-batches of all ranks."""

    index: int
    epoch: int
    samples: int
    batches: tuple[MicroBatch, ...]  # rank by rank
    place: Place

    def micro_batches(self, ranks: range) -> list[MicroBatch]:
        return [batch for batch in self.batches if batch.rank in ranks]

    def filled(self, rank: int) -> list[MicroBatch]:
        """Return the rank's micro-batches. If rank 0 has one more, a copy of that one fills the gap."""
        own = self.micro_batches(range(rank, rank + 1))
        first = self.micro_batches(range(1))
        if len(own) == len(first):
            return own
        filler = replace(first[-1], rank=rank, count=0, weight=0.0, is_filler=True)
        return [*(replace(batch, is_last=False) for batch in own), filler]


@dataclass(frozen=True)
class Plan:
    """The steps of a run whose global batch never changes."""

    source: SampleSource
    samples_per_epoch: int
    steps_per_epoch: int
    total_steps: int
    batch_size: int
    samples_per_step: int
    world_size: int
    # The step's gradient is the sum over its weighted micro-batches, divided by this.
    divisor: int
    first_step: int = 0  # of a resumed run

    @classmethod
    def of(cls, config: Config, samples: int) -> Self:
        """Plan the run that the config describes, on a training set of so many samples."""
        per_step = config.samples_per_step
        if config.drop_last and samples < per_step:
            raise BadInput(
                f"drop_last=true drops everything, as a step has {per_step} samples and the data {samples}. "
                "Use a smaller batch, or drop_last=false."
            )
        per_epoch = _steps_in(samples, per_step, config.batch_size, config.drop_last)
        return cls(
            source=SeededSource(config, samples),
            samples_per_epoch=per_epoch * per_step if config.drop_last else samples,
            steps_per_epoch=per_epoch,
            total_steps=_run_length(config.steps, _epochs(config), per_epoch),
            batch_size=config.batch_size,
            samples_per_step=per_step,
            world_size=config.world_size,
            # An exact run must weigh its micro-batches in the same way at every world size.
            divisor=per_step // config.batch_size if config.reduction == "exact" else config.world_size,
        )

    @property
    def nominal_steps(self) -> int:
        """Return the length that the run would have if it kept its first batch size."""
        return self.total_steps

    def steps(self) -> Iterator[Step]:
        for index in itertools.count(self.first_step):
            step = self.step(index)
            yield step
            if step.place.ends_run:
                return

    def first_batches(self, count: int) -> Iterator[MicroBatch]:
        """Return so many of the run's micro-batches from its start, for a trial."""
        return itertools.islice((batch for step in self.steps() for batch in step.batches), count)

    def place(self, index: int) -> Place:
        epoch, within = divmod(index, self.steps_per_epoch)
        start = within * self.samples_per_step
        ends_epoch = within == self.steps_per_epoch - 1
        samples = self.samples_per_epoch - start if ends_epoch else self.samples_per_step
        is_full = samples >= min(self.samples_per_step, self.samples_per_epoch)
        return Place(epoch, start, samples, is_full, ends_epoch, index == self.total_steps - 1)

    def progress(self, index: int) -> float:
        """Return the share of the run that is done before this step."""
        return index / self.total_steps

    def gain(self, index: int) -> float:
        """Return the factor on this step's learning rate, which follows the size of its batch."""
        return 1.0

    def step(self, index: int) -> Step:
        place = self.place(index)
        sizes = self.cut(place.samples)
        batches = []
        for rank in range(self.world_size):
            for position in range(rank, len(sizes), self.world_size):
                start = place.start + position * self.batch_size
                slot = Slot(index, place.epoch, position, rank, start, sizes[position])
                batch = MicroBatch(
                    rank,
                    position,
                    self.source.indices(slot),
                    self.source.seed(slot),
                    count=slot.size,
                    weight=slot.size * self.divisor / place.samples,
                    is_last=position + self.world_size >= len(sizes),
                )
                batches.append(batch)
        return Step(index, place.epoch, place.samples, tuple(batches), place)

    def weighed(self, step: Step, counts: Sequence[int]) -> Step:
        """Weigh the step's micro-batches by these counts of targets, by position, and not by samples."""
        total = max(1, sum(counts))
        batches = (
            replace(batch, count=counts[batch.position], weight=counts[batch.position] * self.divisor / total)
            for batch in step.batches
        )
        return replace(step, batches=tuple(batches))

    def cut(self, samples: int) -> list[int]:
        """Return the sizes of the micro-batches of a step of so many samples."""
        full, rest = divmod(samples, self.batch_size)
        if rest == 1 and full:  # Batch norm cannot train on one sample.
            return [self.batch_size] * (full - 1) + [self.batch_size + 1]
        return [self.batch_size] * full + ([rest] if rest else [])


def adascale_gain(noise_scale: float, first: int, batch: int) -> float:
    """Return how many steps of `first` samples one step of `batch` samples is worth."""
    return (1 + noise_scale / first) / (1 + noise_scale / batch)


class _Stretch(NamedTuple):
    """The steps from one decision to the next, which have one size."""

    step: int
    epoch: int
    start: int  # in that epoch's order
    size: int
    gain: float


@dataclass(frozen=True)
class AdaptivePlan(Plan):
    """A plan whose global batch changes by decisions, between `least` and `most` samples.

    `samples_per_step` and `steps_per_epoch` are those of the first batch. `total_steps` is an upper limit.
    """

    least: int = 0
    most: int = 0
    epochs: int | None = None
    steps_limit: int | None = None
    drop_last: bool = False
    is_replay: bool = False  # The config gives all its decisions.
    decisions: list[Decision] = field(default_factory=list)
    _stretches: list[_Stretch] = field(default_factory=list)

    @classmethod
    def of(cls, config: Config, samples: int) -> Self:
        size = config.batch_size
        first = config.samples_per_step
        least = math.ceil((config.min_global_batch or first) / size) * size
        most = min(config.max_global_batch, max(samples, first)) // size * size
        fixed = replace(
            Plan.of(config, samples),
            samples_per_epoch=samples,
            total_steps=_run_length(config.steps, _epochs(config), math.ceil(samples / least)),
            divisor=most // size if config.reduction == "exact" else config.world_size,
        )
        plan = cls(
            **vars(fixed),
            least=least,
            most=most,
            epochs=_epochs(config),
            steps_limit=config.steps,
            drop_last=config.drop_last,
            is_replay=config.decisions is not None,
            _stretches=[_Stretch(step=0, epoch=0, start=0, size=first, gain=1.0)],
        )
        for decision in changes.decisions(config, least):
            plan.decide(decision)
        return plan

    @property
    def nominal_steps(self) -> int:
        return _run_length(self.steps_limit, self.epochs, self.steps_per_epoch)

    def decide(self, decision: Decision) -> None:
        """Change the global batch from a step on that has not begun."""
        place = self.place(decision.step)
        gain = adascale_gain(decision.noise_scale, self.samples_per_step, decision.global_batch)
        self._stretches.append(_Stretch(decision.step, place.epoch, place.start, decision.global_batch, gain))
        self.decisions.append(decision)

    def size(self, index: int) -> int:
        """Return the global batch that holds at this step, which may itself be short."""
        return self._stretch(index).size

    def gain(self, index: int) -> float:
        return self._stretch(index).gain

    def progress(self, index: int) -> float:
        place = self.place(index)
        by_samples = (place.epoch + place.start / self.samples_per_epoch) / self.epochs if self.epochs else 0
        return max(by_samples, index / self.steps_limit if self.steps_limit else 0)

    def place(self, index: int) -> Place:
        first, epoch, start, size, _ = self._stretch(index)
        # The stretch first finishes the epoch in which it began, and then goes through whole ones.
        within = index - first
        count = _steps_in(self.samples_per_epoch - start, size, self.batch_size, self.drop_last)
        if within >= count:
            within -= count
            count = _steps_in(self.samples_per_epoch, size, self.batch_size, self.drop_last)
            epoch += 1 + within // count
            within %= count
            start = 0
        start += within * size
        ends_epoch = within == count - 1
        rest = self.samples_per_epoch - start
        samples = rest if ends_epoch and not self.drop_last else min(size, rest)
        is_full = samples >= min(size, self.samples_per_epoch)
        ends_run = index + 1 == self.steps_limit or (ends_epoch and epoch + 1 == self.epochs)
        return Place(epoch, start, samples, is_full, ends_epoch, ends_run)

    def _stretch(self, index: int) -> _Stretch:
        return self._stretches[bisect.bisect(self._stretches, index, key=lambda stretch: stretch.step) - 1]
