"""Mistakes in what the ranks train on, and in how it is weighed. Each gives the trainer another plan."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from bench.harness.spec import TrainSpec
from bench.harness.workloads.plan import Indices, Plan, SampleSource, Slot, Step


@dataclass(frozen=True)
class _Source:
    """Passes the right source's samples and seeds on. A subclass gets one of the two wrong."""

    right: SampleSource
    plan: Plan

    def indices(self, slot: Slot) -> Indices:
        return self.right.indices(slot)

    def seed(self, slot: Slot) -> int:
        return self.right.seed(slot)


class _NoSampler(_Source):
    """Every rank walks through the whole shuffled set from its start."""

    def indices(self, slot: Slot) -> Indices:
        plan = self.plan
        rounds_a_step = -(-plan.samples_per_step // (plan.batch_size * plan.world_size))
        batches_before = slot.step % plan.steps_per_epoch * rounds_a_step + slot.position // plan.world_size
        return self.right.indices(slot._replace(start=batches_before * plan.batch_size))


class _Padded(_Source):
    """Like DistributedSampler, it goes on with the epoch's first samples once it runs out."""

    def indices(self, slot: Slot) -> Indices:
        order = self.right.indices(slot._replace(start=0, size=self.plan.samples_per_epoch))
        return order.take(np.arange(slot.start, slot.start + slot.size), mode="wrap")


class _NoSetEpoch(_Source):
    """Every epoch has the first one's order."""

    def indices(self, slot: Slot) -> Indices:
        return self.right.indices(slot._replace(epoch=0))


class _OneSeed(_Source):
    """Every rank draws rank 0's dropout masks."""

    def seed(self, slot: Slot) -> int:
        return self.right.seed(slot._replace(position=slot.position - slot.rank))


class _MeanOfMeans(Plan):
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


class _BySamples(Plan):
    """A micro-batch weighs by its samples, though its loss is the mean over its targets."""

    def weighed(self, step: Step, counts: Sequence[int]) -> Step:
        right = super().weighed(step, counts)
        pairs = zip(right.batches, step.batches, strict=True)
        return replace(step, batches=tuple(replace(batch, weight=old.weight) for batch, old in pairs))


def _drawing_from(source: type[_Source], spec: TrainSpec, extra_samples: int = 0) -> TrainSpec:
    plan = spec.plan
    samples = plan.samples_per_epoch + extra_samples
    return replace(spec, plan=replace(plan, source=source(plan.source, plan), samples_per_epoch=samples))


def same_data(spec: TrainSpec) -> TrainSpec:
    return _drawing_from(_NoSampler, spec)


def padded_sampler(spec: TrainSpec) -> TrainSpec:
    return _drawing_from(_Padded, spec, -spec.plan.samples_per_epoch % spec.plan.world_size)


def no_set_epoch(spec: TrainSpec) -> TrainSpec:
    return _drawing_from(_NoSetEpoch, spec)


def same_dropout(spec: TrainSpec) -> TrainSpec:
    return _drawing_from(_OneSeed, spec)


def mean_of_means(spec: TrainSpec) -> TrainSpec:
    return replace(spec, plan=_MeanOfMeans(**vars(spec.plan)))


def weigh_by_samples(spec: TrainSpec) -> TrainSpec:
    return replace(spec, plan=_BySamples(**vars(spec.plan)))


def scheduler_per_rank(spec: TrainSpec) -> TrainSpec:
    return replace(spec, recipe=replace(spec.recipe, pace=spec.plan.world_size))
