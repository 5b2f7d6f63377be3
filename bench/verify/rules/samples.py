"""The ranks must draw different samples and different random numbers, and those that the plan gives."""

from collections.abc import Iterator, Sequence

import numpy as np

from bench.errors import listed, plural
from bench.harness.workloads.plan import Plan
from bench.records import Cause
from bench.verify.evidence import Evidence, Samples
from bench.verify.observations import Doubt, Stage, Violation

_SHARE_THE_DATA = "Give each rank its own share of the data, as DistributedSampler does."


def distinct_random_states(ranks: Sequence[Evidence]) -> Iterator[Violation]:
    if not any(evidence.uses_randomness for evidence in ranks):
        return
    earlier = set()
    passes = [pair for evidence in ranks for pair in evidence.random_states]
    for rank, state in passes:
        if state in earlier:
            alike = sorted({other for other, other_state in passes if other_state == state})
            who = f"ranks {listed(alike)}" if len(alike) > 1 else f"several micro-batches of rank {rank}"
            seen = f"{who} began from the same random state, and so drew the same dropout masks."
            remedy = "Seed each rank, or each micro-batch, differently."
            yield Violation(Stage.DATA, Cause.SHARED_RANDOMNESS, ranks[0].step, rank, None, seen, remedy)
            return
        earlier.add(state)


def distinct_inputs(ranks: Sequence[Evidence]) -> Iterator[Violation | Doubt]:
    """For when the samples' indices are unknown."""
    inputs = [set(evidence.inputs) for evidence in ranks]
    # The ranks that have all that one of them has. Rank 0 may have made a further pass.
    groups = ([rank for rank, other in enumerate(inputs) if some <= other] for some in inputs if some)
    if not (alike := next((group for group in groups if len(group) > 1), None)):
        return
    seen = f"ranks {listed(alike)} were fed the same inputs."
    violation = Violation(
        Stage.DATA, Cause.DUPLICATE_SAMPLES, ranks[0].step, alike[1], None, seen, _SHARE_THE_DATA
    )
    random_states = {tuple(state for _, state in ranks[rank].random_states) for rank in alike}
    if len(random_states) == 1 and len({ranks[rank].loss.value for rank in alike}) == len(alike):
        yield violation.as_doubt(
            "Their losses differ, so they may share a constant or a prompt, and not the targets."
        )
    else:
        yield violation


class PlannedSamples:
    def __init__(self, plan: Plan, samples: int) -> None:
        self._plan = plan
        self._seen = np.zeros(samples, bool)
        self._epoch = -1
        self._opening: list[list[int]] = []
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

    def __call__(self, ranks: Sequence[Evidence]) -> list[Violation]:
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
            self._epoch, self._opening = epoch, order
            self._seen[:] = False
        found += self._duplicates(drawn, step, epoch)
        if not found and not as_planned and self._follows_order:
            add(
                Cause.UNEXPLAINED, "the ranks drew other samples than the seed gives.", "Look at the sampler."
            )
        self._follows_order &= not found

        shared = list(distinct_random_states(ranks))
        self._follows_seeds &= not shared
        seeds_matter = self._follows_seeds and as_planned and any(e.uses_randomness for e in ranks)
        if seeds_matter and [batch.seed for batch in drawn] != [batch.seed for batch in planned]:
            add(
                Cause.UNEXPLAINED,
                "dropout did not draw from the step's seeds.",
                "Look at where seeds are set.",
            )
        return found + shared

    def _duplicates(self, drawn: list[Samples], step: int, epoch: int) -> Iterator[Violation]:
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
        verb = "were" if repeats > 1 else "was"
        seen = f"{plural(repeats, 'sample')} {verb} drawn a second time in epoch {epoch}."
        if len(alike := sorted({batch.rank for batch in drawn if batch.indices == first.indices})) > 1:
            seen, remedy = (
                f"ranks {listed(alike)} drew the same {len(first.indices)} samples.",
                _SHARE_THE_DATA,
            )
        elif self._plan.samples_per_epoch >= len(self._seen) + self._plan.world_size:
            remedy = (
                "Each rank goes through all the data by itself. Share it out, as DistributedSampler does."
            )
        else:
            remedy = (
                "A sampler that pads to even out the ranks does this: let the last step be short, or drop it."
            )
        yield Violation(
            Stage.DATA, Cause.DUPLICATE_SAMPLES, step, first.rank, None, seen, remedy, {"repeats": repeats}
        )
