"""A run's folder: run.json, steps.csv and the logs. docs/records.md describes the format."""

import csv
import dataclasses
import io
import itertools
import json
import math
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple, Self, get_type_hints

import pandas as pd

from bench.errors import BadInput, Exit, format_error

FORMAT_VERSION = 1
RECORD, STEPS, LOGS, PLOT = "run.json", "steps.csv", "logs", "loss.png"
TRACE, TIMELINE, SWEEP_TABLE = "trace.json", "timeline.json", "summary.csv"
CHECKPOINT, MODEL, SWEEP = "checkpoint.safetensors", "model.pt", "sweep.json"
SAMPLES = "samples.csv"
# "exchange" is the exposed part: what the backward pass did not hide.
PHASES = ("data", "forward", "backward", "exchange", "optimizer")

# What reading a file that is cut short or edited wrongly may raise.
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


class Status(StrEnum):
    RUNNING = "running"
    OK = "ok"
    DIVERGED = "diverged"
    FAILED = "failed"
    INTERRUPTED = "interrupted"


class Verdict(StrEnum):
    IDENTICAL = "identical"
    EQUIVALENT = "equivalent"
    APPROXIMATE = "approximate"
    DIFFERENT = "different"
    UNCHECKED = "unchecked"


class Cause(StrEnum):
    REPLICAS_DIFFER = "replicas_differ"
    BUFFERS_DIFFER = "buffers_differ"
    DUPLICATE_SAMPLES = "duplicate_samples"
    ORDER_REPEATS = "order_repeats"
    SHARED_RANDOMNESS = "shared_randomness"
    UNEQUAL_WEIGHTING = "unequal_weighting"
    LOCAL_GRADIENT = "local_gradient"
    GRADIENT_SCALE = "gradient_scale"
    NOT_REDUCED = "not_reduced"
    MISSING_RANK = "missing_rank"
    STALE_GRADIENT = "stale_gradient"
    CORRUPT_GRADIENT = "corrupt_gradient"
    PRECISION_LOSS = "precision_loss"
    LEARNING_RATE = "learning_rate"
    OPTIMIZER_UPDATE = "optimizer_update"
    UNEXPLAINED = "unexplained"


@dataclass(frozen=True)
class Finding:
    cause: Cause
    step: int
    rank: int
    tensor: str | None
    message: str
    # The numbers that the message quotes, by name.
    figures: dict[str, float] = field(default_factory=dict, hash=False)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return dataclasses.replace(cls(**fields), cause=Cause(fields["cause"]))


@dataclass(frozen=True)
class Basis:
    """What a verdict rests on."""

    steps_replayed: int
    steps_watched: int
    # The largest error of a delivered element, as a share of its bound.
    worst_share_of_bound: float
    # The distance of the delivered gradient from the true mean, relative, over the replayed steps.
    gradient_error: float | None
    # By all ranks in one step; `bytes_needed` is what their algorithm needs without compression.
    bytes_sent: float | None
    bytes_needed: float
    wrong_elements: int = 0


@dataclass(frozen=True)
class MeasuredLink:
    host: str
    bits_per_second: float
    delay: float
    # TCP's payload, between the host and the switch, before the run.
    achieved_up: float
    achieved_down: float
    round_trip: float
    # On the wire, during the whole run.
    bytes_sent: int | None = None
    bytes_received: int | None = None


@dataclass(frozen=True)
class Shift:
    """A lasting change in the step time."""

    step: int
    cause: str  # network, compute, rank or unknown
    rank: int | None
    seconds_before: float
    seconds_after: float
    # With a rank, as for a straggler.
    host: str | None = None
    ratio: float | None = None


@dataclass(frozen=True)
class Straggler:
    rank: int
    host: str
    ratio: float  # of its compute to that of the quickest rank


@dataclass(frozen=True)
class Resumption:
    """Where a run was carried on, and what had trained the steps before."""

    step: int
    started: str
    backend_before: str
    world_size_before: int


@dataclass(frozen=True)
class Decision:
    """From `step` on, an adaptive run has this batch, and the rate that this noise scale gives it."""

    step: int
    global_batch: int
    noise_scale: float


@dataclass(frozen=True)
class Reading:
    """A test during the run. The loss and the speed are those since the reading before."""

    updates: int
    epochs: float
    seconds: float  # on the steps' clock, which stops for checks and tests
    loss: float
    samples_per_second: float
    train_accuracy: float
    test_accuracy: float


@dataclass(frozen=True)
class Record:
    config: dict[str, Any]
    environment: dict[str, Any]
    started: str
    world_size: int
    origin: str = "local"
    status: Status = Status.RUNNING
    error: str | None = None
    verdict: Verdict = Verdict.UNCHECKED
    finding: Finding | None = None
    basis: Basis | None = None
    notes: list[str] = field(default_factory=list)
    weights_sha256: str | None = None
    steps: int = 0
    loss: float | None = None
    test_accuracy: float | None = None
    steps_timed: int = 0
    step_seconds: float | None = None
    samples_per_second: float | None = None
    sustained_samples_per_second: float | None = None
    training_seconds: float | None = None
    peak_memory_bytes: int | None = None
    phases: dict[str, dict[str, float]] = field(default_factory=dict)
    slowest_rank: int | None = None
    straggler: Straggler | None = None
    shift: Shift | None = None
    links: list[MeasuredLink] = field(default_factory=list)
    # The links or the paced compute fell short of what was asked; the notes say how.
    emulation_fell_short: bool = False
    resumed: list[Resumption] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)
    readings: list[Reading] = field(default_factory=list)

    @property
    def is_finished(self) -> bool:
        return self.status in (Status.OK, Status.DIVERGED)

    @property
    def agrees(self) -> bool:
        """It was checked, and nothing was found."""
        return self.verdict not in (Verdict.DIFFERENT, Verdict.UNCHECKED)

    @property
    def is_different(self) -> bool:
        return self.verdict == Verdict.DIFFERENT or self.finding is not None

    @property
    def exit_status(self) -> Exit:
        if self.is_different:
            return Exit.DIFFERENT
        return Exit.DONE if self.status == Status.OK else Exit.FAILED


class StepRow(NamedTuple):
    step: int
    epoch: int
    loss: float
    lr: float
    noise_scale: float | None
    seconds: float
    samples: int
    timed: int
    checked: int
    # The phases of the rank that computed longest, which therefore waited for no other.
    data: float
    forward: float
    backward: float
    exchange: float
    optimizer: float
    slowest_rank: int
    least_compute: float
    cpu_wait: float


def write_atomically(path: Path, content: bytes) -> None:
    """A reader, or a crash, finds the old file or the new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def as_json(fields: dict[str, Any]) -> bytes:
    return json.dumps({"format_version": FORMAT_VERSION} | fields, indent=2, allow_nan=False).encode() + b"\n"


def write_json(path: Path, fields: dict[str, Any]) -> None:
    write_atomically(path, as_json(fields))


def read_json(path: Path) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(path.read_bytes())
    if (version := fields.pop("format_version")) > FORMAT_VERSION:
        raise BadInput(f"{path} has format {version}, from a newer Lockstep. Upgrade to read it.")
    return fields


def write_record(folder: Path, record: Record) -> None:
    fields = dataclasses.asdict(record)
    if record.finding:  # JSON has no infinity
        figures = record.finding.figures.items()
        fields["finding"]["figures"] = {name: value for name, value in figures if math.isfinite(value)}
    write_json(folder / RECORD, fields)


_RECORD_FIELDS = {member.name for member in dataclasses.fields(Record)}
_FIGURES = (
    *("loss", "test_accuracy", "step_seconds", "peak_memory_bytes"),
    *("samples_per_second", "sustained_samples_per_second"),
)


def _well_typed(record: Record) -> Record:
    for name in _FIGURES:
        value = getattr(record, name)
        is_number = type(value) in (int, float) and math.isfinite(value)
        if value is not None and not (is_number and (value > 0 or name in _FIGURES[:2])):
            raise ValueError(f"{name} is {value!r}")
    kinds = {
        "config": dict,
        "environment": dict,
        "phases": dict,
        "notes": list,
        "world_size": int,
        "steps": int,
    }
    for name, kind in (kinds | {"origin": str, "started": str}).items():
        if type(getattr(record, name)) is not kind:
            raise ValueError(f"{name} is {getattr(record, name)!r}")
    if record.world_size < 1 or not all(math.isfinite(own["p50"]) for own in record.phases.values()):
        raise ValueError("its world_size or its phases are impossible")
    return record


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    try:
        fields = read_json(path)
        typed: dict[str, Any] = {
            "status": Status(fields["status"]),
            "verdict": Verdict(fields["verdict"]),
            "finding": fields["finding"] and Finding.from_json(fields["finding"]),
            "basis": fields["basis"] and Basis(**fields["basis"]),
            "straggler": fields.get("straggler") and Straggler(**fields["straggler"]),
            "shift": fields.get("shift") and Shift(**fields["shift"]),
        }
        lists = {"links": MeasuredLink, "resumed": Resumption, "decisions": Decision, "readings": Reading}
        typed |= {name: [kind(**own) for own in fields.get(name, [])] for name, kind in lists.items()}
        return _well_typed(
            Record(**{name: v for name, v in (fields | typed).items() if name in _RECORD_FIELDS})
        )
    except DAMAGE as error:
        raise BadInput(f"{path} is not a whole run record: {format_error(error)}") from error


def append_steps(folder: Path, rows: Iterable[StepRow] = ()) -> None:
    """With the columns that the file has, which an earlier version may have begun."""
    with (folder / STEPS).open("a+", newline="", encoding="utf-8") as file:
        file.seek(0)
        columns = next(csv.reader([file.readline()]))
        file.seek(0, os.SEEK_END)
        writer = csv.DictWriter(file, columns or StepRow._fields, extrasaction="ignore", lineterminator="\n")
        if not columns:
            writer.writeheader()
        writer.writerows(row._asdict() for row in rows)


class BadSteps(BadInput, ValueError):
    """A steps.csv that was changed by hand or by a spreadsheet, so that its figures cannot be trusted."""

    def __init__(self, folder: Path, cause: str, fix: str = "Restore the file") -> None:
        super().__init__(f"{folder / STEPS} cannot be read: {cause}. {fix}.")
        self.strerror = cause  # without the path, as an OSError has it


_HEADER = re.compile(r'[ "]*(?:step[ "]*([,;\t])|.*([,;\t])[ "]*step[ "]*(?:\2|$))', re.IGNORECASE)
_IN_EVERY_VERSION = ("step", "epoch", "loss", "lr", "seconds", "samples", "timed", "checked")
_WHOLE = r"([0-9]+)(?:[.,]00?)?"  # three zeros may be a thousand
_NUMBER = r"-?(?:(?:[0-9]+(?:[.,][0-9]+)?|[.,][0-9]+)(?:[eE][-+]?[0-9]+)?|(?i:inf|nan))"
# A cell of each column, with its plain form as the one group. pandas saves a diverged run's nan as nothing.
_COLUMNS = {
    name: _WHOLE if kind is int else f"({_NUMBER})" if kind is float else f"({_NUMBER}|)"
    for name, kind in (get_type_hints(StepRow) | dict.fromkeys(("loss", "lr"), float | None)).items()
}


def keep_steps(folder: Path, count: int) -> None:
    """Cut off the rows after the first `count`, which a resumed run will write again."""
    rows = list(itertools.islice(_step_rows(folder), count + 1)) if count else []
    if count and len(rows) <= count:
        fix = f"Restore it, or delete {CHECKPOINT} to start from step 0"
        raise BadSteps(folder, f"it lacks some of the {count} steps before the checkpoint", fix)
    # In place, since the file is the folder's lock. Unless it was edited, these are the bytes that it has.
    with (folder / STEPS).open("r+", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
        file.truncate()


def steps_text(folder: Path) -> io.StringIO:
    """As `append_steps` wrote it, however it has been saved since."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(_step_rows(folder))
    text.seek(0)
    return text


def read_steps(folder: Path) -> pd.DataFrame:
    return pd.read_csv(steps_text(folder), converters=dict.fromkeys(("loss", "lr", "seconds"), _number))


def _step_rows(folder: Path) -> Iterator[list[str]]:
    """The header, and then each step's cells. Columns that the user has added stay as they are."""
    lines = _filled_lines(folder)
    names = [n if (plain := n.lower().replace(" ", "_")) not in _COLUMNS else plain for n in next(lines)[1]]
    for name in _COLUMNS:
        if names.count(name) > 1 or (name in _IN_EVERY_VERSION and name not in names):
            raise BadSteps(folder, f"its header must name the column {name} once")
    yield [name for name in names if name]
    known, marks = [n for n, name in enumerate(names) if name in _COLUMNS], set[str]()
    whole_row = re.compile(";".join(_COLUMNS[names[n]] for n in known))  # far quicker than cell by cell
    for step, (line, cells, has_end) in enumerate(lines):
        if any(cells[len(names) :]) or (has_end and len(cells) <= known[-1]):
            raise BadSteps(folder, f"line {line} has {len(cells)} cells, and the header {len(names)}")
        cells += [""] * (len(names) - len(cells))
        if not (match := whole_row.fullmatch(text := ";".join([cells[n] for n in known]))):
            n = next(n for n in known if not re.fullmatch(_COLUMNS[names[n]], cells[n]))
            if not has_end and not any(cells[n + 1 :]):
                return  # a writer that was killed has left part of a line
            raise BadSteps(folder, f"line {line} has {names[n]}={cells[n][:40]!r}, not a plain number")
        marks |= {mark for mark in ".," if mark in text}
        if len(marks) > 1:
            raise BadSteps(folder, f"up to line {line} its numbers mix . and , so one may mark thousands")
        for n, number in zip(known, match.groups(), strict=True):
            cells[n] = number.replace(",", ".")
        if (found := cells[names.index("step")]) != str(step):
            raise BadSteps(folder, f"line {line} has step {found}, not {step}: rows were moved or removed")
        yield list(itertools.compress(cells, names))


def _filled_lines(folder: Path) -> Iterator[tuple[int, list[str], bool]]:
    """From the header on: each line's number, its cells, and whether it has its end."""
    content = (folder / STEPS).read_bytes()
    if not content:  # the disk was full from the start
        yield 1, list(StepRow._fields), True
        return
    lines = io.StringIO(content.decode(json.detect_encoding(content), "replace"), newline=None).readlines()
    headers = ((n, found[1] or found[2]) for n, line in enumerate(lines) if (found := _HEADER.match(line)))
    if not (header := next(headers, None)):
        raise BadSteps(folder, "no line names its columns between commas, semicolons or tabs")
    titles, reader = header[0], csv.reader(lines[header[0] :], delimiter=header[1], skipinitialspace=True)
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                line = titles + reader.line_num
                yield line, cells, lines[line - 1].endswith("\n")
    except csv.Error as error:
        raise BadSteps(folder, f"line {titles + reader.line_num} is not CSV: {error}") from error


def _number(text: str) -> float:
    """To the last bit, which pandas's own parser is not in every version."""
    try:
        return float(text)
    except ValueError:
        return math.nan
