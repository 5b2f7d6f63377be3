"""The version of each file format, and the migrations that bring an older file up to date.

To change a format, append a migration to it. That raises its version, and no other format's.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench.errors import BadInput
from bench.records.aliases import apply_aliases, apply_earlier_defaults
from bench.records.files import CLAIMS, NETWORK, RECORD, SWEEP, write_atomically
from bench.records.privacy import TEMPLATES

Json = dict[str, Any]


@dataclass(frozen=True)
class Format:
    # The first turns format 1 into format 2, and so on.
    migrations: list[Callable[[Json], Json]] = field(default_factory=list)
    # The configs that a file holds, whose keys may have moved since.
    configs: Callable[[Json], list[Json]] = lambda fields: []

    @property
    def version(self) -> int:
        return len(self.migrations) + 1

    def stamp(self, fields: Json) -> Json:
        return {"format_version": self.version} | fields

    def migrate(self, fields: Json, source: object) -> Json:
        """A stamped file's fields in the present format. `source` names the file in messages."""
        version = fields.pop("format_version")
        if type(version) is not int or version < 1:
            raise ValueError(f"its format_version is {version!r}")
        if version > self.version:
            raise BadInput(f"{source} has format {version}, from a newer Lockstep. Upgrade to read it.")
        for migration in self.migrations[version - 1 :]:
            fields = migration(fields)
        for config in self.configs(fields):
            apply_aliases(config)
            apply_earlier_defaults(config)
        return fields


def _run_configs(record: Json) -> list[Json]:
    return [record["config"], record["environment"].get(TEMPLATES, {})]


def _sweep_configs(sweep: Json) -> list[Json]:
    """`varied` stays as it was typed, since the runs' folders are named after it."""
    return [config for run in sweep["runs"] for config in (run["config"], run.get(TEMPLATES, {}))]


def _checkpoint_1_to_2(header: Json) -> Json:
    """Format 1 held only the types that safetensors has, and the verifier's state had no ledger."""
    if checker := header["states"].pop("checker", None):
        notes = {
            old["cause"]: f"Expected, {old['cause']}: {old['message']}" for old in checker.pop("expected")
        }
        excused, waived = list(notes), checker.pop("waived")
        if (step := checker.pop("overflowed_at")) is not None:
            notes["overflow"] = (
                f"The gradients overflowed at step {step}, and nothing after it could be checked."
            )
            waived = ["weights", "buffers", "data", "local gradient", "exchange", "update"]
        ledger = {
            "finding": checker.pop("finding"),
            "excused": excused,
            "waived": waived,
            "notes_by_topic": notes,
        }
        header["states"]["verifier"] = {"ledger": ledger, "errors": checker.pop("tally")} | checker
    return header | {"tensors": {}}


RUN_FORMAT = Format(configs=_run_configs)
SWEEP_FORMAT = Format(configs=_sweep_configs)
CHECKPOINT_FORMAT = Format([_checkpoint_1_to_2])
CALIBRATION_FORMAT = Format()
NETWORK_FORMAT = Format()
CLAIMS_FORMAT = Format()


def format_of(path: Path) -> Format:
    """A calibration is the one file that the user may give any name."""
    by_name = {RECORD: RUN_FORMAT, SWEEP: SWEEP_FORMAT, NETWORK: NETWORK_FORMAT, CLAIMS: CLAIMS_FORMAT}
    return by_name.get(path.name, CALIBRATION_FORMAT)


def as_json(fields: Json, file_format: Format = RUN_FORMAT) -> bytes:
    return json.dumps(file_format.stamp(fields), indent=2, allow_nan=False).encode() + b"\n"


def write_json(path: Path, fields: Json) -> None:
    write_atomically(path, as_json(fields, format_of(path)))


def read_json(path: Path) -> Json:
    # Unlike msgspec, json takes UTF-16, and a path whose bytes are not UTF-8.
    return format_of(path).migrate(json.loads(path.read_bytes()), path)
