"""Name what went wrong in an exchange, from the numbers alone.

Most mistakes deliver some other weighted sum of the ranks' gradients. So the error is fitted by the
ranks' gradients, and the weights that fit say which mistake it is.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from bench.records import Cause, Finding
from bench.verify.exchange import TensorErrors
from bench.verify.reference import Reference

Vector = NDArray[np.float64]


@dataclass(frozen=True)
class Scene:
    """Where an exchange went wrong."""

    step: int
    rank: int
    tensor: str
    everywhere: bool  # in every tensor, not only that one
    ranks_agree: bool  # all ranks received the same
    is_stale: bool  # bit for bit the previous step's
    divisor: int
    clip: float | None

    @classmethod
    def of(
        cls,
        reference: Reference,
        step: int,
        rank: int,
        tensor: str,
        *,
        received: Sequence[int | None],
        received_before: int | None,
        everywhere: bool,
    ) -> Self:
        """`received` is the tensor's fingerprint on each rank, and `received_before` this rank's last one."""
        agree, is_stale = (
            len(set(received)) == 1,
            received_before is not None and received_before == received[rank],
        )
        return cls(
            step, rank, tensor, everywhere, agree, is_stale, reference.promise.divisor, reference.recipe.clip
        )

    def finding(self, cause: Cause, text: str, rank: int | None = None) -> Finding:
        blamed = self.rank if rank is None else rank
        comma = "," * text[0].isdigit()  # or two numbers would read as one
        return Finding(cause, self.step, blamed, self.tensor, f"at step {self.step}{comma} {text}")

    @property
    def subject(self) -> str:
        what = "every gradient" if self.everywhere else f"the gradient of {self.tensor}"
        return what if self.ranks_agree else f"{what} on rank {self.rank}"


def diagnose(scene: Scene, errors: Sequence[TensorErrors]) -> Finding:
    """`errors` covers every tensor, and at least one is wrong."""
    wrong = [tensor for tensor in errors if tensor.wrong]
    first = wrong[0]
    norms = np.sqrt(np.sum([tensor.gram for tensor in errors], axis=0).diagonal()[:-1])
    slack = math.sqrt(sum(tensor.squared_bound for tensor in wrong))
    gram = np.sum([tensor.gram for tensor in wrong], axis=0)
    count, nonzero = sum(tensor.wrong for tensor in wrong), sum(tensor.nonzero for tensor in wrong)
    if finding := fitted_cause(scene, gram, slack, nonzero, norms):
        return finding
    formats = {tensor.explained_by for tensor in wrong}
    if None not in formats and count > nonzero / 2:
        name = str(min(formats, key=str)).removeprefix("torch.")
        return scene.finding(
            Cause.PRECISION_LOSS,
            f"{scene.subject} is only as precise as {name}. Something compresses the gradients: turn it "
            "off, or declare the compression.",
        )
    if not scene.ranks_agree or first.wrong < 0.9 * first.nonzero or not np.isfinite(gram).all():
        return corruption(scene, f"{first.wrong:,} element{'s' * (first.wrong > 1)} of {scene.tensor}")
    return scene.finding(
        Cause.UNEXPLAINED,
        f"{scene.subject} is not the mean over the ranks, in a way that fits no known mistake. "
        "Look at what the backend does to it.",
    )


def corruption(scene: Scene, what: str) -> Finding:
    where = "on every rank" if scene.ranks_agree else f"on rank {scene.rank}"
    return scene.finding(
        Cause.CORRUPT_GRADIENT,
        f"{what} came out of the exchange wrong {where}. Look for a buffer that is reused or read too "
        "early, and at the network and memory.",
    )


def fitted_cause(
    scene: Scene, gram: Vector, slack: float, equations: int, norms: Vector | None
) -> Finding | None:
    """`gram` holds the inner products of the ranks' gradients and the error; `slack` is its rounding."""
    if scene.is_stale:
        return scene.finding(
            Cause.STALE_GRADIENT,
            f"the gradient of {scene.tensor} is the previous step's. Read it only after the exchange.",
        )
    if not np.isfinite(gram).all():
        return None
    error = math.sqrt(gram[-1, -1])
    for weights, finding in _suspects(scene, gram, equations, norms):
        change = np.append((1 - weights) / scene.divisor, 1)
        left = math.sqrt(max(0.0, change @ gram @ change))
        if left <= min(error / 10, max(slack * max(1.0, np.abs(weights).max()), error / 1000)):
            return finding
    return None


def _suspects(
    scene: Scene, gram: Vector, equations: int, norms: Vector | None
) -> Iterator[tuple[Vector, Finding]]:
    """Each known mistake: the weight it gives each rank, where 1 is right, and what to say if it fits."""
    ranks = len(gram) - 1
    among, with_error = gram[:-1, :-1], gram[:-1, -1] * scene.divisor
    each = np.eye(ranks)
    clipped = scene.finding(
        Cause.LOCAL_GRADIENT,
        "the ranks' gradients were shrunk one by one before the exchange. Clip after it: the mean of "
        "clipped gradients is not the clipped mean.",
    )
    if not scene.ranks_agree:
        text = (
            f"{scene.subject} is that rank's own: nothing was exchanged. "
            "Call the wrapped model, not its .module, and finish the exchange before the update."
        )
        for weight in (1.0, scene.divisor):
            yield each[scene.rank] * weight, scene.finding(Cause.NOT_REDUCED, text)
    if scene.clip is not None and norms is not None:
        yield scene.clip / np.maximum(norms, scene.clip), clipped
    if among.sum() > 0:
        factor = 1 + with_error.sum() / among.sum()
        yield np.full(ranks, factor), scene.finding(Cause.GRADIENT_SCALE, scale_text(scene, factor, ranks))
    for absent in range(ranks if ranks > 1 else 0):
        text = (
            f"rank {absent}'s share is missing from {scene.subject}. "
            "See that this rank is in the group, and sends after its backward pass."
        )
        for weight in (1, ranks / (ranks - 1)):
            yield (1 - each[absent]) * weight, scene.finding(Cause.MISSING_RANK, text, absent)
    if equations >= ranks + 3:  # with fewer, anything would fit
        weights = 1 + np.linalg.lstsq(among, with_error, rcond=None)[0]
        if scene.clip is not None and norms is None and weights.max() < 1.001:
            yield weights, clipped
        odd = int(np.abs(weights - 1).argmax())
        text = (
            f"rank {odd} counts {weights[odd]:.4g} times as much as it should in {scene.subject}. "
            "Weight ranks by their samples alone."
        )
        yield weights, scene.finding(Cause.UNEQUAL_WEIGHTING, text, odd)


def scale_text(scene: Scene, factor: float, ranks: int) -> str:
    if ranks > 1 and math.isclose(factor, ranks, rel_tol=0.01):
        remedy = "They are being summed, not averaged: divide by the number of ranks."
    elif ranks > 1 and math.isclose(factor, 1 / ranks, rel_tol=0.01):
        remedy = "The mean is being divided by the number of ranks again: divide once."
    else:
        remedy = "Look for a stray factor in or after the exchange."
    shown = f"{factor:z.3f}" if abs(factor - 1) > 9e-4 else f"{factor:.12g}"
    return f"{scene.subject} is {shown} times the mean over {ranks} rank{'s' * (ranks > 1)}. {remedy}"
