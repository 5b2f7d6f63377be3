"""What can hide a mistake in a script as it is written, and the further launch that looks behind it."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from bench.verify.twin.rules.gradients import FLOAT32_ROUNDOFF, Step, floor_of, norm

# A wrong scale shows on the first step of each optimizer.
_STEPS_UNCLIPPED = 4


@dataclass(frozen=True)
class BlindSpot:
    hides: str  # a sentence that says what the first launch could not see
    launch: str  # how the further launch differs, as in "with float32"
    unclipped: bool = False  # as in `Strategy`
    most_steps: float = math.inf


class BlindSpots:
    """Collects them over the steps of one launch."""

    def __init__(self) -> None:
        self.roundoff = FLOAT32_ROUNDOFF
        # For each optimizer and step, the factor by which the twin's own code rescaled its gradient.
        self._factors: dict[str, list[float]] = {}

    def add(self, step: Step) -> None:
        self.roundoff = max(self.roundoff, step.ranks[0].roundoff)
        gradients = step.twin.gradients
        if gradients.local and gradients.delivered and gradients.clip is None and not step.twin.was_skipped:
            computed = norm(np.sum([step.vector(of_pass) for of_pass in gradients.local], axis=0))
            if 0 < computed < math.inf:
                factor = norm(step.vector(gradients.delivered)) / computed
                self._factors.setdefault(step.twin.optimizer, []).append(factor)

    @property
    def has_short_types(self) -> bool:
        return self.roundoff > FLOAT32_ROUNDOFF

    def first(self) -> BlindSpot | None:
        """Short types come first, since they also blur the factors by which clipping is known."""
        if self.has_short_types:
            hides = f"Rounding to 16 bits hides any error below {floor_of(self.roundoff):.1%}."
            return BlindSpot(hides, "in float32")
        if any(map(self._is_always_clipped, self._factors.values())):
            hides = "The script rescales every gradient, as clipping does, which hides a wrong scale."
            launch = "with gradients too small to be clipped"
            return BlindSpot(hides, launch, unclipped=True, most_steps=_STEPS_UNCLIPPED)
        return None

    def _is_always_clipped(self, factors: list[float]) -> bool:
        """A constant factor, as of accumulation or a gradient scaler, hides nothing."""
        are_close = partial(math.isclose, rel_tol=floor_of(self.roundoff))
        is_constant = len(factors) > 1 and are_close(min(factors), max(factors))
        return not (is_constant or any(are_close(factor, 1) for factor in factors))
