"""Why a rank's own gradient is not what a replay of its passes gives.

Each candidate is another weighting of the micro-batches, and predicts what a replay under it gives. Whole
tensors are compared, because within the tolerance for rounding the fit decides whether there is a finding.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bench.harness.workloads.plan import MicroBatch, Plan, Step
from bench.records import Cause
from bench.verify.elementwise import Gradient
from bench.verify.ledger import Stage, Violation

# It gives the factor on each micro-batch's loss.
Weighting = Callable[[MicroBatch], float]

_MOST_LEFT = 0.01  # the share of the difference that a candidate may leave


@dataclass(frozen=True)
class LocalPasses:
    """The passes that one process makes in a step, for its `ranks`."""

    plan: Plan
    step: Step
    ranks: range
    counts: Sequence[int]  # each micro-batch's samples or targets, by its position

    def weight(self, batch: MicroBatch) -> float:
        """Return the right factor on a micro-batch's loss."""
        return self.counts[batch.position] * self.plan.divisor / max(1, sum(self.counts))

    def diagnose(
        self, tensor: str, observed: Gradient, replayed: Gradient, replay: Callable[[Weighting], Gradient]
    ) -> Violation:
        """Name the cause of a difference in `tensor`. `replay` makes the passes under another weighting."""
        tolerance = _MOST_LEFT * math.hypot(*distances(observed, replayed))
        if math.isfinite(tolerance):  # or anything would fit
            own = self.step.micro_batches(self.ranks)
            for weighting, violation in self._candidates():
                # Under the right weights, a kernel that varies may happen to give the run's very gradient.
                is_right = all(math.isclose(weighting(batch), self.weight(batch)) for batch in own)
                if not is_right and math.hypot(*distances(observed, replay(weighting))) <= tolerance:
                    return replace(violation, tensor=tensor)
            factor = _inner(observed, replayed) / (_inner(replayed, replayed) or 1)
            scaled = (None if gradient is None else gradient.double() * factor for gradient in replayed)
            if math.hypot(*distances(observed, scaled)) <= tolerance:
                seen = f"own gradient is {factor:.4g} times the replayed one."
                remedy = "Look at how the loss is scaled."
                return self._violation(Cause.GRADIENT_SCALE, tensor, seen, remedy, factor=factor)
        seen = f"own gradient of {tensor} is not what its samples give from its weights."
        remedy = "Look at the inputs, the loss, and anything that changes gradients in the backward pass."
        return self._violation(Cause.LOCAL_GRADIENT, tensor, seen, remedy)

    def _candidates(self) -> Iterator[tuple[Weighting, Violation]]:
        step, counts = self.step, self.counts
        by_rank = Counter[int]()
        for batch in step.batches:
            by_rank[batch.rank] += counts[batch.position]
        has, total = by_rank[self.ranks[0]], sum(counts)

        samples = sum(len(batch.indices) for batch in step.micro_batches(self.ranks[:1]))
        seen = (
            f"micro-batches are weighted by their {samples} of the step's {step.samples} samples, though "
            f"they have {has} of its {total} targets."
        )
        remedy = "Weight each micro-batch's loss by the targets that count."
        found = self._violation(Cause.UNEQUAL_WEIGHTING, None, seen, remedy, targets=has, step_targets=total)
        yield lambda batch: len(batch.indices) * self.plan.divisor / step.samples, found

        unit = "samples" if total == step.samples else "targets"
        seen = (
            f"gradient is weighted as if all ranks had equal {unit}, though it has {has} of the step's "
            f"{total}: a mean of means."
        )
        remedy = f"Weight each micro-batch's loss by its {unit}."
        figures = {unit: has, f"step_{unit}": total}
        found = self._violation(Cause.UNEQUAL_WEIGHTING, None, seen, remedy, **figures)
        share = self.plan.divisor / self.plan.world_size
        batches = Counter(batch.rank for batch in step.batches)
        # A rank's own mean may be over its samples, or over its micro-batches.
        yield lambda batch: share * counts[batch.position] / max(1, by_rank[batch.rank]), found
        yield lambda batch: share / batches[batch.rank], found

    def _violation(self, cause: Cause, name: str | None, seen: str, remedy: str, **more: float) -> Violation:
        step, rank = self.step.index, self.ranks[0]
        return Violation(Stage.LOCAL, cause, step, rank, name, f"rank {rank}'s {seen}", remedy, more)


def distances(left: Gradient, right: Iterable[Tensor | None]) -> list[float]:
    """Return the norm of the difference in each tensor, where None counts as zeros."""
    zero = torch.zeros(())
    return [
        float(((zero if a is None else a).double() - (zero if b is None else b)).norm())
        for a, b in zip(left, right, strict=True)
    ]


def _inner(left: Gradient, right: Gradient) -> float:
    pairs = zip(left, right, strict=True)
    return sum(float((a.double() * b).sum()) for a, b in pairs if a is not None and b is not None)
