"""Sets each of `check`'s answers beside the true one, and counts."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

from bench.launch.check.blame import FAULT_OF_OURS
from bench.records import Cause, Record, Status, Verdict
from bench.records.schema import Claim
from bench.report.runs import Run, group_by
from bench.report.table import Row, Table
from bench.studies.outcome import Outcome, true_of_none
from bench.studies.repositories.case import ScriptCase
from bench.studies.repositories.cases import find_case

_KEY = (
    "The true answers are model-labelled, from each script's source. Every script runs by itself, so one "
    "that fails under `check` counts as a crash of ours."
)


class Score(StrEnum):
    """How an answer compares with the truth."""

    RIGHT = "right"
    NOT_NAMED = "cause not named"  # rightly `different`, but without the cause that was asked for
    UNCHECKED = "unchecked"
    FALSE_ALARM = "false alarm"
    FALSE_EQUIVALENT = "false equivalent"
    CRASH = "crash"


@dataclass(frozen=True)
class ScoredCheck:
    """What `check` said about one case."""

    case: ScriptCase
    record: Record

    @property
    def named(self) -> list[Cause]:
        return list(dict.fromkeys(finding.cause for finding in self.record.findings))

    @property
    def score(self) -> Score:
        """Judge the answer. One true cause makes it right, and one untrue cause makes it a false alarm."""
        record, plant = self.record, self.case.plant
        truth = self.case.truth
        own = {*truth.causes, *filter(None, [truth.or_else])}
        wanted = {plant.cause} if plant else own
        true = {*wanted, *own, *(plant.also_true if plant else ())}
        if record.status != Status.OK or any(FAULT_OF_OURS in note for note in record.notes):
            return Score.CRASH
        if record.verdict == Verdict.UNCHECKED:
            return Score.UNCHECKED
        if not record.is_different:
            return Score.FALSE_EQUIVALENT if true else Score.RIGHT
        if not true or not set(self.named) <= {*true, Cause.UNEXPLAINED}:
            return Score.FALSE_ALARM
        return Score.RIGHT if wanted.intersection(self.named) else Score.NOT_NAMED

    @property
    def text(self) -> str:
        record = self.record
        if record.status != Status.OK:
            return str(record.status)
        return _with_causes(self.named) if record.is_different else str(record.verdict)

    @property
    def remark(self) -> str | None:
        """What the answer leaves out or leaves open, or why there is none."""
        record = self.record
        if record.status != Status.OK:
            return record.error
        if record.verdict == Verdict.UNCHECKED:
            return record.script.doubts[0] if record.script and record.script.doubts else None
        if record.is_different:
            truth = self.case.truth
            causes = truth.causes[1:] if truth.or_else in self.named else truth.causes
            missed = [cause for cause in causes if cause not in self.named]
            return f"it does not name {', '.join(missed)}" if missed else None
        return (record.script and record.script.joined_provisos) or None

    @property
    def ran(self) -> str | None:
        script = self.record.script
        parts = [script.device, script.transport, script.strategy] if script else []
        return ", ".join(filter(None, parts)) or None


def repositories(runs: Sequence[Run], folder: Path) -> Outcome:
    """Checks of public repositories' training scripts, as they are and with a planted mistake."""
    return outcome_of([ScoredCheck(find_case(run.record.config["label"]), run.record) for run in runs])


def first_try(runs: Sequence[Run], folder: Path) -> Outcome:
    """The first check of scripts that were held out while `check` was written."""
    return repositories(runs, folder)


def outcome_of(answers: Sequence[ScoredCheck]) -> Outcome:
    scripts = [answer for answer in answers if not answer.case.plant]
    planted = [answer for answer in answers if answer.case.plant]
    scores = [answer.score for answer in answers]
    groups = {"scripts get the true answer": scripts, "planted mistakes are named": planted}
    claims = [_nine_in_ten(text, group) for text, group in groups.items() if group]
    claims += [
        true_of_none("checks pass what is different", [score == Score.FALSE_EQUIVALENT for score in scores]),
        true_of_none("checks raise a false alarm", [score == Score.FALSE_ALARM for score in scores]),
        true_of_none("checks crash", [score == Score.CRASH for score in scores]),
    ]
    by_source = group_by(answers, lambda answer: answer.record.environment["source"])
    tables = {
        "scripts": Table(map(_script_row, scripts)),
        "planted": Table(map(_planted_row, planted)),
        "sources": Table(map(_source_row, by_source)),
    }
    return Outcome({name: table for name, table in tables.items() if table.rows}, claims, [_KEY])


def _nine_in_ten(text: str, answers: Sequence[ScoredCheck]) -> Claim:
    right = sum(answer.score == Score.RIGHT for answer in answers)
    return Claim(f"{right} of {len(answers)} {text}; the target is 9 in 10", 10 * right >= 9 * len(answers))


def _with_causes(causes: Sequence[str]) -> str:
    return f"{Verdict.DIFFERENT}: {', '.join(causes)}" if causes else str(Verdict.EQUIVALENT)


def _short(revision: str) -> str:
    """Return a commit's first digits, or a release's whole number."""
    return revision if "." in revision else revision[:7]


def _source_row(answers: Sequence[ScoredCheck]) -> Row:
    facts = [answer.record.environment for answer in answers]
    packages = sorted({f"{name}=={version}" for own in facts for name, version in own["packages"].items()})
    return {
        "repository": facts[0]["source"],
        "commit or release": facts[0]["revision"],
        "packages": " ".join(packages) or None,
    }


def _script_row(answer: ScoredCheck) -> Row:
    facts, truth = answer.record.environment, answer.case.truth
    causes = list(map(str, truth.causes))
    if truth.or_else:
        causes[0] += f" (or {truth.or_else})"
    return {
        "case": answer.case.name,
        "repository": facts["source"],
        "at": _short(facts["revision"]),
        "command": facts["line"],
        "ran": answer.ran,
        "answer": answer.text,
        "true answer": _with_causes(causes),
        "score": str(answer.score),
        "reason": truth.reason,
        "remark": answer.remark,
    }


def _planted_row(answer: ScoredCheck) -> Row:
    plant = answer.case.plant
    assert plant, "this table has only planted mistakes"
    return {
        "case": answer.case.name,
        "repository": answer.record.environment["source"],
        "mistake": plant.mistake,
        "where": ", ".join(f"{edit.file}:{edit.line}" for edit in plant.edits),
        "answer": answer.text,
        "true cause": str(plant.cause),
        "score": str(answer.score),
        "remark": answer.remark,
    }
