"""This study checks the scripts in examples/scripts/, in which `--bug` switches a known mistake on.

A mistake must be named, and no correct script may raise an alarm. A third check expects the cause and so goes
on, to give a loss curve.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from bench.records import Cause, Record, Verdict
from bench.records.schema import Claim
from bench.report.runs import Run, group_by
from bench.report.table import Row, Table
from bench.studies.outcome import Outcome, true_of_none

BUG = "--bug"
CURVE_TOLERANCE = 0.1
_KEY = (
    "The loss curve is the mean loss over the second half of the steps, against the correct script's. It "
    f"shows the mistake if it is off by {CURVE_TOLERANCE:.0%} or more."
)
# These mistakes rescale the loss itself, so each curve is taken relative to its first step.
_RESCALE_THE_LOSS = (Cause.GRADIENT_SCALE, Cause.UNEQUAL_WEIGHTING, Cause.COUPLED_SAMPLES)


class Mistake(NamedTuple):
    """What a script gets wrong, the public report that it comes from, and what `check` must answer."""

    text: str
    report: str | None
    answer: Cause | str  # or how the note begins, for a difference that people may mean


MISTAKES = {
    "token_mean": Mistake("a mean over each rank's tokens", "prime-rl PR 2562", Cause.UNEQUAL_WEIGHTING),
    "trainer_tokens": Mistake("the same in the Trainer", "transformers#34242", Cause.UNEQUAL_WEIGHTING),
    "fsdp2_tokens": Mistake("the same under fully_shard", None, Cause.UNEQUAL_WEIGHTING),
    "gather_scale": Mistake("a gather that carries no gradient", "DeCLUTR PR 212", Cause.GRADIENT_SCALE),
    "lightning_sum": Mistake("a summed loss, in Lightning", None, Cause.GRADIENT_SCALE),
    "deepspeed_zero": Mistake("the same in DeepSpeed", None, Cause.GRADIENT_SCALE),
    "contrastive": Mistake("negatives from the rank's own batch", None, Cause.COUPLED_SAMPLES),
    "no_sync_off_by_one": Mistake("no_sync() on the wrong pass", "FunASR PR 3472", Cause.NOT_REDUCED),
    "no_loader": Mistake("the same with no loader", None, Cause.NOT_REDUCED),
    "fsdp_clip": Mistake("clipping by a shard's norm", "pytorch#72548", Cause.LOCAL_GRADIENT),
    "local_plateau": Mistake("a schedule on the rank's own loss", "disruptcnn#3", Cause.LEARNING_RATE),
    "double_shard": Mistake("a stream that is sharded twice", "accelerate PR 4276", Cause.SAMPLES_DROPPED),
    "no_set_epoch": Mistake("no set_epoch", "KAIR PR 106", Cause.ORDER_REPEATS),
    "worker_seed": Mistake("one seed for all loader workers", "transformers#37932", Cause.SHARED_RANDOMNESS),
    "diffusion": Mistake("the same noise on all ranks", None, Cause.SHARED_RANDOMNESS),
    "vq_ema": Mistake("a codebook from the local batch", "espnet PR 6284", Cause.BUFFERS_DIFFER),
    "local_skip": Mistake("one rank skips a batch", "monai-physio PR 137", Cause.OUT_OF_STEP),
    "uneven_join": Mistake("unequal numbers of batches", "PyMarlin#80", Cause.OUT_OF_STEP),
    "batch_norm": Mistake("batch norm for each rank", "pytorch#49794", "Batch norm"),
    "accelerate_schedule": Mistake("a warm-up that ends too soon", "diffusers#3954", "The learning rate"),
}


class _ScriptRun:
    """One check of an example script."""

    def __init__(self, record: Record) -> None:
        assert record.script, "this study has only checks"
        self.record = record
        self.script = record.script
        path, *arguments = record.script.command
        self.name = Path(path).stem
        self.has_bug = BUG in arguments
        # It is the same with and without the mistake.
        self.title = " ".join([self.name, *(word for word in arguments if word != BUG)])

    @property
    def is_named(self) -> bool:
        """Whether it gave its mistake's answer, as a finding or as a note."""
        record, answer = self.record, MISTAKES[self.name].answer
        if isinstance(answer, Cause):
            return record.finding is not None and record.finding.cause == answer
        return record.verdict == Verdict.EQUIVALENT and any(note.startswith(answer) for note in record.notes)

    @property
    def cause(self) -> str:
        if self.record.finding:
            return self.record.finding.cause
        return "a note" if self.is_named else "none"

    @property
    def verdict(self) -> str:
        verdict = self.record.verdict
        return f"{verdict}, but {self.script.joined_provisos}" if self.script.provisos else verdict


def scripts(runs: Sequence[Run], folder: Path) -> Outcome:
    """Checks of example scripts, each with a known mistake switched on and without it."""
    checks = [_ScriptRun(run.record) for run in runs]
    # Those that expect their cause go on after it, and are there for their curves.
    judged = [check for check in checks if not check.record.config["expect"]]
    wrong = [check for check in judged if check.has_bug]
    correct = [check for check in judged if not check.has_bug]
    named = [check for check in wrong if check.is_named]
    noted = sum(not check.record.finding for check in named)
    in_a_note = f", {noted} of them in a note" if noted else ""
    equivalent = [check for check in correct if check.record.verdict == Verdict.EQUIVALENT]
    # Once a rank has joined, the others' updates are no longer those of all the ranks' samples.
    is_all_judged = all(check in equivalent or check.name == "uneven_join" for check in correct)
    claims = [
        Claim(f"{len(named)} of {len(wrong)} checks of a mistake name it{in_a_note}", named == wrong),
        true_of_none("checks of a correct script raise an alarm", [c.record.is_different for c in correct]),
        Claim(f"{len(equivalent)} correct ones are equivalent: all but those under join()", is_all_judged),
    ]
    mistakes = [_mistake_row(same, checks) for same in group_by(wrong, lambda check: check.title)]
    others = [_correct_row(same) for same in group_by(correct, lambda check: check.title)]
    tables = {"mistakes": Table(mistakes), "correct": Table(others, {"error": ".0e", "bound": ".0e"})}
    return Outcome({name: table for name, table in tables.items() if table.rows}, claims, [_KEY])


def _mistake_row(checks: Sequence[_ScriptRun], everything: Sequence[_ScriptRun]) -> Row:
    first = checks[0]
    return {
        "script": first.title,
        "mistake": MISTAKES[first.name].text,
        "public report": MISTAKES[first.name].report,
        **_verdicts(checks),
        "cause": ", ".join(dict.fromkeys(check.cause for check in checks)),
        "step": first.record.finding and first.record.finding.step,
        "named": all(check.is_named for check in checks),
        "loss curve": _curve(first, everything),
    }


def _correct_row(checks: Sequence[_ScriptRun]) -> Row:
    steps = (step for check in checks for step in check.script.steps)
    worst = max(steps, key=lambda step: step.error, default=None)
    figures = {"error": worst.error, "bound": worst.bound} if worst else {}
    return {"script": checks[0].title, **_verdicts(checks), **figures}


def _verdicts(checks: Sequence[_ScriptRun]) -> Row:
    ranks = ", ".join(str(check.record.world_size) for check in checks)
    return {"ranks": ranks, "verdict": ", ".join(dict.fromkeys(check.verdict for check in checks))}


def _curve(wrong: _ScriptRun, everything: Sequence[_ScriptRun]) -> str | None:
    """Say whether the loss curve would have shown the mistake, if both sides ran to their end."""
    answer = MISTAKES[wrong.name].answer
    if answer == Cause.OUT_OF_STEP:
        return "hangs or fails"
    level = {}
    for check in everything:
        losses = [loss for loss in check.script.losses if loss is not None]
        is_alike = (check.title, check.record.world_size) == (wrong.title, wrong.record.world_size)
        if is_alike and losses and not check.record.finding:
            unit = losses[0] if answer in _RESCALE_THE_LOSS else 1
            level[check.has_bug] = fmean(losses[len(losses) // 2 :]) / unit
    if len(level) < 2:
        return None
    gap = abs(level[True] / level[False] - 1)
    return f"{'shows it' if gap >= CURVE_TOLERANCE else 'silent'}: {gap:.1%}"
