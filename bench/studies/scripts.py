"""Checks of example scripts, each with a known mistake switched on and without it.

Every script is in examples/scripts/, where `--bug` switches its mistake on. A mistake must be named, and no
correct script may raise an alarm. A third check expects the cause and so goes on, to give a loss curve.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from bench.records import Cause, Record, ScriptCheck, Verdict
from bench.records.schema import Claim
from bench.report.runs import Run, group_by
from bench.report.table import Row, Table
from bench.studies.outcome import Outcome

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


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    records = [run.record for run in runs]
    # Those that expect their cause go on after it, and are there for their curves.
    judged = [record for record in records if not record.config["expect"]]
    wrong = [record for record in judged if BUG in _command(record)]
    correct = [record for record in judged if BUG not in _command(record)]
    named = sum(map(_is_named, wrong))
    alarms = sum(record.is_different for record in correct)
    equivalent = [record for record in correct if record.verdict == Verdict.EQUIVALENT]
    # Once a rank has joined, the others' updates are no longer those of all the ranks' samples.
    is_all_judged = all(r in equivalent or _name(r) == "uneven_join" for r in correct)
    noted = sum(_is_named(record) and not record.finding for record in wrong)
    in_a_note = f", {noted} of them in a note" if noted else ""
    claims = [
        Claim(f"{named} of {len(wrong)} checks of a mistake name it{in_a_note}", named == len(wrong)),
        Claim(f"{alarms} of {len(correct)} checks of a correct script raise an alarm", not alarms),
        Claim(f"{len(equivalent)} correct ones are equivalent: all but those under join()", is_all_judged),
    ]
    tables = {
        "mistakes": Table(_mistake_row(same, records) for same in group_by(wrong, _title)),
        "correct": Table(map(_correct_row, group_by(correct, _title)), {"error": ".0e", "bound": ".0e"}),
    }
    return Outcome({name: table for name, table in tables.items() if table.rows}, claims, [_KEY])


def _is_named(record: Record) -> bool:
    """Say whether a check gave its mistake's answer, as a finding or as a note."""
    answer = MISTAKES[_name(record)].answer
    if isinstance(answer, Cause):
        return record.finding is not None and record.finding.cause == answer
    return record.verdict == Verdict.EQUIVALENT and any(note.startswith(answer) for note in record.notes)


def _mistake_row(checks: Sequence[Record], everything: Sequence[Record]) -> Row:
    first = checks[0]
    mistake = MISTAKES[_name(first)]
    return {
        "script": _title(first),
        "mistake": mistake.text,
        "public report": mistake.report,
        **_verdicts(checks),
        "cause": ", ".join(dict.fromkeys(map(_cause, checks))),
        "step": first.finding and first.finding.step,
        "named": all(map(_is_named, checks)),
        "loss curve": _curve(first, everything),
    }


def _cause(record: Record) -> str:
    if record.finding:
        return record.finding.cause
    return "a note" if _is_named(record) else "none"


def _correct_row(checks: Sequence[Record]) -> Row:
    steps = (step for record in checks for step in _script(record).steps)
    worst = max(steps, key=lambda step: step.error, default=None)
    figures = {"error": worst.error, "bound": worst.bound} if worst else {}
    return {"script": _title(checks[0]), **_verdicts(checks), **figures}


def _verdicts(checks: Sequence[Record]) -> Row:
    return {
        "ranks": ", ".join(str(record.world_size) for record in checks),
        "verdict": ", ".join(dict.fromkeys(map(_verdict, checks))),
    }


def _verdict(record: Record) -> str:
    script = _script(record)
    return f"{record.verdict}, but {script.joined_provisos}" if script.provisos else record.verdict


def _curve(wrong: Record, everything: Sequence[Record]) -> str | None:
    """Say whether the loss curve would have shown the mistake, if both sides ran to their end."""
    answer = MISTAKES[_name(wrong)].answer
    if answer == Cause.OUT_OF_STEP:
        return "hangs or fails"
    curves = {
        BUG in _command(record): [loss for loss in _script(record).losses if loss is not None]
        for record in everything
        if (_title(record), record.world_size) == (_title(wrong), wrong.world_size) and not record.finding
    }
    if len(curves) < 2 or not all(curves.values()):
        return None
    level = {
        is_wrong: fmean(losses[len(losses) // 2 :]) / (losses[0] if answer in _RESCALE_THE_LOSS else 1)
        for is_wrong, losses in curves.items()
    }
    gap = abs(level[True] / level[False] - 1)
    return f"{'shows it' if gap >= CURVE_TOLERANCE else 'silent'}: {gap:.1%}"


def _script(record: Record) -> ScriptCheck:
    assert record.script
    return record.script


def _command(record: Record) -> list[str]:
    return _script(record).command


def _name(record: Record) -> str:
    return Path(_command(record)[0]).stem


def _title(record: Record) -> str:
    """Return the script's name and arguments, which are the same with and without its mistake."""
    return " ".join([_name(record), *(word for word in _command(record)[1:] if word != BUG)])
