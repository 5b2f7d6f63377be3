"""`--json`: the one document that a command prints for programs, in place of its text for people.

No command knows whether it was asked for. Each prints its text as always, and hands what it found to `add`.
Under `--json`, standard output leads to standard error for the whole process and its children, and the
document goes to where standard output led before. Its shapes are those of the records and of `bench.load`.
"""

import dataclasses
import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import bench
from bench import records
from bench.errors import BadInput, format_error
from bench.records.benchmark import read_benchmarks
from bench.records.formats import Format, Json, as_json
from bench.records.privacy import without_secrets

FLAG = "--json"
INTERRUPTED = "It was interrupted."
_FORMAT = Format()
_FILES = {records.RECORD: "record", records.NETWORK: "record", records.CLAIMS: "claims"}

_parts: list[Callable[[], Json]] = []


def add(**fields: object) -> None:
    """Put fields into the document. A value may hold dataclasses, paths, tables and numpy's numbers."""
    _parts.append(lambda: fields)


def add_later(find: Callable[[], Json]) -> None:
    """Put in fields that take time to find, which is then spent only if the document is printed."""
    _parts.append(find)


def add_folder(folder: Path) -> None:
    """Put in all that the command will have left in its folder when it ends."""
    add(folder=folder)
    add_later(lambda: _stored_files(folder))
    add_later(lambda: rows_under(folder))


def rows_under(folder: Path) -> Json:
    """Return the rows of `bench.load`. A folder without a run or a check has none."""
    try:
        results = bench.load(folder)
    except BadInput:
        return {"runs": [], "checks": [], "unreadable": {}}
    # pandas makes floats of the whole numbers in a column that has a gap.
    tables = {"runs": results.runs, "checks": results.checks}
    rows = {name: table.convert_dtypes().reset_index().to_dict("records") for name, table in tables.items()}
    return rows | {"unreadable": results.unreadable}


def _stored_files(folder: Path) -> Json:
    found: Json = {}
    for name, field in _FILES.items():
        with suppress(*records.READ_ERRORS):  # most folders have only one, and a full disk may have left none
            found[field] = json.loads((folder / name).read_bytes())
    with suppress(BadInput, *records.READ_ERRORS):
        benchmarks = read_benchmarks(folder)
        found |= {"benchmarks": benchmarks} if benchmarks else {}
    return found


@contextmanager
def noting_errors() -> Iterator[None]:
    """Put any error that leaves the block into the document."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        add(error=INTERRUPTED if isinstance(error, KeyboardInterrupt) else format_error(error))
        raise


def begin() -> None:
    """Forget what an earlier command of this process has added."""
    _parts.clear()


def take_standard_output() -> TextIO:
    """Return a stream to where standard output leads, and lead that to standard error from now on.

    It is never led back, since the user's code may still print while Python exits.
    """
    sys.stdout.flush()
    taken = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    return taken


def collected() -> Json:
    """Return all the fields that were added."""
    return {name: value for part in _parts for name, value in part().items()}


def as_text(command: str, status: int, fields: Json) -> str:
    """Return the document, with its secrets masked, and with null for the numbers that JSON lacks."""
    head = {"lockstep": bench.__version__, "command": command, "exit_status": status, "error": None}
    plain = json.loads(json.dumps(head | fields, default=_plain), parse_constant=lambda _: None)
    return as_json(without_secrets(plain), _FORMAT).decode()


def _plain(value: Any) -> Any:
    """Return what JSON can hold of a value that it does not know."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if hasattr(value, "rows"):  # a Table, whose module imports pandas
        return [{str(column): row.get(column) for column in value.columns} for row in value.rows]
    if hasattr(value, "tolist"):  # numpy's
        return value.tolist()
    return str(value)
