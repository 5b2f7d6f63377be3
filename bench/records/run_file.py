"""run.json, the record of one run."""

import dataclasses
import math
from pathlib import Path

import msgspec

from bench.errors import BadInput, format_error
from bench.records.files import READ_ERRORS, RECORD
from bench.records.formats import read_json, write_json
from bench.records.privacy import secrets_in, without_secrets
from bench.records.schema import Record


def write_record(folder: Path, record: Record) -> None:
    fields = dataclasses.asdict(record)
    if record.finding:  # JSON has no infinity
        figures = record.finding.figures.items()
        fields["finding"]["figures"] = {name: value for name, value in figures if math.isfinite(value)}
    write_json(folder / RECORD, without_secrets(fields))


def read_record(folder: Path) -> Record:
    """Secrets are masked as it is read too, since an earlier version stored them."""
    path = folder / RECORD
    try:
        return msgspec.convert(without_secrets(read_json(path)), Record)
    except READ_ERRORS as error:
        raise BadInput(f"{path} is not a whole run record: {format_error(error)}") from error


def stored_secrets(folder: Path) -> set[str]:
    """The secrets that an earlier version left in this folder's record, which its name and logs may echo."""
    try:
        return secrets_in(read_json(folder / RECORD))
    except (BadInput, *READ_ERRORS):
        return set()
