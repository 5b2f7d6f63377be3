"""Reads a CSV table of numbers, however a person, a program or a spreadsheet has saved it.

Such a file may have titles above its header, semicolons or tabs between its cells, and decimal commas. Where
a cell could mean two numbers, as 1,000 can, it is refused with its line, and never guessed at.
"""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from bench.errors import BadInput, listed

_MAY_MARK_THOUSANDS = re.compile(r"[1-9]\d{0,2}[,.]\d{3}")
_DECIMAL = re.compile(r"\+?\d*(?P<mark>[,.])\d*(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Sheet:
    """The text of a CSV file from its header on."""

    text: str
    separator: str
    lines_above: int  # the titles before the header, which count in the line numbers of messages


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


def find_sheet(text: str, column: str) -> Sheet | None:
    """Return the table that begins at the first line with a cell that names `column`, if there is one."""
    cell = rf'[ "]*{column.replace("_", "[_ ]")}[ "]*'
    header = re.search(rf"^(?:{cell}[,;\t].*|.*[,;\t]{cell}(?:[,;\t].*)?)$", text, re.I | re.M)
    if header is None:
        return None
    return Sheet(
        text[header.start() :], max(",;\t", key=header[0].count), text.count("\n", 0, header.start())
    )


def has_column(text: str, column: str) -> bool:
    return find_sheet(text, column) is not None


def read_lines(text: str, named: str, columns: Sequence[str]) -> list[Line]:
    """Return the rows of a table with these columns, and perhaps others. Messages call the file `named`."""
    wanted = f"Its first line must name the columns {listed(columns)}."
    sheet = find_sheet(text, columns[0])
    if sheet is None:
        raise BadInput(f"{named} has no column {columns[0]}. {wanted}")
    reader = csv.reader(io.StringIO(sheet.text), delimiter=sheet.separator, skipinitialspace=True)
    try:
        names = [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in next(reader)]
        rows = {f"{named}, line {sheet.lines_above + reader.line_num}": [*map(str.strip, r)] for r in reader}
    except csv.Error as error:
        raise BadInput(f"{named} cannot be read: {error}. Save it again as a CSV.") from error
    for column in columns:
        if names.count(column) != 1:
            raise BadInput(f"{named} has {names.count(column)} columns called {column}. {wanted}")
    rows = _without_comments(rows, starts_with_a_number=names[0] in columns)
    if not rows:
        raise BadInput(f"{named} has no rows. Add some below its first line.")
    for place, row in rows.items():
        if any(row[len(names) :]):
            raise BadInput(f"{place} has more cells than the header. Use . as the decimal mark.")
    by_name = {place: dict(zip(names, row, strict=False)) for place, row in rows.items()}
    numbers = [cells.get(column, "") for cells in by_name.values() for column in columns]
    has_decimal_commas = _has_decimal_commas(numbers, sheet.separator)
    return [Line(place, cells, has_decimal_commas) for place, cells in by_name.items()]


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
