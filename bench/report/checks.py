"""Checks of scripts, in words and in tables."""

from pathlib import Path

from bench.errors import listed, plural
from bench.records import RECORD, Record, Status, Verdict
from bench.report.lines import describe_failure, format_lines


def format_check(record: Record, folder: Path) -> str:
    script = record.script
    assert script
    lines = [] if record.status == Status.OK else [("status", describe_failure(record))]
    lines += [("verdict", verdict(record)), *(("note", note) for note in record.notes)]
    lines += [("checked", what) for what in script.checked]
    lines += [("unchecked", what) for what in script.unchecked if record.steps]
    writes = "all went to the real files"
    if script.kept_apart:
        writes = f"those under {listed(script.kept_apart)} were discarded; any elsewhere were real"
    return format_lines([*lines, ("writes", writes), ("record", str(folder / RECORD))])


def verdict(record: Record) -> str:
    script = record.script
    assert script
    stood_in = "; see the notes for what stood in" if script.stand_ins else ""
    if record.finding:
        return f"different: {record.finding.message} ({record.finding.cause}{stood_in})"
    if record.verdict == Verdict.UNCHECKED:
        return (
            "unchecked: see the notes" if record.status == Status.OK else "unchecked: the script did not end"
        )
    worst = max(script.steps, key=lambda step: step.error)
    compared = f"{plural(len(script.steps), 'update')} of {record.world_size} ranks compared"
    figures = (
        f"{compared}; the gradient errs by at most {worst.error:.1e}, where the bound is {worst.bound:.1e}"
    )
    return (
        f"{record.verdict}{' to one process' * (record.verdict == Verdict.EQUIVALENT)} ({figures}{stood_in})"
    )
