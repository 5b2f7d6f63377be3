"""The one kind of table: raw values, and how each column is printed. `formats.py` renders it."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, SupportsFloat

import pandas as pd

from bench.report.statistics import Estimate

Row = Mapping[str, Any]
Format = str | Callable[[Any], str]  # a format spec, or a function from a value to its text
MISSING = "-"
CELL_CACHE_SIZE = 2**16  # most of a large table's cells are repeats


class Table:
    """A cell is text, a number, an estimate or None. Text is printed as it is, whatever the format."""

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
        kept = [column for column in self.columns if any(value is not None for value in self[column])]
        return Table(self.rows, self.formats, kept)

    def split_by(self, column: str) -> dict[Any, "Table"]:
        """A table for each of the column's values, without that column."""
        groups: dict[Any, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(row[column], []).append(row)
        others = [name for name in self.columns if name != column]
        return {value: Table(rows, self.formats, others) for value, rows in groups.items()}

    @cached_property
    def numeric_columns(self) -> set[str]:
        """Those with a format spec, or with nothing but numbers."""
        return {
            name
            for name in self.columns
            if isinstance(self.formats.get(name), str)
            or all(value is None or hasattr(value, "__float__") for value in self[name])
        }

    @cached_property
    def text(self) -> pd.DataFrame:
        """As people read it."""
        formats = {name: self.formats.get(name, "") for name in self.columns}
        return pd.DataFrame({name: [_text(v, how) for v in self[name]] for name, how in formats.items()})

    @cached_property
    def raw(self) -> pd.DataFrame:
        """As programs read it: an estimate is three columns."""
        columns = {}
        for name in self.columns:
            columns[name] = values = self[name]
            if any(isinstance(value, Estimate) for value in values):
                columns[name] = [value and value.median for value in values]
                columns[f"{name} low"] = [v.low if v and v.confidence else None for v in values]
                columns[f"{name} high"] = [v.high if v and v.confidence else None for v in values]
        return pd.DataFrame(columns, dtype=object)


def _text(value: Any, how: Format) -> str:
    if value is None:
        return MISSING
    if isinstance(value, str):
        return one_line(value)
    return format(value, how) if isinstance(how, str) else how(value)


@lru_cache(CELL_CACHE_SIZE)
def one_line(text: str) -> str:
    """Without control characters, those that turn the writing's direction, or bytes that were no UTF-8."""
    return re.sub("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]", " ", text)


def format_speed(speed: SupportsFloat) -> str:
    """Whole numbers, but never fewer than three digits."""
    return format(speed, f",.{max(0, 2 - math.floor(math.log10(speed)))}f")
