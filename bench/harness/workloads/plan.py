"""What each step consists of: a pure function of the config, so one process can replay any of it."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Protocol, Self

import numpy as np
import xxhash
from numpy.typing import NDArray

from bench.config.schema import DEFAULT_EPOCHS, Config
from bench.errors import BadInput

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
    def indices(self, slot: Slot) -> Indices: ...

    def seed(self, slot: Slot) -> int:
        """For the micro-batch's dropout and augmentation."""


@dataclass(frozen=True)
class SeededSource:
    """A step has the same samples and masks at every world size."""

    run_seed: int
    samples: int
    shuffle: bool

    def indices(self, slot: Slot) -> Indices:
        if not self.shuffle:
            return np.arange(slot.start, slot.start + slot.size)
        return _order(self.run_seed, slot.epoch, self.samples)[slot.start : slot.start + slot.size]

    def seed(self, slot: Slot) -> int:
        # torch's generator keeps 32 bits. Counting up from the step's seed keeps its micro-batches apart.
        return (xxhash.xxh3_64_intdigest(b"%d,%d" % (self.run_seed, slot.step)) + slot.position) % 2**32


@lru_cache(maxsize=3)
def _order(seed: int, epoch: int, samples: int) -> Indices:
    # RandomState, because numpy promises that its stream will never change.
    return np.random.RandomState([seed, epoch]).permutation(samples)


def steps_in(samples: int, per_step: int, batch_size: int, drop_last: bool) -> int:
    """At least one. A single sample that is left over joins the step before it."""
    full, rest = divmod(samples, per_step)
    if drop_last or not rest or (rest == 1 and batch_size > 1):
        return max(1, full)
    return full + 1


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
    rank: int
    position: int
    indices: Indices
    seed: int
    count: int  # what its loss is the mean of: its samples, or its targets
    weight: float  # of that mean
    is_last: bool  # of its rank in this step
    is_filler: bool = False  # it weighs nothing, and is there so that its rank joins the others' collectives


@dataclass(frozen=True)
class Step:
    index: int
    epoch: int
    samples: int
    batches: tuple[MicroBatch, ...]  # rank by rank
    place: Place

    def micro_batches(self, ranks: range) -> list[MicroBatch]:
        return [batch for batch in self.batches if batch.rank in ranks]

    def filled(self, rank: int) -> list[MicroBatch]:
        """The rank's micro-batches. If rank 0 has one more, a copy of that one fills the gap."""
        own, first = self.micro_batches(range(rank, rank + 1)), self.micro_batches(range(1))
        if len(own) == len(first):
            return own
        filler = replace(first[-1], rank=rank, count=0, weight=0.0, is_filler=True)
        return [*(replace(batch, is_last=False) for batch in own), filler]


@dataclass(frozen=True)
class Plan:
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
        per_step = config.samples_per_step
        if config.drop_last and samples < per_step:
            raise BadInput(
                f"drop_last=true drops everything, as a step has {per_step} samples and the data {samples}. "
                "Use a smaller batch, or drop_last=false."
            )
        per_epoch = steps_in(samples, per_step, config.batch_size, config.drop_last)
        epochs = config.epochs or (None if config.steps else DEFAULT_EPOCHS)
        return cls(
            source=SeededSource(config.seed, samples, config.shuffle),
            samples_per_epoch=per_epoch * per_step if config.drop_last else samples,
            steps_per_epoch=per_epoch,
            total_steps=min(limit for limit in (config.steps, epochs and epochs * per_epoch) if limit),
            batch_size=config.batch_size,
            samples_per_step=per_step,
            world_size=config.world_size,
            # An exact run must weigh its micro-batches in the same way at every world size.
            divisor=per_step // config.batch_size if config.reduction == "exact" else config.world_size,
        )

    @property
    def nominal_steps(self) -> int:
        """The run's length, if it keeps its first batch."""
        return self.total_steps

    def steps(self) -> Iterator[Step]:
        for index in itertools.count(self.first_step):
            yield (step := self.step(index))
            if step.place.ends_run:
                return

    def place(self, index: int) -> Place:
        epoch, within = divmod(index, self.steps_per_epoch)
        start, ends_epoch = within * self.samples_per_step, within == self.steps_per_epoch - 1
        samples = self.samples_per_epoch - start if ends_epoch else self.samples_per_step
        is_full = samples >= min(self.samples_per_step, self.samples_per_epoch)
        return Place(epoch, start, samples, is_full, ends_epoch, index == self.total_steps - 1)

    def progress(self, index: int) -> float:
        """The share of the run that is done before this step."""
        return index / self.total_steps

    def gain(self, index: int) -> float:
        """What the rate is multiplied by, for a batch that is not the first step's."""
        return 1.0

    def step(self, index: int) -> Step:
        epoch, start, samples, *_ = place = self.place(index)
        sizes = self._cut(samples)
        batches = []
        for rank in range(self.world_size):
            for position in range(rank, len(sizes), self.world_size):
                slot = Slot(index, epoch, position, rank, start + position * self.batch_size, sizes[position])
                batches.append(
                    MicroBatch(
                        rank,
                        position,
                        self.source.indices(slot),
                        self.source.seed(slot),
                        count=slot.size,
                        weight=slot.size * self.divisor / samples,
                        is_last=position + self.world_size >= len(sizes),
                    )
                )
        return Step(index, epoch, samples, tuple(batches), place)

    def weighed(self, step: Step, counts: Sequence[int]) -> Step:
        """By these counts of targets, which are by position, in place of samples."""
        total = max(1, sum(counts))
        batches = (
            replace(batch, count=counts[batch.position], weight=counts[batch.position] * self.divisor / total)
            for batch in step.batches
        )
        return replace(step, batches=tuple(batches))

    def _cut(self, samples: int) -> list[int]:
        full, rest = divmod(samples, self.batch_size)
        if rest == 1 and full:  # batch norm cannot train on one sample
            return [self.batch_size] * (full - 1) + [self.batch_size + 1]
        return [self.batch_size] * full + ([rest] if rest else [])
