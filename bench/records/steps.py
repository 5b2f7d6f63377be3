"""steps.csv: appended by the launcher, and read back however a spreadsheet has saved it since."""

import csv
import io
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, get_type_hints

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from bench.errors import BadInput
from bench.records.files import CHECKPOINT, STEPS, read_text
from bench.records.schema import StepRow

Columns = dict[str, NDArray[Any]]

# The line with a cell that says `step`. The group that matches is its separator.
_HEADER = re.compile(r'^[ "]*(?:step[ "]*([,;\t])|.*([,;\t])[ "]*step[ "]*(?:\2|$))', re.I | re.M)
_TYPES = {name: int if hint is int else float for name, hint in get_type_hints(StepRow).items()}
_REQUIRED = ("step", "epoch", "loss", "lr", "seconds", "samples", "timed", "checked")
# pandas saves a diverged run's nan as an empty cell.
_MAY_BE_EMPTY = ("loss", "lr", "noise_scale")


class BadSteps(BadInput, ValueError):
    """A steps.csv that was changed by hand or by a spreadsheet, so that its figures cannot be trusted."""

    def __init__(self, folder: Path, cause: str, fix: str = "Restore the file") -> None:
        super().__init__(f"{folder / STEPS} cannot be read: {cause}. {fix}.")
        self.strerror = cause  # without the path, as an OSError has it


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


def keep_steps(folder: Path, count: int) -> None:
    """Cut off the rows after the first `count`, which a resumed run will write again."""
    columns = read_step_columns(folder, count) if count else {}
    if count and len(columns["step"]) < count:
        fix = f"Restore it, or delete {CHECKPOINT} to start from step 0"
        raise BadSteps(folder, f"it lacks some of the {count} steps before the checkpoint", fix)
    # In place, since the file is the folder's lock. Unless it was edited, these are the bytes that it has.
    with (folder / STEPS).open("r+", newline="", encoding="utf-8") as file:
        file.write(_as_csv(columns) if count else "")
        file.truncate()


def steps_text(folder: Path) -> io.StringIO:
    """As `append_steps` wrote it, however it has been saved since."""
    return io.StringIO(_as_csv(read_step_columns(folder)))


def read_steps(folder: Path) -> pd.DataFrame:
    steps = pd.DataFrame(read_step_columns(folder))
    for name in steps.columns.difference(list(_TYPES)):
        with suppress(ValueError):  # a column that the user has added may hold text
            steps[name] = pd.to_numeric(steps[name])
    return steps


def read_step_columns(folder: Path, limit: int | None = None) -> Columns:
    """The first `limit` rows. A column that the user has added stays text."""
    try:
        cells, lines = _cells(read_text(folder / STEPS) or ",".join(_TYPES), limit)
        columns = cells | _numbers(cells, lines)
    except ValueError as error:
        raise BadSteps(folder, str(error).strip()) from error
    if len(misplaced := np.flatnonzero(columns["step"] != np.arange(len(lines)))):
        row, step = misplaced[0], columns["step"][misplaced[0]]
        raise BadSteps(folder, f"line {lines[row]} has step {step}, not {row}: rows were moved or removed")
    return columns


def _cells(text: str, limit: int | None) -> tuple[Columns, NDArray[Any]]:
    """Each column as text, and each row's line number."""
    if not (header := _HEADER.search(text)):
        raise ValueError("no line names its columns between commas, semicolons or tabs")
    separator, table = header[1] or header[2], text[header.start() :]
    cells = pd.read_csv(
        io.StringIO(table.replace("\0", "?")),  # pandas would end a cell at a NUL
        sep=separator,
        names=range(1 + max(line.count(separator) for line in table.split("\n"))),
        dtype=object,
        na_filter=False,
        skip_blank_lines=False,
        skipinitialspace=True,
    ).to_numpy()
    names = _column_names(cells[0])
    is_filled = cells != ""
    rows = np.flatnonzero(is_filled.any(axis=1))[1:][:limit]
    last = max(index for name, index in names.items() if name in _TYPES and name not in _MAY_BE_EMPTY)
    if not table.endswith("\n") and not cells[-1, last].rstrip()[-1:].isdigit():
        rows = rows[rows < len(cells) - 1]  # a writer that was killed has left part of a line
    first_line, width = 1 + text.count("\n", 0, header.start()), 1 + max(names.values())
    if len(too_long := rows[is_filled[rows, width:].any(axis=1)]):
        count = 1 + np.flatnonzero(is_filled[too_long[0]])[-1]
        raise ValueError(f"line {first_line + too_long[0]} has {count} cells, and the header {width}")
    return {name: cells[rows, index] for name, index in names.items()}, first_line + rows


def _column_names(header: Iterable[str]) -> dict[str, int]:
    """Each with its position. `Noise Scale` is `noise_scale`."""
    names = []
    for cell in header:
        plain = cell.strip().lower().replace(" ", "_")
        names.append(plain if plain in _TYPES else cell.strip())
    for name in filter(None, (*_REQUIRED, *names)):
        if names.count(name) != 1:
            raise ValueError(f"its header must name the column {name} once")
    return {name: index for index, name in enumerate(names) if name}


def _numbers(cells: Columns, lines: NDArray[Any]) -> Columns:
    numbers, marks = {}, set[str]()
    for name in filter(_TYPES.__contains__, cells):
        text = "|".join(cells[name])
        try:
            numbers[name] = _parse(name, text).reshape(len(lines)) if len(lines) else np.empty(0)
        except (ValueError, OverflowError):
            line, cell = next(pair for pair in zip(lines, cells[name], strict=True) if _is_bad(name, pair[1]))
            raise ValueError(f"line {line} has {name}={cell[:40]!r}, not a plain number") from None
        marks |= {mark for mark in ".," if mark in text}
        if len(marks) > 1:
            raise ValueError(f"up to the column {name} its numbers mix . and , so one may mark thousands")
    return numbers


def _parse(name: str, text: str) -> NDArray[Any]:
    """Cells between bars. Python reads them to the last bit, which pandas does not in every version."""
    text = text.replace(",", ".")
    if _TYPES[name] is int:
        text = re.sub(r"\.00?(?!\d)", "", text)  # three zeros may be a thousand
    cells = text.split("|")
    return np.array([cell or "nan" for cell in cells] if name in _MAY_BE_EMPTY else cells, _TYPES[name])


def _is_bad(name: str, cell: str) -> bool:
    with suppress(ValueError, OverflowError):
        return len(_parse(name, cell)) != 1
    return True


def _as_csv(columns: Columns) -> str:
    values = {name: column.tolist() for name, column in columns.items()}
    if "noise_scale" in values:
        values["noise_scale"] = [None if np.isnan(value) else value for value in values["noise_scale"]]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([list(values), *zip(*values.values(), strict=True)])
    return text.getvalue()
