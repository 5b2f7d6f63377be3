"""A check of a script in words, and the labelled lines that its summary shares with a run's.

The command `check` imports this module, and must not wait for pandas.
"""

import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from bench.config.check import CheckConfig
from bench.errors import BadInput, as_typed, listed, plural
from bench.records import RECORD, Record, ScriptCheck, Status, Verdict, read_record

_DEVICES = {"cpu": "the CPU", "cuda": "GPUs", "simulated": "simulated GPUs"}


@dataclass(frozen=True)
class Check:
    """The stored record of one `check`."""

    folder: Path
    record: Record

    @property
    def script(self) -> ScriptCheck:
        assert self.record.script
        return self.record.script

    @property
    def label(self) -> str | None:
        label = self.record.config.get("label")
        return None if label is None else str(label)

    @property
    def verdict(self) -> Verdict:
        """Return the verdict. A finding stands, even if the script then failed."""
        return Verdict.DIFFERENT if self.record.is_different else self.record.verdict

    @property
    def command(self) -> str:
        """Return the command that repeats the check."""
        settings = [
            f"{key}={value if isinstance(value, str) else as_typed(value)}"
            for key, value in self.record.config.items()
            if key != "out" and value != getattr(CheckConfig, key, None)
        ]
        return f"python -m bench check {shlex.join([*settings, '--', *self.script.command])}"

    @property
    def lines(self) -> list[tuple[str, str]]:
        """Return the summary, as labelled lines."""
        record, script = self.record, self.script
        lines = [] if record.status == Status.OK else [("status", describe_failure(record))]
        lines += [("verdict", self._verdict_in_words())]
        lines += [("also", f"{found.message} ({found.cause})") for found in record.further_findings]
        lines += [("ran", self.arrangement)] if self.arrangement else []
        # What stands in the way of a verdict comes first, unless the verdict's own line has it.
        notes = dict.fromkeys([*script.doubts, *record.notes])
        lines += [("note", note) for note in notes if note != self._reason]
        lines += [("checked", what) for what in script.checked]
        lines += [("unchecked", what) for what in script.unchecked if record.steps]
        return [*lines, ("writes", self._writes_in_words())]

    @property
    def arrangement(self) -> str:
        """Return the device, the transport and the strategy that the ranks really used, if that is known."""
        script = self.script
        devices = listed(_DEVICES.get(device, device) for device in script.device.split(" and "))
        parts = [f"on {devices}", script.transport and f"over {script.transport}", f"under {script.strategy}"]
        return ", ".join(filter(None, parts)) if script.device else ""

    @property
    def causes(self) -> str | None:
        """Return the causes of all the findings, if there are any."""
        return ", ".join(str(found.cause) for found in self.record.findings) or None

    @property
    def _reason(self) -> str | None:
        """Return the first reason for which a check that ran to its end is `unchecked`."""
        has_ended = self.record.status == Status.OK and self.verdict == Verdict.UNCHECKED
        return next(iter(self.script.doubts), None) if has_ended else None

    def _verdict_in_words(self) -> str:
        record, steps = self.record, self.script.steps
        stood_in = "; see the notes for what stood in" if self.script.stand_ins else ""
        if record.finding:
            return f"different: {record.finding.message} ({record.finding.cause}{stood_in})"
        if self._reason:
            return f"unchecked: {self._reason}"
        if record.verdict == Verdict.UNCHECKED:
            return f"unchecked: {'see the notes' if record.status == Status.OK else 'the script did not end'}"
        verdict = "equivalent to one process" if record.verdict == Verdict.EQUIVALENT else record.verdict
        provisos = f", but {self.script.joined_provisos}" if self.script.provisos else ""
        basis = f"{plural(len(steps), 'update')} of {record.world_size} ranks compared"
        if steps:
            worst = max(steps, key=lambda step: step.error)
            basis += f"; the gradient errs by at most {worst.error:.1e}, where the bound is {worst.bound:.1e}"
        return f"{verdict}{provisos} ({basis}{stood_in})"

    def _writes_in_words(self) -> str:
        kept_apart = self.script.kept_apart
        if not kept_apart:
            return "all went to the real files, and the network was open"
        if kept_apart == ["/"]:
            network = "the network was open" if self.record.config.get("network") else "it had no network"
            return f"all the script's writes to files were discarded, and {network}"
        # An earlier release protected only some folders.
        folders = ("the working folder" if folder == "." else folder for folder in kept_apart)
        return (
            f"those under {listed(folders)} were discarded, except to a file that was mounted there; any "
            "elsewhere were real, and the network was open"
        )


def format_check(record: Record, folder: Path) -> str:
    return format_lines([*Check(folder, record).lines, ("record", str(folder / RECORD))])


def refuse_check(path: Path, named: str, fix: str = "To repeat the check, run: {command}") -> None:
    """Raise `BadInput` if a path that must hold a run holds a check. `named` is how the user gave it."""
    folder = path.parent if path.name == RECORD else path
    record = read_record(folder) if (folder / RECORD).exists() else None
    if record and record.script:
        fix = fix.format(command=Check(folder, record).command)
        raise BadInput(f"{named} holds a check of a script, not a run. {fix}")


def format_lines(labelled: Iterable[tuple[str, str]]) -> str:
    return "\n".join(["", *(f"{label:<9} {text}" for label, text in labelled)])


def describe_failure(record: Record) -> str:
    if record.status == Status.DIVERGED:
        return f"diverged: the loss or the weights were not finite at step {record.steps - 1}. Lower lr."
    error = f": {record.error}" if record.error else ""
    return f"{record.status} after {plural(record.steps, 'step')}{error}"
