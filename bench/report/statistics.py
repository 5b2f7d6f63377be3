"""Estimates from independent launches. They assume no distribution, since timings have long tails.

Each interval lies between two order statistics: of the samples for a median, as in the sign test, and of all
pairwise ratios for a ratio, as in the rank-sum test.
"""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

CONFIDENCE = 0.95
_MOST_PAIRS_COUNTED = 2500  # beyond this, the normal approximation serves


@dataclass(frozen=True)
class Estimate:
    """A median with its interval. It formats as "2.0 [1.5, 2.5]"."""

    median: float
    low: float
    high: float
    # That the true median lies between them. Below six launches even their whole range is short of 95%.
    confidence: float

    def __float__(self) -> float:
        return float(self.median)

    def __format__(self, spec: str) -> str:
        if self.low == self.high:
            return format(self.median, spec)
        return f"{self.median:{spec}} [{self.low:{spec}}, {self.high:{spec}}]"


@dataclass(frozen=True)
class Spread:
    """The mean over a few seeds. It formats with the least and the most."""

    values: Sequence[float]
    out_of: int = 0  # the seeds that were tried, where it matters that some gave no value

    def __float__(self) -> float:
        return float(sum(self.values) / len(self.values))

    def __format__(self, spec: str) -> str:
        text = format(float(self), spec)
        if len(self.values) > 1:
            text += f" [{min(self.values):{spec}}, {max(self.values):{spec}}]"
        return f"{text}, in {len(self.values)} of {self.out_of}" if len(self.values) < self.out_of else text


def spread(values: Iterable[float | None], out_of: int = 0) -> Spread | None:
    known = [value for value in values if value is not None and not math.isnan(value)]
    return Spread(known, out_of) if known else None


def estimate(samples: Sequence[float]) -> Estimate:
    """Return the median, between the closest pair of order statistics that still gives `CONFIDENCE`."""
    ordered = sorted(samples)
    trimmed, confidence = _trim(_sign_cdf(len(samples)), CONFIDENCE)
    return Estimate(statistics.median(ordered), ordered[trimmed], ordered[-1 - trimmed], confidence)


def ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """Return the ratio of interleaved launches round by round, so that a drift of the machine cancels."""
    return estimate([a / b for a, b in zip(above, below, strict=True)])


def paired_speed_up(slow: Sequence[float], fast: Sequence[float]) -> Estimate | None:
    """Return the ratio of paired times, or None if it has no finite median. A time may be infinite.

    A pair in which both are could have any ratio. It counts as 1 in the median, and widens both ends.
    """

    def with_ties_as(tie: float) -> Estimate:
        pairs = zip(slow, fast, strict=True)
        return estimate([tie if math.isinf(a) and math.isinf(b) else a / b for a, b in pairs])

    if not slow or any(math.isinf(statistics.median(times)) for times in (slow, fast)):
        return None
    middle = with_ties_as(1)
    return Estimate(middle.median, with_ties_as(0).low, with_ties_as(math.inf).high, middle.confidence)


def unpaired_ratio(above: Sequence[float], below: Sequence[float], wanted: float = CONFIDENCE) -> Estimate:
    """Return Hodges and Lehmann's estimate of the ratio. Few launches fall short of the wanted confidence."""
    ratios = np.sort(np.divide.outer(above, below), axis=None)
    trimmed, confidence = _trim(_rank_sum_cdf(len(above), len(below)), wanted)
    return Estimate(float(np.median(ratios)), float(ratios[trimmed]), float(ratios[-1 - trimmed]), confidence)


def launches_for(confidence: float) -> int:
    """Return the fewest launches a side with which `unpaired_ratio` reaches that confidence."""
    return next(n for n in itertools.count(2) if 2 / math.comb(2 * n, n) <= 1 - confidence)


def _trim(cdf: np.ndarray, wanted: float) -> tuple[int, float]:
    """Return how many sorted values an interval may leave out at each end, and its confidence then."""
    trimmed = max(0, int(np.searchsorted(cdf, (1 - wanted) / 2, "right")) - 1)
    return trimmed, 1 - 2 * float(cdf[trimmed])


@cache
def _sign_cdf(n: int) -> np.ndarray:
    """Return, for each k, the chance that at most k of n samples fall below the true median."""
    from scipy.special import bdtr

    return np.asarray(bdtr(np.arange(n), n, 0.5))


@cache
def _rank_sum_cdf(n: int, m: int) -> np.ndarray:
    """Return, for each u, the chance that at most u of n x m pairs are out of order if both sides are alike.

    SciPy has the test, but does not offer its distribution.
    """
    if n * m > _MOST_PAIRS_COUNTED:
        from scipy.special import ndtr

        deviation = math.sqrt(n * m * (n + m + 1) / 12)
        return np.asarray(ndtr((np.arange(n * m + 1) + 0.5 - n * m / 2) / deviation))
    ways = [1] + [0] * (n * m)  # the coefficients of a Gaussian binomial
    for k in range(1, min(n, m) + 1):
        for u in reversed(range(max(n, m) + k, len(ways))):
            ways[u] -= ways[u - max(n, m) - k]
        for u in range(k, len(ways)):
            ways[u] += ways[u - k]
    return np.cumsum([count / math.comb(n + m, n) for count in ways])
