"""The launches of two configs: did they train the same model, and how do their speeds compare?"""

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bench.analysis.statistics import CONFIDENCE, Estimate, launches_for, unpaired_ratio
from bench.config.fields import Fields
from bench.errors import listed
from bench.records import DAMAGE, Verdict
from bench.report.runs import ROUNDING_ONLY, SPEED_ONLY, Launches, Run, varying

_FIRST_LOSS_TOLERANCE = 1e-4
# A machine's speed drifts, so launches in a row are more alike than chance. Where one side follows the
# other, neighbours are merged until this many are left, and this many times less is left to chance.
_STRETCHES, _CAUTION = 6, 5


@dataclass(frozen=True)
class Pair:
    a: Launches
    b: Launches

    def sameness(self) -> tuple[bool, str]:
        sides = {"A": self.a, "B": self.b}
        for name, side in sides.items():
            if found := next((run.record.finding for run in side.runs if run.record.finding), None):
                return False, f"no: {name} is different: {found.message}"
        runs = [*self.a.runs, *self.b.runs]
        if len(hashes := {run.record.weights_sha256 for run in runs}) == 1 and None not in hashes:
            return True, "yes, in every bit"
        if keys := varying([_mathematics(run) for run in runs]):
            return False, f"no: they differ in {listed(key.removesuffix('.name') for key in keys)}"
        if any(run.record.verdict == Verdict.UNCHECKED for run in runs):
            return False, "unknown: the weights differ, and a run is unchecked"
        if not _begin_alike(self.a.first, self.b.first):
            return False, "no: each follows its own reference, but their first losses differ"
        if lossy := [
            name for name, side in sides.items() if side.first.record.verdict == Verdict.APPROXIMATE
        ]:
            return True, f"approximately: {listed(lossy)} is lossy by declaration"
        return True, "yes, apart from rounding: the weights differ, but each step follows the same reference"

    @property
    def in_turns(self) -> bool:
        starts = [
            (run.record.started, side) for side, own in enumerate((self.a, self.b)) for run in own.timed
        ]
        streaks = sum(1 for _ in itertools.groupby(side for _, side in sorted(starts)))
        return streaks > min(len(self.a.timed), len(self.b.timed))

    def speed(self, confidence: float = CONFIDENCE) -> Estimate | None:
        """B's over A's."""
        a, b = (
            Launches(sorted(side.runs, key=lambda run: run.record.started)).figures("samples_per_second")
            for side in (self.a, self.b)
        )
        if not (a and b):
            return None
        if self.in_turns:
            return unpaired_ratio(b, a, confidence)
        most = max(_STRETCHES, launches_for(confidence))
        return unpaired_ratio(_merged(b, most), _merged(a, most), 1 - (1 - confidence) / _CAUTION)


def _merged(speeds: Sequence[float], most: int) -> list[float]:
    return [float(np.median(own)) for own in np.array_split(np.array(speeds), min(most, len(speeds)))]


def _mathematics(run: Run) -> Fields:
    others, config = {*ROUNDING_ONLY, *SPEED_ONLY, "gpus", "device", "steps", "epochs"}, run.config
    own = {
        k: v
        for k, v in (run.work | run.inputs).items()
        if k not in others and k.partition(".")[0] not in others
    }
    by_rank = config.sampler != "seeded" or config.same_masks
    return own | {
        "global_batch": config.samples_per_step,
        "steps": run.record.steps,
        "ranks": by_rank and run.record.world_size,
        "decisions": [vars(decision) for decision in run.record.decisions],
    }


def _begin_alike(a: Run, b: Run) -> bool:
    """Another device or torch may draw other weights or masks from the same seed."""
    with suppress(*DAMAGE):
        return math.isclose(a.steps["loss"].iloc[0], b.steps["loss"].iloc[0], rel_tol=_FIRST_LOSS_TOLERANCE)
    return True
