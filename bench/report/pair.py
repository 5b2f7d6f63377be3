"""The launches of two configs: did they train the same model, and how do their speeds compare?"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bench.config.fields import Fields
from bench.errors import listed
from bench.records import DAMAGE, STEPS, Verdict
from bench.report.runs import ROUNDING_ONLY, SPEED_ONLY, Launches, Run, varying
from bench.report.statistics import CONFIDENCE, Estimate, launches_for, unpaired_ratio
from bench.report.summary import conflicts

_FIRST_LOSS_TOLERANCE, _SECOND_LOSS_TOLERANCE = 1e-4, 1e-3
_RATE_TOLERANCE = 1e-4  # a spreadsheet may have rounded the file
# A machine's speed drifts, so launches in a row are more alike than chance. Where one side follows the
# other, less is left to chance. Many launches span more drift, so they are merged, and still less is left.
_CAUTION, _STRETCHES, _CAUTION_WHEN_MERGED = 5, 6, 20


@dataclass(frozen=True)
class Pair:
    a: Launches
    b: Launches

    def sameness(self) -> tuple[bool, str]:
        """Whether B is shown to train A's model, and the answer in words."""
        sides = {"A": self.a, "B": self.b}
        for name, side in sides.items():
            if wrong := [run.record for run in side.runs if run.record.is_different]:
                return False, f"no: {name} is different" + (
                    f": {found.message}" if (found := wrong[0].finding) else ""
                )
        runs, a, b = [*self.a.runs, *self.b.runs], self.a.first, self.b.first
        if len(hashes := {run.record.weights_sha256 for run in runs}) == 1 and None not in hashes:
            return True, "yes, in every bit"
        if keys := varying([_mathematics(run) for run in runs]):
            return False, f"no: they differ in {listed(key.removesuffix('.name') for key in keys)}"
        verdicts = {run.record.verdict for run in runs}
        if Verdict.UNCHECKED in verdicts:
            return False, "unknown: the weights differ, and a run is unchecked"
        # Each verdict is against the reference of its own code, and the two references may differ.
        try:
            if gap := _early_gap(a, b, is_lossy=Verdict.APPROXIMATE in verdicts):
                return False, gap
        except DAMAGE:
            return False, f"unknown: the weights differ, and a {STEPS} cannot be read"
        if verdicts == {Verdict.IDENTICAL} and _differ_in_code_alone(a, b):
            return (
                False,
                "unknown: each is identical to its own reference and only the code differs, but so do the "
                "weights",
            )
        if conflicts(runs):
            return False, "unknown: the work is the same and each run is identical, but the weights differ"
        if lossy := [
            name for name, side in sides.items() if side.first.record.verdict == Verdict.APPROXIMATE
        ]:
            is_alike = len(lossy) == 2 and not varying([_compression(a), _compression(b)])
            return (
                is_alike,
                f"approximately: {listed(lossy)} {'are' if len(lossy) > 1 else 'is'} lossy by declaration",
            )
        return True, "yes, apart from rounding: the weights differ, but each step follows the same reference"

    @property
    def in_turns(self) -> bool:
        starts = [
            (run.record.started, side) for side, own in enumerate((self.a, self.b)) for run in own.timed
        ]
        streaks = sum(1 for _ in itertools.groupby(side for _, side in sorted(starts)))
        return streaks > max(2, min(len(self.a.timed), len(self.b.timed)))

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
        caution = _CAUTION_WHEN_MERGED if max(len(a), len(b)) > most else _CAUTION
        return unpaired_ratio(_merged(b, most), _merged(a, most), 1 - (1 - confidence) / caution)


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


def _differ_in_code_alone(a: Run, b: Run) -> bool:
    code = ("commit", "lockstep")
    return a.work_but("label") != b.work_but("label") and a.work_but("label", *code) == b.work_but(
        "label", *code
    )


def _compression(run: Run) -> Fields:
    return {key: run[key] for key in ("backend", "backend.compression", "backend.powersgd_rank")}


def _early_gap(a: Run, b: Run, is_lossy: bool) -> str:
    """Looks only at what rounding has had no time to amplify: the plan of the steps, and the first losses."""
    left, right = a.steps, b.steps
    follows_gradients = (
        a["lr_scaling"] in ("adascale", "lena") or a["warmup"] == "adaptive" or a["adaptive_batch"]
    )
    for column, words in ({"samples": "batches"} | ({} if follows_gradients else {"lr": "rates"})).items():
        if not (alike := np.isclose(left[column], right[column], rtol=_RATE_TOLERANCE, atol=0)).all():
            return f"no: each follows its own reference, but their {words} differ at step {alike.argmin()}"
    gaps = (left["loss"] / right["loss"] - 1).abs()
    if gaps.iloc[0] > _FIRST_LOSS_TOLERANCE:
        return "no: each follows its own reference, but their first losses differ"
    # A deep model's first update may amplify rounding this much, so it is no proof.
    if (
        a.machine["commit"] != b.machine["commit"]
        and not is_lossy
        and (gaps[1:2] > _SECOND_LOSS_TOLERANCE).any()
    ):
        return "unknown: the code differs, and after one update so do the losses"
    return ""
