"""The rules for our own loop, where the plan gives the samples and the recipe gives the update."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from torch import nn

from bench.errors import listed, plural
from bench.harness.recipe import Recipe, Scaling, Schedule
from bench.harness.workloads.plan import Plan
from bench.records import Cause
from bench.system.tensors.updates import Norms
from bench.verify.evidence import RunEvidence, Samples
from bench.verify.ledger import Stage, Violation, wrong_update
from bench.verify.rules import replicas

_ALL_THE_DATA = "Each rank goes through all the data by itself. Share it out, as DistributedSampler does."
_PADDING = "A sampler that pads to even out the ranks does this: let the last step be short, or drop it."


def updated_in_time(ranks: Sequence[RunEvidence]) -> Iterator[Violation]:
    """No layer may run before the last step's update of its weight.

    One that may not have used the weight is blamed only if the replay gave another gradient.
    """
    for rank, evidence in enumerate(ranks):
        differs = any(violation.stage == Stage.LOCAL for violation in evidence.violations)
        for name in (name for name, is_used in evidence.early_weights.items() if is_used or differs):
            seen = f"rank {rank}'s layer with {name} ran before the last step's update of it had arrived."
            remedy = "Each layer must wait for its own update, or the step for all of them."
            yield Violation(Stage.LOCAL, Cause.STALE_WEIGHTS, evidence.step, rank, name, seen, remedy)


def skipped_when_overflowed(ranks: Sequence[RunEvidence]) -> Iterator[Violation]:
    """Under a gradient scaler, all ranks must skip the update just when the gradient has overflowed."""
    overflowed = not np.isfinite([evidence.sums.delivered for evidence in ranks]).all()
    what = "applied a gradient that had overflowed" if overflowed else "skipped a finite gradient"
    remedy = "All ranks must skip the update just when any rank's gradient, or shard of it, is not finite."
    for rank, evidence in enumerate(ranks):
        if evidence.is_skipped != overflowed:
            seen = f"rank {rank} {what}."
            yield wrong_update(evidence.step, rank, None, seen, remedy, splits_replicas=True)
            return


def none_when_unused(
    ranks: Sequence[RunEvidence], tensors: Sequence[str], moves_on_zero: bool, are_shared: bool = True
) -> Iterator[Violation]:
    """A gradient must exist just where some rank used the parameter, or this rank, unless they `are_shared`.

    `moves_on_zero` says whether the optimizer treats a gradient of zeros unlike none at all.
    """
    for index, name in enumerate(tensors):
        if not moves_on_zero and not any(evidence.sums.local_norms[index] for evidence in ranks):
            continue
        by_any = any(evidence.sums.used[index] for evidence in ranks)
        for rank, evidence in enumerate(ranks):
            used = by_any if are_shared else evidence.sums.used[index]
            if (name in evidence.gradients) == used:
                continue
            if used:
                seen = f"{name} was used but has no gradient on rank {rank}, so the optimizer skips it."
            else:
                who = "no rank used" if are_shared else f"rank {rank} did not use"
                seen = f"{who} {name}, yet it got zeros, so decay and momentum move it."
            remedy = "A gradient should be None exactly when no rank has one."
            yield wrong_update(evidence.step, rank, name, seen, remedy)
            return


def untouched_weights(ranks: Sequence[RunEvidence], are_whole: bool) -> Iterator[Violation]:
    """Only the update, or the model itself, may change a weight.

    `are_whole` says that each rank updates all its weights itself. A change that sets the ranks apart then
    lasts, and is left for the next step's `weights_as_built` to name.
    """
    are_apart = any(evidence.changed_weights != ranks[0].changed_weights for evidence in ranks)
    if are_whole and are_apart and not ranks[0].is_replayed:
        return
    remedy = "Only the update may change a weight: look at the exchange, and at hooks."
    for rank, evidence in enumerate(ranks):
        for name in evidence.changed_weights:
            if name not in evidence.written_by_model:
                seen = f"rank {rank}'s {name} changed before the update."
                yield wrong_update(evidence.step, rank, name, seen, remedy)


def shared_updates(ranks: Sequence[RunEvidence]) -> Iterator[Violation]:
    """Where each rank updates only some of the weights, all must have all of them afterwards."""
    violation = partial(Violation, Stage.UPDATE, Cause.REPLICAS_DIFFER, ranks[0].step)
    hashes = [evidence.updated_weights for evidence in ranks]
    for rank, name in replicas.unlike(hashes, hashes[0] or {}):
        seen = f"rank {rank}'s {name} differs from rank 0's after the update."
        remedy = "Each rank updates only its own shard, so gather the weights after every update."
        yield violation(rank, name, seen, remedy, splits_replicas=True)


class ScheduledRates:
    """The learning rates must be the schedule's. This rule scales and warms them up from its own evidence."""

    def __init__(self, recipe: Recipe, plan: Plan, model: nn.Module) -> None:
        """`model` is a plain one, which no backend has wrapped."""
        self.scaling = Scaling(recipe, plan)
        self._schedule = Schedule(recipe, plan, model)
        self._tensors = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    def __call__(self, ranks: Sequence[RunEvidence], holders: int = 1) -> Iterator[Violation]:
        """The run's gradient is in `holders` shards."""
        step, norms = ranks[0].step, None
        if ranks[0].sums.local_squares:  # the rates depend on them
            count = sum(len(evidence.samples) for evidence in ranks)
            of_each = np.sum([evidence.sums.local_squares for evidence in ranks], axis=0) / count
            of_mean = np.sum([evidence.sums.delivered_squares for evidence in ranks[:holders]], axis=0)
            norms = Norms(of_each, of_mean if count > 1 else of_each)
        factors = self.scaling.factors(step, norms)
        scheduled = [group["lr"] for group in self._schedule.settings(step, factors)]
        if not ranks[0].is_skipped:
            yield from replicas.equal_rates(ranks, scheduled, self._tensors if len(factors) > 1 else ())


class PlannedSamples:
    """The ranks must draw the plan's samples, each once an epoch, and seed their dropout as it says."""

    def __init__(self, plan: Plan, samples: int) -> None:
        self._plan = plan
        self._seen = np.zeros(samples, bool)  # in this epoch
        self._epoch = -1
        self._opening: list[list[int]] = []  # the micro-batches of this epoch's first step
        # Once a departure from the plan has been named, and the user expects it, the plan is no guide.
        self._follows_order = self._follows_seeds = True

    def resume(self) -> None:
        """Mark what the epoch drew before the checkpoint. A run that takes one follows its plan."""
        plan = self._plan
        self._epoch = plan.place(plan.first_step - 1).epoch
        for step in map(plan.step, reversed(range(plan.first_step))):
            if step.epoch != self._epoch:
                break
            for batch in step.batches:
                self._seen[batch.indices] = True

    def __call__(self, ranks: Sequence[RunEvidence]) -> list[Violation]:
        step, epoch = ranks[0].step, ranks[0].epoch
        drawn = [batch for evidence in ranks for batch in evidence.samples]
        planned = self._plan.step(step).batches
        order = [batch.indices for batch in drawn]
        as_planned = order == [batch.indices.tolist() for batch in planned]
        found = []

        def add(cause: Cause, seen: str, remedy: str) -> None:
            found.append(Violation(Stage.DATA, cause, step, 0, None, seen, remedy))

        if epoch != self._epoch:
            if order == self._opening and not as_planned:
                seen = f"epoch {epoch} begins with the same samples in the same order as epoch {epoch - 1}."
                add(Cause.ORDER_REPEATS, seen, "Call sampler.set_epoch(epoch) before each epoch.")
            self._epoch = epoch
            self._opening = order
            self._seen[:] = False
        found += self._duplicates(drawn, step)
        if not found and not as_planned and self._follows_order:
            seen = "the ranks drew other samples than the seed gives."
            add(Cause.UNEXPLAINED, seen, "Look at the sampler.")
        self._follows_order &= not found

        shared = list(replicas.distinct_random_states(ranks))
        self._follows_seeds &= not shared
        seeds_matter = self._follows_seeds and as_planned and any(e.uses_randomness for e in ranks)
        if seeds_matter and [batch.seed for batch in drawn] != [batch.seed for batch in planned]:
            seen = "dropout did not draw from the step's seeds."
            add(Cause.UNEXPLAINED, seen, "Look at where seeds are set.")
        return found + shared

    def _duplicates(self, drawn: list[Samples], step: int) -> Iterator[Violation]:
        """Mark the step's samples as seen, and yield a violation if some had been."""
        indices = [index for batch in drawn for index in batch.indices]
        if len(set(indices)) == len(indices) and not self._seen[indices].any():
            self._seen[indices] = True
            return
        repeats = len(indices) - len({index for index in indices if not self._seen[index]})
        repeaters = []
        for batch in drawn:
            if self._seen[batch.indices].any() or len(set(batch.indices)) < len(batch.indices):
                repeaters.append(batch)
            self._seen[batch.indices] = True
        first = repeaters[0]
        alike = sorted({batch.rank for batch in drawn if batch.indices == first.indices})
        verb = "were" if repeats > 1 else "was"
        seen = f"{plural(repeats, 'sample')} {verb} drawn a second time in epoch {self._epoch}."
        if len(alike) > 1:
            seen = f"ranks {listed(alike)} drew the same {len(first.indices)} samples."
            remedy = replicas.SHARE_THE_DATA
        elif self._plan.samples_per_epoch >= len(self._seen) + self._plan.world_size:
            remedy = _ALL_THE_DATA
        else:
            remedy = _PADDING
        figures: dict[str, float] = {"repeats": repeats}
        yield Violation(Stage.DATA, Cause.DUPLICATE_SAMPLES, step, first.rank, None, seen, remedy, figures)
