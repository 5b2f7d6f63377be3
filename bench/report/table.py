"""The one kind of table, and its forms: for the terminal, and as Markdown, CSV and JSON.

A `Table` holds raw values and says how each column is printed. People get `text`, and programs get `raw`.
A cell may hold whatever a user typed, so every form escapes it: the user's text stays text.
"""

import csv
import json
import math
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, SupportsFloat

import pandas as pd
import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from bench.report.statistics import Estimate

Row = Mapping[str, Any]
Format = str | Callable[[Any], str]  # a format spec, or a function from a value to its text
MISSING = "-"
CELLS_CACHED = 2**16  # most of a large table's cells are repeats
# Where a spreadsheet would see a formula: many split a line at semicolons too.
_FORMULA = r"""(?=[\s"]*[-=+@])"""


class Table:
    """Rows of cells by column. A cell is text, a number, an estimate or None. Formats leave text as it is."""

    def __init__(
        self, rows: Iterable[Row], formats: Mapping[str, Format] | None = None, columns: Sequence[str] = ()
    ) -> None:
        self.rows = list(rows)
        self.formats = formats or {}
        self.columns = list(columns or dict.fromkeys(column for row in self.rows for column in row))

    def __getitem__(self, column: str) -> list[Any]:
        return [row.get(column) for row in self.rows]

    def without(self, *columns: str) -> "Table":
        return Table(self.rows, self.formats, [column for column in self.columns if column not in columns])

    def without_empty_columns(self) -> "Table":
        return self.without(*(name for name in self.columns if all(cell is None for cell in self[name])))

    def split_by(self, column: str) -> dict[Any, "Table"]:
        """Return a table for each of the column's values, without that column."""
        groups: dict[Any, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row[column], []).append(row)
        others = self.without(column).columns
        return {value: Table(rows, self.formats, others) for value, rows in groups.items()}

    @cached_property
    def numeric_columns(self) -> set[str]:
        """Return the columns that have a format spec, or nothing but numbers."""
        return {
            name
            for name in self.columns
            if isinstance(self.formats.get(name), str)
            or all(value is None or hasattr(value, "__float__") for value in self[name])
        }

    @cached_property
    def text(self) -> pd.DataFrame:
        """Return the cells as people read them."""
        formats = {name: self.formats.get(name, "") for name in self.columns}
        return pd.DataFrame({name: [_text(v, how) for v in self[name]] for name, how in formats.items()})

    @cached_property
    def raw(self) -> pd.DataFrame:
        """Return the cells as programs read them, unrounded. An estimate is three columns."""
        columns = {}
        for name in self.columns:
            columns[name] = values = self[name]
            if any(isinstance(value, Estimate) for value in values):
                columns[name] = [value and value.median for value in values]
                columns[f"{name} low"] = [v.low if v and v.confidence else None for v in values]
                columns[f"{name} high"] = [v.high if v and v.confidence else None for v in values]
        return pd.DataFrame(columns, dtype=object)


class Hyperlink(NamedTuple):
    """A cell that Markdown shows as a link, and any other form as its text."""

    text: str
    target: str

    def __str__(self) -> str:
        return self.text


def _text(value: Any, how: Format) -> str:
    if value is None:
        return MISSING
    if isinstance(value, str):
        return one_line(value)
    return format(value, how) if isinstance(how, str) else how(value)


@lru_cache(CELLS_CACHED)
def one_line(text: str) -> str:
    """Blank out control characters, those that turn the writing's direction, and bytes that were no UTF-8."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", " ", text)


def format_speed(speed: SupportsFloat) -> str:
    """Round to a whole number, but never to fewer than three digits."""
    return format(speed, f",.{max(0, 2 - math.floor(math.log10(speed)))}f")


def format_mb(megabytes: float) -> str:
    return f"{megabytes:,.0f}" if megabytes >= 100 else f"{megabytes:.3g}"


def format_share(share: float) -> str:
    """Format a share as a percentage of three digits, or a whole one."""
    return f"{format_mb(100 * share)}%"


def print_table(table: Table) -> None:
    grid = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for name in table.columns:
        grid.add_column(Text(name), justify="right" if name in table.numeric_columns else "left")
    for row in table.text.to_numpy():
        grid.add_row(*map(Text, row))
    # Wider than any terminal: a line that wraps is better than a figure that is cut.
    Console(file=sys.stdout, width=10_000).print("", grid, "")


def to_markdown(table: Table) -> str:
    def cell(value: object, text: str) -> str:
        text = escape_markdown(text)
        return f"[{text}]({value.target})" if isinstance(value, Hyperlink) else text

    columns = [map(cell, table[name], table.text[name]) for name in table.columns]
    rule = ["--:" if name in table.numeric_columns else "---" for name in table.columns]
    lines = [map(escape_markdown, table.columns), rule, *zip(*columns, strict=True)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


@lru_cache(CELLS_CACHED)
def escape_markdown(text: str) -> str:
    # Brackets make a link only before a parenthesis, and an underscore within a word is no emphasis.
    special = r"[\\`*<>|~$&@]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[]|:(?=//)|(?<=www)\."
    return re.sub(special, r"\\\g<0>", one_line(text))


def to_json(table: Table) -> str:
    """Return the raw values. JSON has no infinity, so an interval's open end is null."""
    rows = table.raw.to_dict("records")
    finite = ({name: None if cell == math.inf else cell for name, cell in row.items()} for row in rows)
    return "[\n" + ",\n".join(map(json.dumps, finite)) + "\n]\n"


def to_csv(table: Table, formatted: bool = False) -> str:
    """Return the raw values, or with `formatted` the figures as they are printed."""
    frame = (table.text if formatted else table.raw).astype(object)
    for name in table.columns:
        cells = zip(table[name], frame[name], strict=True)
        escaped = [_escape_csv(value, name) if isinstance(value, str) else cell for value, cell in cells]
        frame[name] = pd.Series(escaped, dtype=object)
    return frame.to_csv(index=False, lineterminator="\n")


@lru_cache(CELLS_CACHED)
def _escape_csv(text: str, column: str) -> str:
    """Add the apostrophes that keep a spreadsheet from taking text for a formula, or a label for a number."""
    escaped = re.sub(f"(?<=;){_FORMULA}", "'", one_line(text))
    if text.lstrip().startswith(tuple("=+-@")) or (
        column in ("label", "arm", "method") and not text[:1].isalpha()
    ):
        return f"'{escaped}"
    return escaped


def from_csv(text: str) -> Table:
    """Read what `to_csv` wrote, with every cell as text."""
    header, *lines = filter(None, csv.reader(text.splitlines()))
    rows = ([re.sub(f"(?<![^;])'{_FORMULA}", "", cell) for cell in line] for line in lines)
    return Table((dict(zip(header, row, strict=True)) for row in rows), columns=header)
