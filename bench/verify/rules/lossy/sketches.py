"""All ranks' weights through one step, as sketches."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from bench.verify.evidence import RunEvidence
from bench.verify.sketch import Vector

LEAST_STEPS = 5  # without a sign of the method, for it to be called absent
RARER = "If the method synchronises more rarely than that, use more steps."
_ROUNDINGS = 8  # of a weight, by which an average may move it that is equal on all ranks


class StepSketches:
    """Its arrays go by moment, by rank and by place. The moments are those of `Moves`.

    The optimizer leads from the second to the third, and the method makes the other two moves.
    """

    def __init__(self, ranks: Sequence[RunEvidence], widths: Mapping[str, int], roundoff: float) -> None:
        """`widths` has the length of each trainable tensor's sketch."""
        self.ranks = ranks
        by_rank = [[np.frombuffer(part) for part in evidence.moves or ()] for evidence in ranks]
        self.weights: Vector = np.array(by_rank).swapaxes(0, 1)
        self.norm = float(np.linalg.norm(self.weights[-1].mean(0)))
        self.rounding = len(ranks) * (_ROUNDINGS * roundoff * self.norm) ** 2  # of a move's squares
        self._starts = np.cumsum([0, *widths.values()])[:-1]

    @cached_property
    def offsets(self) -> Vector:
        """Return each rank's offset from the mean. It is exactly zero where they are equal."""
        from_first = self.weights - self.weights[:, :1]
        return np.asarray(from_first - from_first.mean(1, keepdims=True))

    def by_tensor(self, values: Vector) -> Vector:
        """Add up such an array over the ranks, and over each tensor's places."""
        return np.add.reduceat(values.sum(-2), self._starts, axis=-1)
