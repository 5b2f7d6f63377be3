"""A table of numbers that a person, a program or a spreadsheet has saved."""

import csv
import io
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench.errors import BadInput, listed
from bench.records.files import read_text

_MOST_BYTES = 2**22
_MAY_MARK_THOUSANDS = re.compile(r"[1-9]\d{0,2}[,.]\d{3}")
_DECIMAL = re.compile(r"\+?\d*(?P<mark>[,.])\d*(?:[eE][-+]?\d+)?")


@dataclass(frozen=True)
class Line:
    place: str  # for messages
    cells: dict[str, str]  # by the column's name, in lower case and with underscores
    has_decimal_commas: bool

    def number(self, column: str) -> float:
        """Above zero."""
        text = self.cells.get(column, "")
        if "." in text if self.has_decimal_commas else "," in text:
            raise BadInput(f"{self.place} has {column}={text}, which may mark thousands. Save plain numbers.")
        try:
            value = float(text.replace(",", "."))
        except ValueError:
            value = math.nan
        if not 0 < value < 1e15:
            raise BadInput(f"{self.place} has {column}={text[:40]!r}. Write a number above 0, with no unit.")
        return value

    def count(self, column: str) -> int:
        if not (value := self.number(column)).is_integer():
            raise BadInput(f"{self.place} has {column}={self.cells[column]}. Write a whole number.")
        return int(value)


def text_of(path: Path, named: str) -> str:
    """`named` is how the user gave the file."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise BadInput(f"{named} is larger than {_MOST_BYTES >> 20} MiB. Keep only the rows that matter.")
        return read_text(path)
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BadInput(f"{named} cannot be read: {reason}. Give a text file, such as a CSV.") from error


def has_column(text: str, column: str) -> bool:
    return bool(_header(text, column))


def read_lines(text: str, named: str, columns: Sequence[str]) -> list[Line]:
    """The rows below the line that names the first of `columns`. Other columns may be there too."""
    wanted = f"Its first line must name the columns {listed(columns)}."
    if not (header := _header(text, columns[0])):
        raise BadInput(f"{named} has no column {columns[0]}. {wanted}")
    separator, before = max(",;\t", key=header[0].count), text.count("\n", 0, header.start())
    reader = csv.reader(io.StringIO(text[header.start() :]), delimiter=separator, skipinitialspace=True)
    try:
        names = [re.sub(r"\W+", "_", cell.lower()).strip("_") for cell in next(reader)]
        numbered = [(before + reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise BadInput(f"{named} cannot be read: {error}. Save it again as a CSV.") from error
    if wrong := [column for column in columns if names.count(column) != 1]:
        raise BadInput(f"{named} has {names.count(wrong[0])} columns called {wrong[0]}. {wanted}")
    rows = {number: row for number, row in numbered if any(row) and not _is_comment(row, names[0] in columns)}
    # In a column of labels, #3 may be a label or a row that was struck out, unless every row has one.
    marked = [number for number, row in rows.items() if row[0].startswith("#")]
    if names[0] not in columns and 0 < len(marked) < len(rows):
        raise BadInput(
            f"{named}, line {marked[0]} starts with {rows[marked[0]][0][:40]!r}, which may or may not be a "
            "comment. Remove the #, or put a space after it to leave the row out."
        )
    if not rows:
        raise BadInput(f"{named} has no rows. Add some below its first line.")
    for number, row in rows.items():
        if any(row[len(names) :]):
            raise BadInput(
                f"{named}, line {number} has more cells than the header. Use . as the decimal mark."
            )
    tables = {number: dict(zip(names, row, strict=False)) for number, row in rows.items()}
    cells = [row.get(column, "") for row in tables.values() for column in columns]
    decimals = (_DECIMAL.fullmatch(cell) for cell in cells if not _MAY_MARK_THOUSANDS.fullmatch(cell))
    marks = {decimal["mark"] for decimal in decimals if decimal}
    # Semicolons come from the countries that write decimal commas.
    has_decimal_commas = "." not in marks if separator == ";" and "," not in marks else "," in marks
    return [Line(f"{named}, line {number}", cells, has_decimal_commas) for number, cells in tables.items()]


def _is_comment(row: Sequence[str], starts_with_a_number: bool) -> bool:
    """Tell a comment from a row whose first cell is a spreadsheet's error, such as #REF!, or a label."""
    if not row[0].startswith("#"):
        return False
    if re.match(r"#+\s|#$", row[0]) or (starts_with_a_number and re.match(r"#+\d", row[0])):
        return True
    return not any(re.fullmatch(r"[\d.,]+|#\S+", cell) for cell in row[1:])


def _header(text: str, column: str) -> re.Match[str] | None:
    cell = rf'[ "]*{column.replace("_", "[_ ]")}[ "]*'
    return re.search(rf"^(?:{cell}[,;\t].*|.*[,;\t]{cell}(?:[,;\t].*)?)$", text, re.IGNORECASE | re.MULTILINE)
