"""A record of the first format opens, and one that cannot be read is named."""

import dataclasses
import json

import pytest
from support import (
    ROOT,
)

from bench import records
from bench.errors import BadInput


def test_a_record_of_format_1_opens_whole():
    folder = ROOT / "tests/fixtures/records/format1"
    written = json.loads((folder / "run.json").read_text())
    read = {"format_version": 1} | dataclasses.asdict(records.read_record(folder))
    for key, value in written.items():
        assert read[key] == (read[key] | value if isinstance(value, dict) else value)
    assert records.read_steps(folder)["step"].tolist() == list(range(written["steps"]))


def test_a_newer_or_damaged_record_is_named(tmp_path):
    for content, expected in (
        ('{"format_version": 99}', "newer Lockstep"),
        ('{"format_ver', "not a whole run record"),
    ):
        (tmp_path / "run.json").write_text(content)
        with pytest.raises(BadInput, match=expected):
            records.read_record(tmp_path)
