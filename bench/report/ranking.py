"""Backends, ranked by speed among the runs of one workload."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from bench.records import Verdict
from bench.report.runs import Repeats, group_by
from bench.report.statistics import Estimate, estimate

LEAST_LAUNCHES = 3
WITHIN_A_WORKLOAD = ("backend", "servers", "label")  # the keys in which its configs may differ


@dataclass(frozen=True)
class Place:
    variant: Repeats
    rank: int | None  # 1, plus the number of others whose whole interval is faster
    out_of: int
    why_none: str = ""

    def __str__(self) -> str:
        return f"{self.rank} of {self.out_of}" if self.rank else f"none: {self.why_none}"


def by_workload(variants: Sequence[Repeats]) -> list[list[Repeats]]:
    """The groups within which backends are set against each other."""
    return group_by(variants, lambda variant: variant.first.key_without(*WITHIN_A_WORKLOAD))


def places(variants: Sequence[Repeats]) -> list[Place]:
    """Of one workload."""
    speeds = [_why_unranked(v) or estimate(v.values("samples_per_second")) for v in variants]
    lows = sorted(speed.low for speed in speeds if isinstance(speed, Estimate))
    return [
        Place(variant, None, len(lows), speed)
        if isinstance(speed, str)
        else Place(variant, 1 + len(lows) - bisect_right(lows, speed.high), len(lows))
        for variant, speed in zip(variants, speeds, strict=True)
    ]


def _why_unranked(variant: Repeats) -> str:
    verdicts = {run.record.verdict for run in variant.runs}
    reasons = {
        "the reference": variant.first["backend"] == "serial",
        **{str(verdict): verdict in verdicts for verdict in (Verdict.APPROXIMATE, Verdict.UNCHECKED)},
        f"under {LEAST_LAUNCHES} launches": len(variant.runs) < LEAST_LAUNCHES,
    }
    return variant.caveat or next((reason for reason, applies in reasons.items() if applies), "")
