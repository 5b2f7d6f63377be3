"""Why a delivered gradient is not the mean of the ranks' own.

Each candidate is a weight for every rank, where 1 is right. It must explain the error, which is the delivered
gradient less the mean. Our own loop and `watch` both come here, with whole tensors or only with checksums.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bench.errors import plural
from bench.records import Cause
from bench.verify.causes import fitting
from bench.verify.elementwise import TensorErrors
from bench.verify.ledger import Stage, Violation
from bench.verify.sketch import Vector, norm

CLIP_SHARDS = (
    "Each rank is clipping by the norm of its own shard. Under FSDP call model.clip_grad_norm_(), and not "
    "torch.nn.utils.clip_grad_norm_()."
)
# As shares of the error: a candidate may always leave the first, and never more than the second.
_ALWAYS_LEFT = 0.001
_MOST_LEFT = 0.1


@dataclass(frozen=True)
class Mismatch:
    """The first tensor whose delivered gradient is not the mean."""

    step: int
    rank: int
    tensor: str
    received: Sequence[int | None]  # its hash on each rank
    everywhere: bool  # the other tensors are wrong too
    divisor: int
    received_before: int | None = None  # by this rank, a step earlier
    clip: float | None = None  # the norm to which the gradient is clipped
    holders: int = 1  # the ranks that hold its shards. Every such group should receive the same

    @property
    def ranks_agree(self) -> bool:
        return len(set(self.received[self.rank % self.holders :: self.holders])) == 1

    @property
    def is_stale(self) -> bool:
        return self.received_before is not None and self.received_before == self.received[self.rank]

    @property
    def subject(self) -> str:
        """The words with which a finding names what is wrong."""
        what = "every gradient" if self.everywhere else f"the gradient of {self.tensor}"
        return what if self.ranks_agree else f"{what} on rank {self.rank}"

    def violation(
        self, cause: Cause, seen: str, remedy: str, rank: int | None = None, **figures: float
    ) -> Violation:
        """Return a violation that blames `rank`, or else the rank that received the wrong tensor."""
        blamed = self.rank if rank is None else rank
        return Violation(
            Stage.EXCHANGE, cause, self.step, blamed, self.tensor, seen, remedy, figures, not self.ranks_agree
        )


def diagnose(mismatch: Mismatch, errors: Sequence[TensorErrors]) -> Violation:
    """Name the cause from whole tensors. `errors` covers every tensor, and at least one is wrong."""
    wrong = [tensor for tensor in errors if tensor.wrong]
    nonzero = sum(tensor.nonzero for tensor in wrong)
    rows = np.hstack([tensor.rows for tensor in wrong])
    rounding = math.sqrt(sum(tensor.squared_bound for tensor in wrong))
    norms = np.linalg.norm(np.hstack([tensor.rows[:-1] for tensor in errors]), axis=1)
    found = fitted_cause(mismatch, rows, rounding, nonzero, norms if mismatch.holders == 1 else None)
    if found:
        return found
    formats = {tensor.explained_by for tensor in wrong}
    if None not in formats and sum(tensor.wrong for tensor in wrong) > nonzero / 2:
        name = str(min(formats, key=str)).removeprefix("torch.")
        remedy = "Something compresses the gradients: turn it off, or declare the compression."
        seen = f"{mismatch.subject} is only as precise as {name}."
        return mismatch.violation(Cause.PRECISION_LOSS, seen, remedy)
    if not mismatch.ranks_agree or wrong[0].wrong < 0.9 * wrong[0].nonzero or not np.isfinite(rows).all():
        return corruption(mismatch, f"{plural(wrong[0].wrong, 'element')} of {mismatch.tensor}")
    seen = f"{mismatch.subject} is not the mean over the ranks, in a way that fits no known mistake."
    return mismatch.violation(Cause.UNEXPLAINED, seen, "Look at what the backend does to it.")


def fitted_cause(
    mismatch: Mismatch, rows: Vector, rounding: float, equations: int, norms: Vector | None = None
) -> Violation | None:
    """Return the first known mistake that explains the error, if there is one.

    `rows` has each rank's gradient and then the error, all taken from `equations` numbers. `rounding` is the
    norm of the error that a correct exchange may have, and `norms` are those of the ranks' whole gradients.
    """
    if mismatch.is_stale:
        seen = f"the gradient of {mismatch.tensor} is the previous step's."
        return mismatch.violation(Cause.STALE_GRADIENT, seen, "Read it only after the exchange.")
    if not np.isfinite(rows).all():
        return None
    parts, error = rows[:-1] / mismatch.divisor, rows[-1]
    for weights, violation in _candidates(mismatch, parts, error, equations, norms):
        allowed = max(rounding * max(1.0, np.abs(weights).max()), _ALWAYS_LEFT * norm(error))
        if fitting.explains((weights - 1) @ parts, error, min(allowed, _MOST_LEFT * norm(error))):
            return violation
    return None


def _candidates(
    mismatch: Mismatch, parts: Vector, error: Vector, equations: int, norms: Vector | None
) -> Iterator[tuple[Vector, Violation]]:
    """Yield each known mistake's weights for the ranks, and what to say if they fit. Simple ones go first."""
    ranks = len(parts)
    only = np.eye(ranks)
    subject = mismatch.subject
    if not mismatch.ranks_agree:
        seen = f"{subject} is that rank's own: nothing was exchanged."
        remedy = "Exchange every gradient before the update. Under DDP, call the wrapper, not its .module."
        for weight in (1.0, mismatch.divisor):
            yield only[mismatch.rank] * weight, mismatch.violation(Cause.NOT_REDUCED, seen, remedy)
        first = mismatch.rank - mismatch.rank % mismatch.holders
        group = only[first : first + mismatch.holders]
        seen = f"{subject} is the mean over ranks {first} to {first + mismatch.holders - 1} alone."
        remedy = "The sharding groups must average with each other: give the mesh its axis of replicas."
        yield group.mean(0) * mismatch.divisor, mismatch.violation(Cause.NOT_REDUCED, seen, remedy)

    seen = "the ranks' gradients were shrunk one by one before the exchange."
    remedy = "Clip after it: the mean of clipped gradients is not the clipped mean."
    clipped = mismatch.violation(Cause.LOCAL_GRADIENT, seen, remedy)
    if mismatch.clip is not None and norms is not None:
        yield mismatch.clip / np.maximum(norms, mismatch.clip), clipped

    if parts.sum(0).any():
        factor = 1 + fitting.best_factor(parts.sum(0), error)
        yield np.full(ranks, factor), wrong_scale(mismatch, factor, ranks)

    for absent in range(ranks) if ranks > 1 else ():
        seen = f"rank {absent}'s share is missing from {subject}."
        remedy = "See that this rank is in the group, and sends after its backward pass."
        for weight in (1, ranks / (ranks - 1)):
            yield (1 - only[absent]) * weight, mismatch.violation(Cause.MISSING_RANK, seen, remedy, absent)

    if equations >= ranks + fitting.SPARE_EQUATIONS:
        weights = 1 + fitting.best_weights(parts, error)
        if mismatch.clip is not None and norms is None and weights.max() < 1.001:
            yield weights, clipped
        odd = int(np.abs(weights - 1).argmax())
        weight = float(weights[odd])
        seen = f"rank {odd} counts {weight:.4g} times as much as it should in {subject}."
        remedy = "Weight ranks by their samples alone."
        yield weights, mismatch.violation(Cause.UNEQUAL_WEIGHTING, seen, remedy, odd, weight=weight)


def wrong_scale(mismatch: Mismatch, factor: float, ranks: int) -> Violation:
    """Return the violation for a gradient that is `factor` times the mean."""
    if ranks > 1 and fitting.is_near(factor, ranks):
        remedy = "They are being summed, not averaged: divide by the number of ranks."
    elif ranks > 1 and fitting.is_near(factor, 1 / ranks):
        remedy = "The mean is being divided by the number of ranks again: divide once."
    else:
        remedy = "Look for a stray factor in or after the exchange."
    shown = f"{factor:z.3f}" if abs(factor - 1) > 9e-4 else f"{factor:.12g}"
    seen = f"{mismatch.subject} is {shown} times the mean over {plural(ranks, 'rank')}."
    return mismatch.violation(Cause.GRADIENT_SCALE, seen, remedy, factor=factor)


def corruption(mismatch: Mismatch, what: str) -> Violation:
    """Return the violation for an error that has no pattern."""
    where = "on every rank" if mismatch.ranks_agree and mismatch.holders == 1 else f"on rank {mismatch.rank}"
    remedy = "Look for a buffer that is reused or read too early, and at the network and memory."
    seen = f"{what} came out of the exchange wrong {where}."
    return mismatch.violation(Cause.CORRUPT_GRADIENT, seen, remedy)


def infer_clipping(errors: Sequence[TensorErrors], divisor: int) -> tuple[float | None, float]:
    """Guess how a script has scaled its gradients, since it does not say whether it clips.

    Returns the norm to which two ranks or more were brought before the exchange, if any, and the largest
    weight of a rank. One rank that counts for less is no sign of clipping, since it may be meant to.
    """
    rows = np.hstack([tensor.rows for tensor in errors])
    if not np.isfinite(rows).all():
        return None, 1.0
    weights = 1 + fitting.best_weights(rows[:-1] / divisor, rows[-1])
    shrunk = weights * np.linalg.norm(rows[:-1], axis=1)
    least = int(weights.argmin())
    alike = sum(math.isclose(length, shrunk[least], rel_tol=1e-4) for length in shrunk)
    clip = float(shrunk[least]) if 0 < weights[least] < 0.999 and alike > 1 else None
    return clip, float(weights.max())


def shards_clipped_apart(mismatch: Mismatch, shards: Vector, mean: Vector) -> Violation | None:
    """Return the violation if each rank has the mean's shards, but shrunk by a factor of its own.

    `shards` has a row for each rank. Each number in it and in `mean` is in units of its own rounding.
    """
    holders = np.flatnonzero(np.any(shards, axis=1))
    has_equations = np.count_nonzero(mean) >= len(holders) + fitting.SPARE_EQUATIONS
    if len(holders) < 2 or not has_equations or not np.isfinite(shards).all():
        return None
    inverses = fitting.best_weights(shards[holders], mean)
    if np.abs(inverses @ shards[holders] - mean).max() > 2 or inverses.min() < 0.99:
        return None
    factor, other = float(1 / inverses.max()), float(1 / inverses.min())
    if factor > other * 0.999:
        return None
    rank = int(holders[inverses.argmax()])
    seen = (
        f"rank {rank}'s shards of the gradient are {factor:.3f} times the mean, and rank "
        f"{holders[inverses.argmin()]}'s {other:.3f} times."
    )
    return mismatch.violation(Cause.LOCAL_GRADIENT, seen, CLIP_SHARDS, rank, factor=factor)
