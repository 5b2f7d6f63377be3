"""The launches of two configs: did they train the same model, and how do their speeds compare?"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bench.config.fields import Fields
from bench.errors import listed
from bench.records import READ_ERRORS, STEPS, Verdict
from bench.report.runs import ROUNDING_ONLY, SPEED_ONLY, Repeats, Run, conflicts, varying_keys
from bench.report.statistics import CONFIDENCE, Estimate, launches_for, unpaired_ratio

_FIRST_LOSS_TOLERANCE, _SECOND_LOSS_TOLERANCE = 1e-4, 1e-3
_RATE_TOLERANCE = 1e-4  # a spreadsheet may have rounded the file
# A machine's speed drifts, so launches in a row are more alike than chance. Where one side follows the
# other, less is left to chance. Many launches span more drift, so they are merged, and still less is left.
_CAUTION, _STRETCHES, _CAUTION_WHEN_MERGED = 5, 6, 20
_ONLY_CODE_DIFFERS = "each is identical to its own reference and only the code differs, but so do the weights"


@dataclass(frozen=True)
class Pair:
    a: Repeats
    b: Repeats

    def same_model(self) -> tuple[bool, str]:
        """Whether B is shown to train A's model, and the answer in words."""
        sides = {"A": self.a, "B": self.b}
        for name, side in sides.items():
            if wrong := next((run.record for run in side.runs if run.record.is_different), None):
                why = f": {wrong.finding.message}" if wrong.finding else ""
                return False, f"no: {name} is different{why}"
        runs, a, b = [*self.a.runs, *self.b.runs], self.a.first, self.b.first
        if len(hashes := {run.record.weights_sha256 for run in runs}) == 1 and None not in hashes:
            return True, "yes, in every bit"
        if keys := varying_keys([_mathematics(run) for run in runs]):
            return False, f"no: they differ in {listed(key.removesuffix('.name') for key in keys)}"
        verdicts = {run.record.verdict for run in runs}
        if Verdict.UNCHECKED in verdicts:
            return False, "unknown: the weights differ, and a run is unchecked"
        # Each verdict is against the reference of its own code, and the two references may differ.
        try:
            if gap := _early_gap(a, b, is_lossy=Verdict.APPROXIMATE in verdicts):
                return False, gap
        except READ_ERRORS:
            return False, f"unknown: the weights differ, and a {STEPS} cannot be read"
        if verdicts == {Verdict.IDENTICAL} and _differ_in_code_alone(a, b):
            return False, f"unknown: {_ONLY_CODE_DIFFERS}"
        if conflicts(runs):
            return False, "unknown: the config is the same and each run is identical, but the weights differ"
        lossy = [name for name, side in sides.items() if side.first.record.verdict == Verdict.APPROXIMATE]
        if len(lossy) == 1:
            return False, f"approximately: {lossy[0]} is lossy by declaration"
        if lossy:
            return _compression(a) == _compression(b), "approximately: A and B are lossy by declaration"
        return True, "yes, apart from rounding: the weights differ, but each step follows the same reference"

    @property
    def in_turns(self) -> bool:
        starts = [(run.record.started, n) for n, side in enumerate((self.a, self.b)) for run in side.timed]
        streaks = sum(1 for _ in itertools.groupby(side for _, side in sorted(starts)))
        return streaks > max(2, min(len(self.a.timed), len(self.b.timed)))

    def speed(self, confidence: float = CONFIDENCE) -> Estimate | None:
        """Return B's samples over time, over A's. A sweep, `report` and `compare` all go by this interval."""
        a, b = (Repeats(sorted(s.runs, key=lambda run: run.record.started)).speeds for s in (self.a, self.b))
        if not (a and b):
            return None
        if self.in_turns:
            return unpaired_ratio(b, a, confidence)
        most = max(_STRETCHES, launches_for(confidence))
        caution = _CAUTION_WHEN_MERGED if max(len(a), len(b)) > most else _CAUTION
        return unpaired_ratio(_merged(b, most), _merged(a, most), 1 - (1 - confidence) / caution)


def confidence_for(pairs: int) -> float:
    """With several pairs each needs more, or one of them would raise an alarm by chance."""
    return 1 - (1 - CONFIDENCE) / max(1, pairs)


def _merged(speeds: Sequence[float], most: int) -> list[float]:
    return [float(np.median(part)) for part in np.array_split(np.array(speeds), min(most, len(speeds)))]


def _mathematics(run: Run) -> Fields:
    ignored, config = {*ROUNDING_ONLY, *SPEED_ONLY, "gpus", "device", "steps", "epochs"}, run.config
    fields = {key: value for key, value in (run.fields | run.inputs).items() if key not in ignored}
    fields = {key: value for key, value in fields.items() if key.partition(".")[0] not in ignored}
    by_rank = config.sampler != "seeded" or config.same_masks
    return fields | {
        "global_batch": config.samples_per_step,
        "steps": run.record.steps,
        "ranks": by_rank and run.ranks,
        "decisions": [vars(decision) for decision in run.record.decisions],
    }


def _differ_in_code_alone(a: Run, b: Run) -> bool:
    ignored = ("label", "commit", "lockstep")
    is_same_otherwise = a.key_without(*ignored) == b.key_without(*ignored)
    return is_same_otherwise and a.key_without("label") != b.key_without("label")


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
    is_other_code = a.machine["commit"] != b.machine["commit"]
    if is_other_code and not is_lossy and (gaps[1:2] > _SECOND_LOSS_TOLERANCE).any():
        return "unknown: the code differs, and after one update so do the losses"
    return ""
