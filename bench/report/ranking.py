"""Backends, ranked by speed among the runs of one workload."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import comb

from bench.records import Verdict
from bench.report.pair import Pair, confidence_for
from bench.report.runs import Repeats, group_by
from bench.report.statistics import Estimate

LEAST_LAUNCHES = 3
WITHIN_A_WORKLOAD = ("backend", "servers", "label")  # the keys in which its configs may differ


@dataclass(frozen=True)
class Place:
    variant: Repeats
    rank: int | None  # 1, plus the number of others that are detectably faster
    out_of: int
    why_none: str = ""

    def __str__(self) -> str:
        return f"{self.rank} of {self.out_of}" if self.rank else f"none: {self.why_none}"


def by_workload(variants: Sequence[Repeats]) -> list[list[Repeats]]:
    """The groups within which backends are set against each other."""
    return group_by(variants, lambda variant: variant.first.key_without(*WITHIN_A_WORKLOAD))


def places(variants: Sequence[Repeats]) -> list[Place]:
    """Of one workload."""
    ranked = [variant for variant in variants if not _why_unranked(variant)]
    beaten = Counter[int]()
    for first, second in combinations(ranked, 2):
        if ratio := speed_over(second, first, variants):
            beaten[id(first if ratio.low > 1 else second)] += 1
    return [
        Place(variant, None, len(ranked), why)
        if (why := _why_unranked(variant))
        else Place(variant, 1 + beaten[id(variant)], len(ranked))
        for variant in variants
    ]


def speed_over(variant: Repeats, other: Repeats, among: Sequence[Repeats]) -> Estimate | None:
    """Return the ratio of two speeds, or None if no difference is detected.

    `among` has all that are set against each other, since more pairs give more chances of a false alarm.
    """
    ratio = Pair(other, variant).speed(confidence_for(comb(len(among), 2)))
    return ratio if ratio and not ratio.low <= 1 <= ratio.high else None


def _why_unranked(variant: Repeats) -> str:
    verdicts = {run.record.verdict for run in variant.runs}
    reasons = {
        "the reference": variant.first["backend"] == "serial",
        **{str(verdict): verdict in verdicts for verdict in (Verdict.APPROXIMATE, Verdict.UNCHECKED)},
        f"under {LEAST_LAUNCHES} launches": len(variant.runs) < LEAST_LAUNCHES,
    }
    return variant.caveat or next((reason for reason, applies in reasons.items() if applies), "")
