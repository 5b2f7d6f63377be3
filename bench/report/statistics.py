"""Estimates from independent launches. They assume no distribution, since timings have long tails."""

import itertools
import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

CONFIDENCE = 0.95
_MOST_PAIRS_COUNTED = 2500


@dataclass(frozen=True)
class Estimate:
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
    """The mean over a few seeds, with the least and the most."""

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
    """The median, between the closest pair of order statistics that still gives `CONFIDENCE`."""
    ordered, count = sorted(samples), len(samples)

    # Of the 2**count ways for the samples to fall around the true median, `missing` leave it outside.
    trimmed, ways, missing, every = 0, 1, 2, 1 << count
    while (missing + 2 * (ways := ways * (count - trimmed) // (trimmed + 1))) / every <= 1 - CONFIDENCE:
        trimmed, missing = trimmed + 1, missing + 2 * ways
    return Estimate(statistics.median(ordered), ordered[trimmed], ordered[-1 - trimmed], 1 - missing / every)


def ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """Of interleaved launches, round by round, so that a drift in the machine's speed cancels."""
    return estimate([a / b for a, b in zip(above, below, strict=True)])


def unpaired_ratio(
    above: Sequence[float], below: Sequence[float], confidence: float = CONFIDENCE
) -> Estimate:
    """Hodges and Lehmann's, with the interval that the rank-sum test gives. Few launches fall short of it."""
    ratios = np.sort(np.divide.outer(above, below), axis=None)
    missing = 2 * _rank_sum_cdf(len(above), len(below))
    trimmed = max(0, int(np.searchsorted(missing, 1 - confidence, "right")) - 1)
    low, high = float(ratios[trimmed]), float(ratios[-1 - trimmed])
    return Estimate(float(np.median(ratios)), low, high, 1 - float(missing[trimmed]))


def launches_for(confidence: float) -> int:
    """The fewest a side with which `unpaired_ratio` reaches it."""
    return next(n for n in itertools.count(2) if 2 / math.comb(2 * n, n) <= 1 - confidence)


@cache
def _rank_sum_cdf(n: int, m: int) -> np.ndarray:
    """The chance that at most u of the n x m pairs are out of order, when both sides are alike."""
    if n * m > _MOST_PAIRS_COUNTED:
        from scipy.special import ndtr

        return np.asarray(
            ndtr((np.arange(n * m + 1) + 0.5 - n * m / 2) / math.sqrt(n * m * (n + m + 1) / 12))
        )
    ways = [1] + [0] * (n * m)  # the coefficients of a Gaussian binomial
    for k in range(1, min(n, m) + 1):
        for u in reversed(range(max(n, m) + k, len(ways))):
            ways[u] -= ways[u - max(n, m) - k]
        for u in range(k, len(ways)):
            ways[u] += ways[u - k]
    return np.cumsum([count / math.comb(n + m, n) for count in ways])
