"""The three CSV files of `predict`: the job sizes to predict, measured step times, and the predictions.

Users write the first two. `predict` writes the third, and `report` reads it back to draw it.
Where a cell could mean two numbers, as 1,000 can, it is refused with its line, and never guessed at.
"""

import csv
import io
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from bench.errors import BadInput, listed
from bench.records.files import find_table

FORMAT_VERSION = 1
LAYOUT_COLUMNS = ("nodes", "ranks", "batch_size")
UNNAMED = "as measured"
_MOST_RANKS = 2**20
_MAY_MARK_THOUSANDS = re.compile(r"[1-9]\d{0,2}[,.]\d{3}")
_DECIMAL = re.compile(r"\+?\d*(?P<mark>[,.])\d*(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Line:
    """One row of a table, whose cells are still text."""

    place: str  # the file and the line, for messages
    cells: dict[str, str]  # by the column's name, in lower case and with underscores
    has_decimal_commas: bool

    def number(self, column: str) -> float:
        """Return a cell's number, which must be above zero."""
        text = self.cells.get(column, "")
        thousands_mark = "." if self.has_decimal_commas else ","
        if thousands_mark in text:
            raise BadInput(f"{self.place} has {column}={text}, which may mark thousands. Save plain numbers.")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not 0 < value < 1e15:
            raise BadInput(f"{self.place} has {column}={text[:40]!r}. Write a number above 0, with no unit.")
        return value

    def count(self, column: str) -> int:
        """Return a cell's number, which must be whole and above zero."""
        value = self.number(column)
        if not value.is_integer():
            raise BadInput(f"{self.place} has {column}={self.cells[column]}. Write a whole number.")
        return int(value)


@dataclass(frozen=True, order=True)
class JobSize:
    """The size of a job, which is all that a step's time is predicted from."""

    nodes: int
    ranks: int  # on all of them
    batch_size: int  # of one rank

    @property
    def ranks_per_node(self) -> int:
        """The number of ranks on the fullest node."""
        return -(-self.ranks // self.nodes)

    @classmethod
    def of(cls, line: Line) -> Self:
        layout = cls(*map(line.count, LAYOUT_COLUMNS))
        if not layout.nodes <= layout.ranks <= _MOST_RANKS:
            raise BadInput(
                f"{line.place} has {layout.ranks} ranks on {layout.nodes} nodes. Under ranks, count those of "
                f"all nodes together, up to {_MOST_RANKS:,}."
            )
        return layout


@dataclass(frozen=True)
class Measurement:
    """The measured time of a step, at one size of the job."""

    layout: JobSize
    seconds: float
    variant: str = UNNAMED  # the backend


@dataclass(frozen=True, kw_only=True)
class PredictedRow:
    """One prediction. The fields are the columns of the file that `predict out=` writes."""

    nodes: int
    variant: str
    bucket_mb: float | None = None
    server_hosts: int = 0
    step_ms: float
    samples_per_second: float
    efficiency: float
    origin: str = "predicted"
    extrapolated: bool
    step_ms_low: float
    step_ms_high: float
    ranks: int
    batch_size: int
    accumulate: int = 1
    link: str | None = None
    model: str | None = None
    held_mb: float | None = None
    advised: bool = False
    format_version: int = FORMAT_VERSION

    @property
    def layout(self) -> JobSize:
        return JobSize(self.nodes, self.ranks, self.batch_size)


def read_lines(text: str, named: str, columns: Sequence[str]) -> list[Line]:
    """Return the rows of a table with these columns, and perhaps others. Messages call the file `named`."""
    wanted = f"Give a CSV file with rows below a line that names {listed(columns)}, each once."
    try:
        table, separator, titles = find_table(text, columns[0])
        reader = csv.reader(io.StringIO(table), delimiter=separator, skipinitialspace=True)
        names = [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in next(reader)]
        rows = {f"{named}, line {titles + reader.line_num}": list(map(str.strip, row)) for row in reader}
    except (ValueError, csv.Error) as error:
        raise BadInput(f"{named} cannot be read: {error}. {wanted}") from error
    for column in columns:
        if names.count(column) != 1:
            raise BadInput(f"{named} has {names.count(column)} columns called {column}. {wanted}")
    tables = {}
    for place, row in _without_comments(rows, starts_with_a_number=names[0] in columns).items():
        if any(row[len(names) :]):
            raise BadInput(f"{place} has more cells than the header. Use . as the decimal mark.")
        tables[place] = dict(zip(names, row, strict=False))
    if not tables:
        raise BadInput(f"{named} has no rows. {wanted}")
    numbers = [cells.get(column, "") for cells in tables.values() for column in columns]
    has_decimal_commas = _has_decimal_commas(numbers, separator)
    return [Line(place, cells, has_decimal_commas) for place, cells in tables.items()]


def _without_comments(rows: dict[str, list[str]], starts_with_a_number: bool) -> dict[str, list[str]]:
    """Drop the empty rows and the comments, and refuse a row that may or may not be a comment."""
    rows = {place: r for place, r in rows.items() if any(r) and not _is_comment(r, starts_with_a_number)}
    # In a column of labels, #3 may be a label or a row that was struck out, unless every row has one.
    marked = [place for place, row in rows.items() if row[0].startswith("#")]
    if not starts_with_a_number and 0 < len(marked) < len(rows):
        raise BadInput(
            f"{marked[0]} starts with {rows[marked[0]][0][:40]!r}, which may or may not be a "
            "comment. Remove the #, or put a space after it to leave the row out."
        )
    return rows


def _is_comment(row: Sequence[str], starts_with_a_number: bool) -> bool:
    """Tell a comment from a row whose first cell is a spreadsheet's error, such as #REF!, or a label."""
    if not row[0].startswith("#"):
        return False
    if re.match(r"#+\s|#$", row[0]) or (starts_with_a_number and re.match(r"#+\d", row[0])):
        return True
    return not any(re.fullmatch(r"[\d.,]+|#\S+", cell) for cell in row[1:])


def _has_decimal_commas(cells: Sequence[str], separator: str) -> bool:
    """Decide by the cells whose mark cannot be one of thousands, or else by the separator."""
    decimals = (_DECIMAL.fullmatch(cell) for cell in cells if not _MAY_MARK_THOUSANDS.fullmatch(cell))
    marks = {decimal["mark"] for decimal in decimals if decimal}
    # Semicolons come from the countries that write decimal commas.
    return "," in marks if marks else separator == ";"


def read_measurements(text: str, named: str) -> list[Measurement]:
    """Return the step times in a table, and refuse one that mixes models, links or predictions in."""
    lines = read_lines(text, named, (*LAYOUT_COLUMNS, "step_ms"))
    names_backends = any(line.cells.get("backend") for line in lines)
    measurements = []
    for line in lines:
        if "predicted" in line.cells.get("origin", "").lower():
            raise BadInput(f"{line.place} is a prediction. Give measured step times.")
        layout, backend = JobSize.of(line), line.cells.get("backend", "")
        measurements.append(Measurement(layout, line.number("step_ms") / 1000, backend or UNNAMED))
        if names_backends and layout.ranks > 1 and backend[:1] in ("", "#"):
            raise BadInput(f"{line.place} has backend={backend[:40]!r}. Name one in every row, or in none.")
    linked = [line for line in lines if line.count("nodes") > 1]  # one node uses no link
    for column, among in (("model", lines), ("link", linked)):
        names = {plain_name(line.cells.get(column, "")) for line in among}
        if len(names) > 1:
            raise BadInput(f"{named} has {len(names)} names under {column}. Give the steps of one {column}.")
    return measurements


def plain_name(name: str) -> str:
    """Return what the spellings of one name have in common, such as DDP-FP16 and ddp_fp16."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).casefold()).strip(".\0")


def read_predictions(text: str, named: str) -> list[PredictedRow]:
    """Return the rows of a file that `predict` wrote, with those columns that `report` draws."""
    figures = ("step_ms", "step_ms_low", "step_ms_high", "samples_per_second", "efficiency")
    lines = read_lines(text, named, (*LAYOUT_COLUMNS, *figures, "variant", "accumulate", "format_version"))
    version = lines[0].count("format_version")
    if version > FORMAT_VERSION:
        raise BadInput(f"{named} has format {version}, from a newer Lockstep. Upgrade to read it.")
    return [
        PredictedRow(
            **vars(JobSize.of(line)),
            **dict[str, Any]((figure, line.number(figure)) for figure in figures),
            variant=line.cells.get("variant", ""),
            extrapolated=line.cells.get("extrapolated", "").lower() != "false",
            advised=line.cells.get("advised", "").lower() == "true",
            bucket_mb=line.number("bucket_mb") if line.cells.get("bucket_mb") else None,
            accumulate=line.count("accumulate"),
            link=line.cells.get("link") or None,
            model=line.cells.get("model") or None,
        )
        for line in lines
    ]
