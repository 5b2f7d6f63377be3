"""A step's gradient must start from zero, and exist just where some rank used the parameter."""

import math
from collections.abc import Iterator, Sequence

from bench.records import Cause
from bench.verify.evidence import Evidence
from bench.verify.observations import Doubt, Note, Stage, Violation


def zeroed_gradients(ranks: Sequence[Evidence]) -> Iterator[Violation | Doubt]:
    for rank, evidence in enumerate(ranks):
        for name, is_untouched in evidence.left_over.items():
            step, subject = evidence.step, f"rank {rank}'s gradient of {name}"
            if step and is_untouched:
                seen = f"{subject} still holds the previous step's."
                remedy = "Call optimizer.zero_grad() after each update."
                yield Violation(Stage.LOCAL, Cause.STALE_GRADIENT, step, rank, name, seen, remedy)
            else:
                text = (
                    f"at step {step} {subject} did not start from zero, so the exchange could not be checked."
                )
                yield Doubt(text, Stage.LOCAL, Cause.STALE_GRADIENT)
            return


def finite_gradients(ranks: Sequence[Evidence]) -> Iterator[Note]:
    """A gradient scaler overflows on purpose."""
    for rank, evidence in enumerate(ranks):
        if not evidence.is_finite and evidence.loss.by_scaler == 1:
            yield Note(f"At step {evidence.step} rank {rank}'s own gradient was not finite.")
            return


def none_when_unused(
    ranks: Sequence[Evidence], tensors: Sequence[str], moves_on_zero: bool
) -> Iterator[Violation]:
    """`moves_on_zero` says whether the optimizer treats a gradient of zeros unlike none at all."""
    sums = [evidence.sums for evidence in ranks if evidence.sums]
    for index, name in enumerate(tensors):
        if not moves_on_zero and not any(of_rank.local_norms[index] for of_rank in sums):
            continue
        used = any(of_rank.used[index] for of_rank in sums)
        for rank, evidence in enumerate(ranks):
            if (name in evidence.gradients) == used:
                continue
            if used:
                seen = f"{name} was used but has no gradient on rank {rank}, so the optimizer skips it."
            else:
                seen = f"no rank used {name}, yet it got zeros, so decay and momentum move it."
            remedy = "A gradient should be None exactly when no rank has one."
            yield Violation(Stage.UPDATE, Cause.OPTIMIZER_UPDATE, evidence.step, rank, name, seen, remedy)
            return


def skipped_when_overflowed(ranks: Sequence[Evidence]) -> Iterator[Violation]:
    """Under a gradient scaler."""
    overflowed = not all(math.isfinite(checksum) for e in ranks if e.sums for checksum in e.sums.delivered)
    for rank, evidence in enumerate(ranks):
        if evidence.is_skipped != overflowed:
            seen = "applied a gradient that had overflowed" if overflowed else "skipped a finite gradient"
            remedy = (
                "All ranks must skip the update just when any rank's gradient, or shard of it, is not finite."
            )
            yield Violation(
                Stage.UPDATE,
                Cause.OPTIMIZER_UPDATE,
                evidence.step,
                rank,
                None,
                f"rank {rank} {seen}.",
                remedy,
                splits_replicas=True,
            )
            return
