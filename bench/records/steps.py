"""steps.csv, which the launcher appends to, and which is read back however a spreadsheet has saved it since.

Reading first finds the header and the rows that are whole. pandas then parses those, and last the columns'
types and the steps' numbers are checked, so that a figure is either exact or refused with its line.
"""

import csv
import io
import itertools
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_type_hints

from bench.errors import BadInput
from bench.records.files import CHECKPOINT, STEPS, find_table, read_text
from bench.records.schema import StepRow

if TYPE_CHECKING:
    import pandas as pd

_EMPTY_ROW = re.compile(r'(?:[ ,;\t]|"")*')
_WHOLE = re.compile(r"([0-9]{1,18})(?:[.,]00?)? *")  # three zeros may be a thousand
_NUMBER = r"[-+]?(?:(?:\d+{0}?\d*|{0}\d+)(?:[eE][-+]?\d+)?|inf) *"  # with the decimal mark to fill in
_TYPES: dict[Any, type] = get_type_hints(StepRow)
_REQUIRED = ("step", "epoch", "loss", "lr", "seconds", "samples", "timed", "checked")
# pandas saves a diverged run's nan as an empty cell.
_NEVER_EMPTY = _TYPES.keys() - {"loss", "lr", "noise_scale"}


class BadSteps(BadInput, ValueError):
    """A steps.csv that was changed by hand or by a spreadsheet, so that its figures cannot be trusted."""

    def __init__(self, folder: Path, cause: str, fix: str = "Restore the file") -> None:
        super().__init__(f"{folder / STEPS} cannot be read: {cause}. {fix}.")
        self.strerror = cause  # without the path, as an OSError has it


def append_steps(folder: Path, rows: Iterable[StepRow] = ()) -> None:
    """Append rows, with the columns of the file's header, which an earlier version may have begun."""
    with (folder / STEPS).open("a+", newline="", encoding="utf-8") as file:
        file.seek(0)
        columns = next(csv.reader([file.readline()]))
        file.seek(0, os.SEEK_END)
        writer = csv.DictWriter(file, columns or StepRow._fields, extrasaction="ignore", lineterminator="\n")
        if not columns:
            writer.writeheader()
        writer.writerows(row._asdict() for row in rows)


def truncate_steps(folder: Path, count: int) -> None:
    """Cut off the rows after the first `count`, which a resumed run will write again."""
    text = ""
    if count:
        steps = read_steps(folder, count, added_columns=str)
        if len(steps) < count:
            fix = f"Restore it, or delete {CHECKPOINT} to start from step 0"
            raise BadSteps(folder, f"it lacks some of the {count} steps before the checkpoint", fix)
        text = steps.to_csv(index=False)
    # In place, since the file is the folder's lock. Unless it was edited, these are the bytes that it has.
    with (folder / STEPS).open("r+", newline="", encoding="utf-8") as file:
        file.write(text)
        file.truncate()


def read_steps(folder: Path, limit: int | None = None, added_columns: type | None = None) -> "pd.DataFrame":
    """Return the first `limit` rows. A user's own column gets the type `added_columns`, or pandas' guess."""
    import pandas as pd  # only here, since every process of a script that is checked imports this package

    # From 3.1 on, pandas is exact by itself, and warns of this argument.
    to_the_last_bit: dict[str, Any] = {"float_precision": "round_trip"} if pd.__version__ < "3.1" else {}
    try:
        separator, names, lines = _split(read_text(folder / STEPS) or ",".join(_TYPES), limit)
        if not lines:
            return pd.DataFrame(columns=list(filter(None, names)))
        first_row = zip(names, _cells(next(iter(lines.values())), separator), strict=False)
        decimal = "," if any("," in cell for name, cell in first_row if name in _TYPES) else "."
        steps: pd.DataFrame = pd.read_csv(
            io.StringIO("\n".join(lines.values()).replace("\0", "?")),  # pandas would end a cell at a NUL
            sep=separator,
            decimal=decimal,
            names=[name or index for index, name in enumerate(names)],
            usecols=list(filter(None, names)),
            converters={name: _whole_number for name in names if _TYPES.get(name) is int},
            dtype={name: added_columns for name in names if added_columns and name and name not in _TYPES},
            na_values={name: ["nan"] if name in _NEVER_EMPTY else ["nan", "NaN", ""] for name in names},
            keep_default_na=False,
            skipinitialspace=True,
            low_memory=False,
            **to_the_last_bit,
        )
        _check(steps, list(lines), decimal)
    except (ValueError, csv.Error) as error:
        raise BadSteps(folder, str(error).strip()) from error
    return steps


def _split(text: str, limit: int | None) -> tuple[str, list[str], dict[int, str]]:
    """Return the separator, the columns' names, and the first `limit` rows by their line numbers."""
    table, separator, titles = find_table(text, "step")
    first, *rows = table.split("\n")
    names = _column_names(_cells(first, separator))
    last = max(index for index, name in enumerate(names) if name in _NEVER_EMPTY)
    if rows and not re.search(r"\d *$", "".join(_cells(rows[-1], separator)[last : last + 1])):
        rows.pop()  # nothing follows the last line's end, or a writer that was killed has left part of a line
    filled = (pair for pair in enumerate(rows, titles + 2) if not _EMPTY_ROW.fullmatch(pair[1]))
    lines = dict(itertools.islice(filled, limit))
    for number, line in lines.items():
        cells = _cells(line, separator) if line.count(separator) >= len(names) else []  # counting is quicker
        if any(cells[len(names) :]):
            raise ValueError(f"line {number} has {len(cells)} cells, and the header {len(names)}")
    return separator, names, lines


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _column_names(header: list[str]) -> list[str]:
    """Return the header's names, with ours in their plain form, such as `noise_scale` for `Noise Scale`."""
    names = []
    for cell in header:
        plain = cell.strip().lower().replace(" ", "_")
        names.append(plain if plain in _TYPES else cell.strip())
    while not names[-1]:
        names.pop()
    for name in filter(None, (*_REQUIRED, *names)):
        if names.count(name) != 1:
            raise ValueError(f"its header must name the column {name} once")
    return names


@lru_cache
def _whole_number(cell: str) -> int | str:
    """Return the number in a cell such as 7 or 7,00, or else the cell, for `_check` to refuse."""
    match = _WHOLE.fullmatch(cell)
    return int(match[1]) if match else cell


def _check(steps: "pd.DataFrame", line_numbers: list[int], decimal: str) -> None:
    """Refuse a cell that is no number, whose column pandas has left as text, and steps out of order."""
    for name, dtype in steps.dtypes.items():
        if name not in _TYPES or dtype.kind in "if":
            continue
        pattern = _WHOLE if _TYPES[name] is int else _NUMBER.format(re.escape(decimal))
        cells = steps[name].dropna().astype(str)
        row = cells.index[int(cells.str.fullmatch(pattern).argmin())]
        cause = f"line {line_numbers[row]} has {name}={cells[row][:40]!r}, not a plain number"
        if re.search(r"\d\.\d" if decimal == "," else r"\d,\d", cells[row]):
            cause += ": the file mixes . and , so one may mark thousands"
        raise ValueError(cause)
    for row, (line, step) in enumerate(zip(line_numbers, steps["step"].tolist(), strict=False)):
        if step != row:
            raise ValueError(f"line {line} has step {step}, not {row}: rows were moved or removed")
