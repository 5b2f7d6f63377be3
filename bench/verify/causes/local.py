"""Why a rank's own gradient is not what a replay of its passes gives.

Each candidate is another weighting of the micro-batches, and predicts what a replay under it gives.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from bench.harness.workloads.plan import MicroBatch, Plan, Step
from bench.records import Cause
from bench.verify.causes import fitting
from bench.verify.ledger import Stage, Violation
from bench.verify.sketch import Vector, norm

# It gives the factor on each micro-batch's loss.
Weighting = Callable[[MicroBatch], float]

_MOST_LEFT = 0.01  # the share of the difference that a candidate may leave


@dataclass(frozen=True)
class LocalMismatch:
    """The first tensor in which a rank's own gradient differs from its replay."""

    plan: Plan
    step: Step
    rank: int
    tensor: str
    counts: Sequence[int]  # each micro-batch's samples or targets, by its position

    def diagnose(
        self, observed: Vector, replayed: Vector, replay: Callable[[Weighting], Vector]
    ) -> Violation:
        """Name the cause from sketches. `replay` makes the passes again, under another weighting."""
        tolerance = _MOST_LEFT * norm(observed - replayed)
        if 0 < tolerance < math.inf:  # or anything would fit
            for weighting, violation in self._candidates():
                if fitting.explains(replay(weighting), observed, tolerance):
                    return violation
            factor = fitting.best_factor(replayed, observed)
            if fitting.explains(factor * replayed, observed, tolerance):
                seen = f"own gradient is {factor:.4g} times the replayed one."
                remedy = "Look at how the loss is scaled."
                return self._violation(Cause.GRADIENT_SCALE, seen, remedy, factor=factor)
        seen = f"own gradient of {self.tensor} is not what its samples give from its weights."
        remedy = "Look at the inputs, the loss, and anything that changes gradients in the backward pass."
        return self._violation(Cause.LOCAL_GRADIENT, seen, remedy)

    def _candidates(self) -> Iterator[tuple[Weighting, Violation]]:
        step, counts = self.step, self.counts
        by_rank = Counter[int]()
        for batch in step.batches:
            by_rank[batch.rank] += counts[batch.position]
        has, total = by_rank[self.rank], sum(counts)

        own = step.micro_batches(range(self.rank, self.rank + 1))
        if any(counts[batch.position] * step.samples != len(batch.indices) * total for batch in own):
            seen = (
                f"micro-batches are weighted by their {sum(len(batch.indices) for batch in own)} of the "
                f"step's {step.samples} samples, though they have {has} of its {total} targets."
            )
            remedy = "Weight each micro-batch's loss by the targets that count."
            found = self._violation(Cause.UNEQUAL_WEIGHTING, seen, remedy, targets=has, step_targets=total)
            yield lambda batch: len(batch.indices) * self.plan.divisor / step.samples, found

        unit = "samples" if total == step.samples else "targets"
        seen = (
            f"gradient is weighted as if all ranks had equal {unit}, though it has {has} of the step's "
            f"{total}: a mean of means."
        )
        remedy = f"Weight each micro-batch's loss by its {unit}."
        found = self._violation(Cause.UNEQUAL_WEIGHTING, seen, remedy, **{unit: has, f"step_{unit}": total})
        share = self.plan.divisor / self.plan.world_size
        batches = Counter(batch.rank for batch in step.batches)
        # A rank's own mean may be over its samples, or over its micro-batches.
        yield lambda batch: share * counts[batch.position] / max(1, by_rank[batch.rank]), found
        yield lambda batch: share / batches[batch.rank], found

    def _violation(self, cause: Cause, seen: str, remedy: str, **figures: float) -> Violation:
        seen = f"rank {self.rank}'s {seen}"
        return Violation(Stage.LOCAL, cause, self.step.index, self.rank, self.tensor, seen, remedy, figures)
