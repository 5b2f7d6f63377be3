"""run.json, the record of one run."""

import dataclasses
import math
from pathlib import Path

import msgspec

from bench.errors import BadInput, format_error
from bench.records.files import READ_ERRORS, RECORD
from bench.records.formats import read_json, write_json
from bench.records.schema import Record


def write_record(folder: Path, record: Record) -> None:
    fields = dataclasses.asdict(record)
    if record.finding:  # JSON has no infinity
        figures = record.finding.figures.items()
        fields["finding"]["figures"] = {name: value for name, value in figures if math.isfinite(value)}
    write_json(folder / RECORD, fields)


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    try:
        return msgspec.convert(read_json(path), Record)
    except READ_ERRORS as error:
        raise BadInput(f"{path} is not a whole run record: {format_error(error)}") from error
