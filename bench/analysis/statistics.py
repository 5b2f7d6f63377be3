"""Estimates from independent launches. They assume no distribution, since timings have long tails."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    median: float
    low: float
    high: float
    # That the true median lies between them. Below six launches even their whole range is short of 95%.
    confidence: float

    def __format__(self, form: str) -> str:
        if self.low == self.high:
            return format(self.median, form)
        return f"{self.median:{form}} [{self.low:{form}}, {self.high:{form}}]"


def estimate(samples: Sequence[float]) -> Estimate:
    """The median, between the closest pair of order statistics that still gives `CONFIDENCE`."""
    ordered, count = sorted(samples), len(samples)

    def confidence(trimmed: int) -> float:
        return 1 - 2 * sum(math.comb(count, below) for below in range(trimmed + 1)) / (1 << count)

    trimmed = 0
    while confidence(trimmed + 1) >= CONFIDENCE:
        trimmed += 1
    return Estimate(statistics.median(ordered), ordered[trimmed], ordered[-1 - trimmed], confidence(trimmed))


def ratio(above: Sequence[float], below: Sequence[float]) -> Estimate:
    """Of interleaved launches, round by round, so that a drift in the machine's speed cancels."""
    return estimate([a / b for a, b in zip(above, below, strict=True)])
