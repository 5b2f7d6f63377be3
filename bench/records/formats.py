"""Reads and writes the stored JSON files, each of which has a format with a version of its own.

A file is stamped with its format's version when it is written. When it is read, it passes through the
migrations that it lacks. To change a format, append a migration to it, which raises that version alone.
"""

import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from bench.errors import BadInput, format_error
from bench.records.files import CLAIMS, NETWORK, READ_ERRORS, RECORD, SWEEP, write_atomically
from bench.records.privacy import secrets_in, without_secrets
from bench.records.schema import Claims, Record

Json = dict[str, Any]


@dataclass(frozen=True)
class Format:
    """One kind of stored file, with all that brings an earlier one up to date."""

    # The first turns format 1 into format 2, and so on.
    migrations: list[Callable[[Json], Json]] = field(default_factory=list)
    # This finds the configs in a file. A key may be added to them without a new version.
    configs: Callable[[Json], list[Json]] = lambda fields: []

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def stamp(self, fields: Json) -> Json:
        return {"format_version": self.version} | fields

    def migrate(self, fields: Json, source: object) -> Json:
        """Return a stamped file's fields in the present format. `source` names the file in messages."""
        version = fields.pop("format_version")
        if type(version) is not int or version < 1:
            raise ValueError(f"its format_version is {version!r}")
        if version > self.version:
            raise BadInput(f"{source} has format {version}, from a newer Lockstep. Upgrade to read it.")
        for migration in self.migrations[version - 1 :]:
            fields = migration(fields)
        for config in self.configs(fields):
            apply_earlier_defaults(config)
        return fields


def apply_earlier_defaults(config: Json) -> None:
    """Give a stored config the values that its run used, where a later key's default would differ."""
    loss, dataset = config.get("loss"), config.get("dataset")
    # Our data under our loss has no ignored label, so there `auto` is the same.
    if isinstance(loss, dict) and (loss.get("factory") or not dataset or dataset.get("factory")):
        loss.setdefault("weighting", "samples")


def _checkpoint_1_to_2(header: Json) -> Json:
    """Migrate a header of format 1, which had no `tensors`, and a `checker` in place of the ledger."""
    checker = header["states"].pop("checker", None)
    if checker:
        notes = {
            old["cause"]: f"Expected, {old['cause']}: {old['message']}" for old in checker.pop("expected")
        }
        ledger = {"finding": checker.pop("finding"), "excused": list(notes), "waived": checker.pop("waived")}
        step = checker.pop("overflowed_at")
        if step is not None:
            notes["overflow"] = (
                f"The gradients overflowed at step {step}, and nothing after it could be checked."
            )
            ledger["waived"] = ["weights", "buffers", "data", "local gradient", "exchange", "update"]
        ledger["notes_by_topic"] = notes
        header["states"]["verifier"] = {"ledger": ledger, "errors": checker.pop("tally")} | checker
    return header | {"tensors": {}}


RUN_FORMAT = Format(configs=lambda record: [record["config"]])
SWEEP_FORMAT = Format(configs=lambda sweep: [run["config"] for run in sweep["runs"]])
CHECKPOINT_FORMAT = Format([_checkpoint_1_to_2])
CALIBRATION_FORMAT = Format()
NETWORK_FORMAT = Format()
CLAIMS_FORMAT = Format()


def format_of(path: Path) -> Format:
    """Return a file's format by its name. A calibration is the one file that the user may give any name."""
    by_name = {RECORD: RUN_FORMAT, SWEEP: SWEEP_FORMAT, NETWORK: NETWORK_FORMAT, CLAIMS: CLAIMS_FORMAT}
    return by_name.get(path.name, CALIBRATION_FORMAT)


def as_json(fields: Json, file_format: Format = RUN_FORMAT) -> bytes:
    """Return the bytes of a file that holds these fields, stamped with its format's version."""
    return json.dumps(file_format.stamp(fields), indent=2, allow_nan=False).encode() + b"\n"


def write_json(path: Path, fields: Json) -> None:
    write_atomically(path, as_json(fields, format_of(path)))


def read_json(path: Path) -> Json:
    # Unlike msgspec, json takes UTF-16, and a path whose bytes are not UTF-8.
    return format_of(path).migrate(json.loads(path.read_bytes()), path)


def write_record(folder: Path, record: Record) -> None:
    """Write a folder's run.json, with its secrets masked."""
    fields = dataclasses.asdict(record)
    for finding in filter(None, [fields["finding"], *fields["further_findings"]]):  # JSON has no infinity
        finding["figures"] = {name: x for name, x in finding["figures"].items() if math.isfinite(x)}
    write_json(folder / RECORD, without_secrets(fields))


def read_record(folder: Path) -> Record:
    """Read a folder's run.json. Secrets are masked here too, since an earlier version stored them."""
    path = folder / RECORD
    try:
        return msgspec.convert(without_secrets(read_json(path)), Record)
    except READ_ERRORS as error:
        raise BadInput(f"{path} is not a whole run record: {format_error(error)}") from error


def stored_secrets(folder: Path) -> set[str]:
    """Return the secrets that an earlier version left in a record. Its folder's name may echo them."""
    try:
        return secrets_in(read_json(folder / RECORD))
    except (BadInput, *READ_ERRORS):
        return set()


def write_claims(folder: Path, claims: Claims) -> None:
    write_json(folder / CLAIMS, dataclasses.asdict(claims))


def read_claims(folder: Path) -> Claims:
    return msgspec.convert(read_json(folder / CLAIMS), Claims)
