"""Mistakes in what the ranks train on, and in how it is weighed. Each gives the trainer another plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bench.harness.spec import TrainSpec
from bench.harness.workloads.plan import Indices, Plan, SampleSource, Slot, Step


@dataclass(frozen=True)
class _WrongSource:
    """Passes the right source's samples and seeds on. A subclass gets one of the two wrong."""

    right: SampleSource
    plan: Plan

    @classmethod
    def inject(cls, spec: TrainSpec) -> TrainSpec:
        return replace(spec, plan=replace(spec.plan, source=cls(spec.plan.source, spec.plan)))

    def indices(self, slot: Slot) -> Indices:
        return self.right.indices(slot)

    def seed(self, slot: Slot) -> int:
        return self.right.seed(slot)


class NoSampler(_WrongSource):
    """Every rank walks through the whole shuffled set from its start."""

    def indices(self, slot: Slot) -> Indices:
        plan = self.plan
        rounds_a_step = -(-plan.samples_per_step // (plan.batch_size * plan.world_size))
        batches_before = slot.step % plan.steps_per_epoch * rounds_a_step + slot.position // plan.world_size
        return self.right.indices(slot._replace(start=batches_before * plan.batch_size))


class PaddedSampler(_WrongSource):
    """Like DistributedSampler, it goes on with the epoch's first samples once it runs out."""

    @classmethod
    def inject(cls, spec: TrainSpec) -> TrainSpec:
        plan = super().inject(spec).plan
        padding = -plan.samples_per_epoch % plan.world_size
        return replace(spec, plan=replace(plan, samples_per_epoch=plan.samples_per_epoch + padding))

    def indices(self, slot: Slot) -> Indices:
        order = self.right.indices(slot._replace(start=0, size=self.plan.samples_per_epoch))
        return order.take(np.arange(slot.start, slot.start + slot.size), mode="wrap")


class NoSetEpoch(_WrongSource):
    """Every epoch has the first one's order."""

    def indices(self, slot: Slot) -> Indices:
        return self.right.indices(slot._replace(epoch=0))


class OneSeed(_WrongSource):
    """Every rank draws rank 0's dropout masks."""

    def seed(self, slot: Slot) -> int:
        return self.right.seed(slot._replace(position=slot.position - slot.rank))


class _WrongWeights(Plan):
    """A subclass weighs the micro-batches wrongly. It is mixed into whichever kind of plan the run has."""

    @classmethod
    def inject(cls, spec: TrainSpec) -> TrainSpec:
        kind = type(cls.__name__, (cls, type(spec.plan)), {})
        return replace(spec, plan=kind(**vars(spec.plan)))


class MeanOfMeans(_WrongWeights):
    """Each rank takes the mean over its own samples or targets, however many they are."""

    def step(self, index: int) -> Step:
        return self._by_rank(super().step(index))

    def weighed(self, step: Step, counts: Sequence[int]) -> Step:
        return self._by_rank(super().weighed(step, counts))

    def _by_rank(self, step: Step) -> Step:
        totals = np.bincount([b.rank for b in step.batches], [b.count for b in step.batches]).clip(1).tolist()
        batches = (
            replace(b, weight=b.count * self.divisor / (self.world_size * totals[b.rank]))
            for b in step.batches
        )
        return replace(step, batches=tuple(batches))


class BySamples(_WrongWeights):
    """A micro-batch weighs by its samples, though its loss is the mean over its targets."""

    def weighed(self, step: Step, counts: Sequence[int]) -> Step:
        right = super().weighed(step, counts)
        pairs = zip(right.batches, step.batches, strict=True)
        return replace(step, batches=tuple(replace(batch, weight=old.weight) for batch, old in pairs))


def scheduler_per_rank(spec: TrainSpec) -> TrainSpec:
    """Advance the schedule once for each rank in every step."""
    return replace(spec, recipe=replace(spec.recipe, pace=spec.plan.world_size))
