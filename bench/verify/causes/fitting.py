"""Holds a candidate explanation against an observed gradient.

Fitting needs only inner products, so a gradient is stood in for by a short vector that keeps them: its
sketch, its checksums, or a row of `elementwise.shortened`.
"""

import math
from collections.abc import Sequence

import numpy as np

from bench.verify.sketch import Vector, norm

SPARE_EQUATIONS = 3  # a fit needs this many more numbers than it has weights, or anything would fit
# Parts that are this nearly alike share their weight, or huge weights would fit their rounding to the error.
_INDISTINCT = 3e-8


def explains(predicted: Vector, observed: Vector, tolerance: float) -> bool:
    """Return whether a candidate leaves no more than `tolerance` unexplained. NaN explains nothing."""
    return norm(observed - predicted) <= tolerance


def best_factor(part: Vector, observed: Vector) -> float:
    """Return the multiple of `part` that comes nearest to `observed`."""
    return float(observed @ part / (part @ part or 1))


def best_weights(parts: Sequence[Vector] | Vector, observed: Vector) -> Vector:
    """Return the weights under which the sum of the parts comes nearest to `observed`."""
    return np.asarray(np.linalg.lstsq(np.transpose(parts), observed, rcond=_INDISTINCT)[0], np.float64)


def fit(parts: Sequence[Vector], observed: Vector, tolerance: float) -> Vector | None:
    """Return the weights under which the parts explain `observed`, or None if there are no telling ones."""
    if not parts or np.count_nonzero(np.any(parts, axis=0)) < len(parts) + SPARE_EQUATIONS:
        return None
    if not (np.isfinite(parts).all() and np.isfinite(observed).all()):
        return None
    weights = best_weights(parts, observed)
    return weights if explains(weights @ parts, observed, tolerance) else None


def is_near(left: float, right: float) -> bool:
    """Return whether a fitted number may be called by the name of another."""
    return math.isclose(left, right, rel_tol=0.01)


def is_by_ranks(factor: float, ranks: int) -> bool:
    """Return whether a factor multiplies or divides by the number of ranks."""
    return is_near(factor, ranks) or is_near(factor * ranks, 1)
