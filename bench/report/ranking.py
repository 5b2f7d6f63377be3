"""The one rule by which a config counts as faster than another, in a sweep, a report and `compare`.

`speed_ratio` gives an interval for the ratio of two configs' speeds. One is detectably faster if that
interval excludes 1, and a config's rank is 1 plus the number of its rivals that are.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bench.records import Verdict
from bench.report.runs import Repeats, group_by
from bench.report.statistics import CONFIDENCE, Estimate, launches_for, unpaired_ratio

LEAST_LAUNCHES = 3
# A lossy method may need more steps than it saves time on, so only its time to accuracy can rank it.
_USE_A_TARGET = "so use target_accuracy"
WITHIN_A_WORKLOAD = ("backend", "servers", "label")  # the keys in which its configs may differ
# A machine's speed drifts, so launches in a row are more alike than chance. Where one side follows the
# other, less is left to chance. Many launches span more drift, so they are merged, and still less is left.
_CAUTION, _STRETCHES, _CAUTION_WHEN_MERGED = 5, 6, 20


@dataclass(frozen=True)
class Standing:
    """A config's rank by speed within its workload, or the reason why it has none."""

    variant: Repeats
    rank: int | None
    out_of: int
    why_none: str

    def __str__(self) -> str:
        return f"{self.rank} of {self.out_of}" if self.rank else f"none: {self.why_none}"


def speed_ratio(a: Repeats, b: Repeats, confidence: float = CONFIDENCE) -> Estimate | None:
    """Return b's speed over a's, or None if either has no timed launch."""
    of_a, of_b = (Repeats(sorted(side.runs, key=lambda run: run.record.started)).speeds for side in (a, b))
    if not (of_a and of_b):
        return None
    if ran_in_turns(a, b):
        return unpaired_ratio(of_b, of_a, confidence)
    most = max(_STRETCHES, launches_for(confidence))
    caution = _CAUTION_WHEN_MERGED if max(len(of_a), len(of_b)) > most else _CAUTION
    return unpaired_ratio(_merged(of_b, most), _merged(of_a, most), 1 - (1 - confidence) / caution)


def ran_in_turns(a: Repeats, b: Repeats) -> bool:
    """Return whether the launches alternated so often that a drift of the machine hits both sides alike."""
    starts = [(run.record.started, number) for number, side in enumerate((a, b)) for run in side.timed]
    streaks = list(itertools.groupby(side for _, side in sorted(starts)))
    return len(streaks) > max(2, min(len(a.timed), len(b.timed)))


def confidence_for(pairs: int) -> float:
    """Return the confidence that each of several pairs needs, so that none raises an alarm by chance."""
    return 1 - (1 - CONFIDENCE) / max(1, pairs)


def by_workload(variants: Sequence[Repeats]) -> list[list[Repeats]]:
    """Return the groups within which backends are set against each other."""
    return group_by(variants, lambda variant: variant.first.key_without(*WITHIN_A_WORKLOAD))


def standings(workload: Sequence[Repeats]) -> list[Standing]:
    """Rank the configs of one workload, by setting every pair that can be ranked against each other."""
    reasons = list(map(_why_unranked, workload))
    ranked = [number for number, reason in enumerate(reasons) if not reason]
    beaten = Counter[int]()
    for a, b in itertools.combinations(ranked, 2):
        ratio = detectable_ratio(workload[a], workload[b], len(workload))
        if ratio:
            beaten[a if ratio.low > 1 else b] += 1
    return [
        Standing(workload[number], None if reason else 1 + beaten[number], len(ranked), reason)
        for number, reason in enumerate(reasons)
    ]


def against_the_first(variant: Repeats, sweep: Sequence[Repeats]) -> Estimate | str | None:
    """Return a variant's speed over that of its sweep's first, or why no difference can be claimed."""
    first = sweep[0]
    if variant is first or not (variant.speeds and first.speeds):
        return None
    if variant.is_lossy or first.is_lossy:
        return f"not ranked: {'it' if variant.is_lossy else 'the first'} is lossy, {_USE_A_TARGET}"
    if min(len(variant.runs), len(first.runs)) < LEAST_LAUNCHES:
        return f"under {LEAST_LAUNCHES} launches, so no detectable difference"
    if variant.caveat:
        return f"not ranked: {variant.caveat}"
    if first.caveat:
        return f"not ranked: in the first, {first.caveat}"
    # Within the first one's workload, the answer must be the one that `standings` gives.
    workload = by_workload(sweep)[0]
    rivals = workload if any(variant is rival for rival in workload) else sweep
    return detectable_ratio(first, variant, len(rivals)) or "no detectable difference"


def detectable_ratio(a: Repeats, b: Repeats, rivals: int) -> Estimate | None:
    """Return b's speed over a's if its interval excludes 1, allowing for all pairs of so many rivals."""
    ratio = speed_ratio(a, b, confidence_for(math.comb(rivals, 2)))
    return ratio if ratio and not ratio.low <= 1 <= ratio.high else None


def _merged(speeds: Sequence[float], most: int) -> list[float]:
    """Return the medians of at most that many stretches of consecutive launches."""
    return [float(np.median(part)) for part in np.array_split(np.array(speeds), min(most, len(speeds)))]


def _why_unranked(variant: Repeats) -> str:
    verdicts = {run.record.verdict for run in variant.runs}
    reasons = {
        "the reference": variant.first["backend"] == "serial",
        f"approximate, {_USE_A_TARGET}": variant.is_lossy,
        "unchecked": Verdict.UNCHECKED in verdicts,
        f"under {LEAST_LAUNCHES} launches": len(variant.runs) < LEAST_LAUNCHES,
    }
    return variant.caveat or next((reason for reason, applies in reasons.items() if applies), "")
