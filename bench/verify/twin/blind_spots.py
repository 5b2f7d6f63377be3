"""What can hide a mistake in a script as it is written, and the further launch that looks behind it."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from bench.verify.evidence.twin import FLOAT32_ROUNDOFF, TwinStep, least_bound
from bench.verify.sketch import norm

# A wrong scale shows on the first step of each optimizer.
_STEPS_UNCLIPPED = 4
_WITHOUT_SHORT_TYPES = (
    "Raising the types is Lockstep's doing, so that is no fault of the script. Check it with its own switch "
    "for float32, or without what needs a short type. logs/float32/ has that launch's output."
)
_WITHOUT_CLIPPING = (
    "Scaling the loss down is Lockstep's doing, so that is no fault of the script. Check it with its "
    "clipping off. logs/unclipped/ has that launch's output."
)


@dataclass(frozen=True)
class BlindSpot:
    """Something that could hide a mistake, and how to launch the script without it."""

    hides: str  # a sentence that says what the first launch could not see
    launch: str  # how the further launch differs, as in "with float32"
    way_out: str  # if the script cannot be checked so
    unclipped: bool = False  # as in `LaunchStrategy`
    most_steps: float = math.inf


class BlindSpots:
    """Looks for blind spots over the steps of one launch."""

    def __init__(self) -> None:
        self._roundoff = FLOAT32_ROUNDOFF
        # For each optimizer and step, the factor by which the twin's own code rescaled its gradient.
        self._factors: dict[str, list[float]] = {}

    def add(self, step: TwinStep) -> None:
        self._roundoff = max(self._roundoff, step.ranks[0].roundoff)
        gradients = step.twin.gradients
        if gradients.local and gradients.delivered and gradients.clip is None and not step.twin.was_skipped:
            computed = norm(np.sum([step.vector(of_pass) for of_pass in gradients.local], axis=0))
            if 0 < computed < math.inf:
                factor = norm(step.vector(gradients.delivered)) / computed
                self._factors.setdefault(step.twin.optimizer, []).append(factor)

    @property
    def has_short_types(self) -> bool:
        return self._roundoff > FLOAT32_ROUNDOFF

    def first(self) -> BlindSpot | None:
        """Return the blind spot to look behind. Short types come first, since they also blur clipping."""
        if self.has_short_types:
            hides = f"Rounding to 16 bits hides any error below {least_bound(self._roundoff):.1%}."
            return BlindSpot(hides, "in float32", _WITHOUT_SHORT_TYPES)
        if any(map(self._is_always_clipped, self._factors.values())):
            hides = "The script rescales every gradient, as clipping does, which hides a wrong scale."
            launch = "with gradients too small to be clipped"
            return BlindSpot(hides, launch, _WITHOUT_CLIPPING, unclipped=True, most_steps=_STEPS_UNCLIPPED)
        return None

    def _is_always_clipped(self, factors: list[float]) -> bool:
        """Return whether the factor varies and is never 1. A constant, as of a scaler, hides nothing."""
        are_close = partial(math.isclose, rel_tol=least_bound(self._roundoff))
        is_constant = len(factors) > 1 and are_close(min(factors), max(factors))
        return not (is_constant or any(are_close(factor, 1) for factor in factors))
