"""Name what went wrong in an exchange, from the numbers alone.

Most mistakes deliver some other weighted sum of the ranks' gradients. So the error is fitted by the
ranks' gradients, and the weights that fit say which mistake it is.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from bench.errors import plural
from bench.records import Cause
from bench.verify.elementwise import TensorErrors
from bench.verify.observations import Stage, Violation

Vector = NDArray[np.float64]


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
    clip: float | None = None
    holders: int = 1  # the ranks that hold its shards. Every such group should receive the same

    @property
    def ranks_agree(self) -> bool:
        return len(set(self.received[self.rank % self.holders :: self.holders])) == 1

    @property
    def is_stale(self) -> bool:
        return self.received_before is not None and self.received_before == self.received[self.rank]

    @property
    def subject(self) -> str:
        what = "every gradient" if self.everywhere else f"the gradient of {self.tensor}"
        return what if self.ranks_agree else f"{what} on rank {self.rank}"

    def violation(
        self, cause: Cause, seen: str, remedy: str, rank: int | None = None, **figures: float
    ) -> Violation:
        blamed = self.rank if rank is None else rank
        return Violation(
            Stage.EXCHANGE, cause, self.step, blamed, self.tensor, seen, remedy, figures, not self.ranks_agree
        )


def diagnose(mismatch: Mismatch, errors: Sequence[TensorErrors]) -> Violation:
    """`errors` covers every tensor, and at least one is wrong."""
    wrong = [tensor for tensor in errors if tensor.wrong]
    first = wrong[0]
    norms = np.sqrt(np.sum([tensor.gram for tensor in errors], axis=0).diagonal()[:-1])
    slack = math.sqrt(sum(tensor.squared_bound for tensor in wrong))
    gram = np.sum([tensor.gram for tensor in wrong], axis=0)
    count, nonzero = sum(tensor.wrong for tensor in wrong), sum(tensor.nonzero for tensor in wrong)
    if violation := fitted_cause(mismatch, gram, slack, nonzero, norms if mismatch.holders == 1 else None):
        return violation
    formats = {tensor.explained_by for tensor in wrong}
    if None not in formats and count > nonzero / 2:
        name = str(min(formats, key=str)).removeprefix("torch.")
        return mismatch.violation(
            Cause.PRECISION_LOSS,
            f"{mismatch.subject} is only as precise as {name}.",
            "Something compresses the gradients: turn it off, or declare the compression.",
        )
    if not mismatch.ranks_agree or first.wrong < 0.9 * first.nonzero or not np.isfinite(gram).all():
        return corruption(mismatch, f"{plural(first.wrong, 'element')} of {mismatch.tensor}")
    return mismatch.violation(
        Cause.UNEXPLAINED,
        f"{mismatch.subject} is not the mean over the ranks, in a way that fits no known mistake.",
        "Look at what the backend does to it.",
    )


def corruption(mismatch: Mismatch, what: str) -> Violation:
    where = "on every rank" if mismatch.ranks_agree and mismatch.holders == 1 else f"on rank {mismatch.rank}"
    return mismatch.violation(
        Cause.CORRUPT_GRADIENT,
        f"{what} came out of the exchange wrong {where}.",
        "Look for a buffer that is reused or read too early, and at the network and memory.",
    )


def fitted_cause(
    mismatch: Mismatch, gram: Vector, slack: float, equations: int, norms: Vector | None
) -> Violation | None:
    """`gram` holds the inner products of the ranks' gradients and the error; `slack` is its rounding."""
    if mismatch.is_stale:
        return mismatch.violation(
            Cause.STALE_GRADIENT,
            f"the gradient of {mismatch.tensor} is the previous step's.",
            "Read it only after the exchange.",
        )
    if not np.isfinite(gram).all():
        return None
    error = math.sqrt(gram[-1, -1])
    for weights, violation in _suspects(mismatch, gram, equations, norms):
        change = np.append((1 - weights) / mismatch.divisor, 1)
        left = math.sqrt(max(0.0, change @ gram @ change))
        if left <= min(error / 10, max(slack * max(1.0, np.abs(weights).max()), error / 1000)):
            return violation
    return None


def _suspects(
    mismatch: Mismatch, gram: Vector, equations: int, norms: Vector | None
) -> Iterator[tuple[Vector, Violation]]:
    """Each known mistake: the weight it gives each rank, where 1 is right, and what to say if it fits."""
    ranks = len(gram) - 1
    among, with_error = gram[:-1, :-1], gram[:-1, -1] * mismatch.divisor
    each = np.eye(ranks)
    clipped = mismatch.violation(
        Cause.LOCAL_GRADIENT,
        "the ranks' gradients were shrunk one by one before the exchange.",
        "Clip after it: the mean of clipped gradients is not the clipped mean.",
    )
    if not mismatch.ranks_agree:
        not_reduced = mismatch.violation(
            Cause.NOT_REDUCED,
            f"{mismatch.subject} is that rank's own: nothing was exchanged.",
            "Exchange every gradient before the update. Under DDP, call the wrapper, not its .module.",
        )
        for weight in (1.0, mismatch.divisor):
            yield each[mismatch.rank] * weight, not_reduced
        first, size = mismatch.rank - mismatch.rank % mismatch.holders, mismatch.holders
        yield (
            each[first : first + size].mean(0) * mismatch.divisor,
            mismatch.violation(
                Cause.NOT_REDUCED,
                f"{mismatch.subject} is the mean over ranks {first} to {first + size - 1} alone.",
                "The sharding groups must average with each other: give the mesh its axis of replicas.",
            ),
        )
    if mismatch.clip is not None and norms is not None:
        yield mismatch.clip / np.maximum(norms, mismatch.clip), clipped
    if among.sum() > 0:
        factor = 1 + with_error.sum() / among.sum()
        yield np.full(ranks, factor), wrong_scale(mismatch, float(factor), ranks)
    for absent in range(ranks if ranks > 1 else 0):
        missing = mismatch.violation(
            Cause.MISSING_RANK,
            f"rank {absent}'s share is missing from {mismatch.subject}.",
            "See that this rank is in the group, and sends after its backward pass.",
            absent,
        )
        for weight in (1, ranks / (ranks - 1)):
            yield (1 - each[absent]) * weight, missing
    if equations >= ranks + 3:  # with fewer, anything would fit
        weights = 1 + np.linalg.lstsq(among, with_error, rcond=None)[0]
        if mismatch.clip is not None and norms is None and weights.max() < 1.001:
            yield weights, clipped
        odd = int(np.abs(weights - 1).argmax())
        seen = f"rank {odd} counts {weights[odd]:.4g} times as much as it should in {mismatch.subject}."
        remedy = "Weight ranks by their samples alone."
        yield (
            weights,
            mismatch.violation(Cause.UNEQUAL_WEIGHTING, seen, remedy, odd, weight=float(weights[odd])),
        )


def wrong_scale(mismatch: Mismatch, factor: float, ranks: int) -> Violation:
    if ranks > 1 and math.isclose(factor, ranks, rel_tol=0.01):
        remedy = "They are being summed, not averaged: divide by the number of ranks."
    elif ranks > 1 and math.isclose(factor, 1 / ranks, rel_tol=0.01):
        remedy = "The mean is being divided by the number of ranks again: divide once."
    else:
        remedy = "Look for a stray factor in or after the exchange."
    shown = f"{factor:z.3f}" if abs(factor - 1) > 9e-4 else f"{factor:.12g}"
    seen = f"{mismatch.subject} is {shown} times the mean over {plural(ranks, 'rank')}."
    return mismatch.violation(Cause.GRADIENT_SCALE, seen, remedy, factor=factor)
