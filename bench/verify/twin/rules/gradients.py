"""Whether the ranks' gradient is the twin's, as far as rounding allows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from bench.records import Comparison
from bench.verify.twin.messages import RankUpdate, Sketches, TwinUpdate

# The least bound, in unit roundoffs. Sums in float32 run long. Narrower types are summed in float32 too.
_ROUNDINGS_IN_FLOAT32, _ROUNDINGS_IN_NARROWER = 512, 8
FLOAT32_ROUNDOFF = 2.0**-24
# A tensor whose gradient cancels, such as a bias before a norm layer, is all rounding.
_SHARE_OF_THE_WHOLE = 0.1
_TIMES_THE_CONTROL = 3

Vector = NDArray[np.float64]


def floor_of(roundoff: float) -> float:
    return max(_ROUNDINGS_IN_FLOAT32 * FLOAT32_ROUNDOFF, _ROUNDINGS_IN_NARROWER * roundoff)


def norm(vector: Vector) -> float:
    return float(np.linalg.norm(vector))


def assembled(ranks: Sequence[RankUpdate], of_each: Iterable[Sketches]) -> Sketches:
    """The sketches of whole tensors: rank 0's, or the sum over the distinct shards."""
    parts: dict[str, dict[tuple[int, int] | None, Vector]] = {}
    for update, sketches in zip(ranks, of_each, strict=True):
        for name, sketch in sketches.items():
            parts.setdefault(name, {}).setdefault(update.shards.get(name), sketch)
    return {name: np.sum(list(shards.values()), axis=0) for name, shards in parts.items()}


@dataclass(frozen=True)
class Step:
    """All that is known of one step's gradient."""

    ranks: Sequence[RankUpdate]
    twin: TwinUpdate
    control: TwinUpdate | None = None

    @property
    def number(self) -> int:
        return self.ranks[0].evidence.step

    @cached_property
    def norm(self) -> float:
        return math.hypot(*(tensor.norm for tensor in self.twin.errors.values()))

    @cached_property
    def error(self) -> float:
        return math.hypot(*(tensor.error for tensor in self.twin.errors.values()))

    @cached_property
    def bounds(self) -> dict[str, float]:
        floor, own = floor_of(self.ranks[0].roundoff), self.twin.gradients.delivered
        disturbed = self.control.gradients.delivered if self.control else {}
        return {
            name: max(
                floor * (tensor.norm + _SHARE_OF_THE_WHOLE * self.norm),
                _TIMES_THE_CONTROL * norm(disturbed[name] - own[name])
                if name in own and name in disturbed
                else 0,
            )
            for name, tensor in self.twin.errors.items()
        }

    @cached_property
    def bound(self) -> float:
        """Of the whole. Many small tensors would add up the share of the whole that each is allowed."""
        floor = floor_of(self.ranks[0].roundoff) * self.norm
        measured = (max(0, bound - floor * _SHARE_OF_THE_WHOLE) for bound in self.bounds.values())
        return math.hypot(*measured) + floor * _SHARE_OF_THE_WHOLE

    @cached_property
    def beyond_bounds(self) -> list[str]:
        """The tensors, with the largest error first."""
        errors = self.twin.errors
        names = sorted(errors, key=lambda name: -errors[name].error)
        return [name for name in names if errors[name].error > self.bounds[name]] or names[
            : self.error > self.bound
        ]

    @cached_property
    def delivered(self) -> Sketches:
        return assembled(self.ranks, (update.gradients.delivered for update in self.ranks))

    def vector(self, sketches: Sketches) -> Vector:
        """All tensors' sketches in a row, with zeros for those that have no gradient."""
        shapes = self.delivered | self.twin.gradients.delivered
        return np.concatenate([sketches.get(name, np.zeros_like(like)) for name, like in shapes.items()])

    def comparison(self, tensor: str | None = None) -> Comparison:
        if tensor is None:
            scale = self.norm or self.error
            return Comparison(self.number, self.error / scale, self.bound / scale)
        error, size = self.twin.errors[tensor]
        scale = max(size, self.bounds[tensor]) or error or 1
        return Comparison(self.number, error / scale, self.bounds[tensor] / scale, tensor)
