"""The files of the release of commit 1a064ee open whole, and pass through the migrations that they lack."""

import dataclasses
import json
from contextlib import contextmanager

import pytest
from released import assert_holds
from support import ROOT

from bench import records
from bench.errors import BadInput
from bench.harness.checkpoint import Checkpoint
from bench.records import formats

RELEASED = ROOT / "tests/fixtures/records/1a064ee"


STAMPED = ["sweep/sweep.json", "paced/run.json", "calibration.json"]


CHECKPOINT = next(RELEASED.glob("sweep/002*/checkpoint.safetensors"))


@pytest.mark.parametrize("path", sorted(RELEASED.rglob("run.json")), ids=lambda path: path.parent.name)
def test_a_record_opens_whole_and_its_steps_to_the_last_bit(path):
    written = json.loads(path.read_text())
    del written["format_version"]
    assert_holds(dataclasses.asdict(records.read_record(path.parent)), written)
    assert records.read_steps(path.parent).to_csv(index=False) == (path.parent / "steps.csv").read_text()


@contextmanager
def with_migration(file_format, migration):
    file_format.migrations.append(migration)
    try:
        yield
    finally:
        file_format.migrations.pop()


@pytest.mark.parametrize("name", STAMPED)
def test_a_file_passes_through_the_migrations_that_it_lacks_and_no_others(tmp_path, name):
    file_format, path = formats.format_of(RELEASED / name), tmp_path / (RELEASED / name).name
    with with_migration(file_format, lambda fields: fields | {"passed": ["first"]}):
        records.write_json(path, records.read_json(RELEASED / name) | {"passed": []})
        with with_migration(file_format, lambda fields: fields | {"passed": [*fields["passed"], "second"]}):
            assert records.read_json(RELEASED / name)["passed"] == ["first", "second"]
            assert records.read_json(path)["passed"] == ["second"]
            assert [other for other in STAMPED if "passed" in records.read_json(RELEASED / other)] == [name]
    with pytest.raises(BadInput, match="newer Lockstep"):
        records.read_json(path)


def test_a_checkpoint_is_migrated_and_a_newer_one_is_refused():
    checkpoint = Checkpoint.from_bytes(CHECKPOINT.read_bytes())
    assert (checkpoint.step, checkpoint.tensors["optimizer/momentum_buffer/fc2.bias"].shape) == (4, (10,))
    with with_migration(formats.CHECKPOINT_FORMAT, lambda header: header | {"step": header["step"] + 1}):
        assert Checkpoint.from_bytes(CHECKPOINT.read_bytes()).step == 5
        newer = checkpoint.to_bytes()
    with pytest.raises(BadInput, match="newer Lockstep"):
        Checkpoint.from_bytes(newer)
