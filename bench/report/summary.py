"""What is said when a run or a sweep ends."""

from collections.abc import Sequence

import pandas as pd

from bench.records import PLOT, Record, Status, Verdict
from bench.report.runs import Run


def of_run(run: Run) -> str:
    record = run.record
    lines = {}
    if record.status != Status.OK:
        lines["status"] = _trouble(record)
    if record.loss is not None:
        lines["loss"] = f"{record.loss:.4f}, the mean over the last epoch's steps"
    if record.test_accuracy is not None:
        lines["accuracy"] = (
            f"{record.test_accuracy:.2%} of {record.environment['data']['test']:,} test samples"
        )
    if record.steps:
        lines["speed"] = _speed(record)
    lines["verdict"] = verdict(record)
    if record.weights_sha256:
        lines["weights"] = f"sha256 {record.weights_sha256[:16]}"
    if (run.folder / PLOT).exists():
        lines["plot"] = str(run.folder / PLOT)
    lines["record"] = str(run.folder / "run.json")
    labelled = [*lines.items(), *(("note", note) for note in record.notes)]
    return "\n".join(["", *(f"{label:<9} {text}" for label, text in labelled)])


def verdict(record: Record) -> str:
    basis = record.basis
    if record.finding:
        return f"different: {record.finding.message} ({record.finding.cause})"
    if record.verdict == Verdict.UNCHECKED or basis is None:
        reason = (
            "check=none" if record.config["check"] == "none" else "the run did not end with finite numbers"
        )
        return (
            f"unchecked: {reason if record.status in (Status.OK, Status.DIVERGED) else 'the run did not end'}"
        )
    rests_on = f"{basis.steps_replayed} steps replayed, invariants on all {basis.steps_watched}"
    if record.config["expect"] and any(note.startswith("Expected") for note in record.notes):
        return f"{record.verdict}, apart from the expected causes in the notes ({rests_on})"
    if record.verdict == Verdict.IDENTICAL:
        return f"identical to the serial reference in every bit ({rests_on})"
    if record.verdict == Verdict.EQUIVALENT:
        return f"equivalent to the serial reference, apart from rounding ({rests_on})"
    facts = ["lossy as declared"]
    if basis.gradient_error is not None:
        facts.append(f"gradients err by {100 * basis.gradient_error:.3g}%")
    if basis.bytes_sent is not None and basis.bytes_needed:
        facts.append(f"{1 - basis.bytes_sent / basis.bytes_needed:.0%} of the bytes saved")
    return f"approximate: {', '.join(facts)} ({rests_on})"


def sweep_figures(runs: Sequence[Run]) -> pd.DataFrame:
    fields = ("status", "verdict", "loss", "test_accuracy", "samples_per_second", "origin", "weights_sha256")
    rows = [[run.folder.name, *(getattr(run.record, field) for field in fields)] for run in runs]
    return pd.DataFrame(rows, columns=["run", *fields])


def sweep_table(runs: Sequence[Run]) -> pd.DataFrame:
    rows = []
    for run in runs:
        record = run.record
        varied = dict(override.split("=", 1) for override in run.varied)
        rows.append({"backend": run["backend"], **varied})
        rows[-1] |= {
            "ranks": record.world_size,
            "verdict": record.verdict
            if record.status == Status.OK or record.finding
            else f"({record.status})",
            "loss": shown(record.loss, ".4f"),
            "accuracy": shown(record.test_accuracy, ".2%"),
            "samples/s": shown(record.samples_per_second, ",.0f"),
            "origin": record.origin,
            "weights": (record.weights_sha256 or "-")[:12],
        }
    return pd.DataFrame(rows).fillna("-")


def remarks(runs: Sequence[Run]) -> list[str]:
    """What a table has no room for. A remark that several runs share is made once."""
    said: dict[str, list[str]] = {}
    for run in runs:
        record = run.record
        own = [_trouble(record)] if record.status != Status.OK else []
        own += [verdict(record)] if record.verdict in (Verdict.DIFFERENT, Verdict.APPROXIMATE) else []
        for text in own + record.notes:
            said.setdefault(text, []).append(run.name)
    return [f"{'; '.join(names)}\n  {text}" for text, names in said.items()]


def shown(value: float | None, form: str) -> str:
    return "-" if value is None else format(value, form)


def _trouble(record: Record) -> str:
    if record.status == Status.DIVERGED:
        return f"diverged: the loss or the weights were not finite at step {record.steps - 1}. Lower lr."
    return f"{record.status} after {record.steps} steps" + (f": {record.error}" if record.error else "")


def _speed(record: Record) -> str:
    if record.step_seconds is None:
        return "not timed: every step was warm-up, replayed or short. Use more steps, and check=auto"
    return (
        f"{record.samples_per_second:,.0f} samples/s, {1000 * record.step_seconds:,.2f} ms a step "
        f"({record.origin}, median of {record.steps_timed} steps)"
    )
