"""Each kind of file that the release of commit 9c6d46b stored opens whole."""

import csv
import dataclasses
import json

import pytest
from released import assert_holds
from support import ROOT

from bench import records
from bench.records.benchmark import BenchmarkRecord
from bench.records.formats import read_claims
from bench.records.network import NetworkRecord
from bench.records.predictions import read_predictions

RELEASED = ROOT / "tests/fixtures/records/9c6d46b"


def written(name):
    fields = json.loads((RELEASED / name).read_text())
    del fields["format_version"]
    return fields


@pytest.mark.parametrize("name", ["check", "check_different", "sharded", "crossed", "unbroken"])
def test_the_record_of_a_check_or_a_run_opens_whole(name):
    assert_holds(dataclasses.asdict(records.read_record(RELEASED / name)), written(f"{name}/run.json"))


def test_a_network_test_opens_whole():
    path = RELEASED / "network/network.json"
    record = NetworkRecord.from_json(json.loads(path.read_text()), path)
    assert_holds(dataclasses.asdict(record), written("network/network.json"))


def test_claims_open_whole():
    claims = read_claims(RELEASED)
    assert {name: getattr(claims, name) for name in written("claims.json")} == written("claims.json")


def test_a_benchmark_opens_whole():
    record = BenchmarkRecord.read(RELEASED / "benchmark.json")
    assert_holds(dataclasses.asdict(record), written("benchmark.json"))


def test_predictions_open_with_every_row():
    text = (RELEASED / "predictions.csv").read_text()
    read = [(row.variant, row.nodes, row.step_ms, row.step_ms_high) for row in read_predictions(text, "it")]
    assert read == [
        (row["variant"], int(row["nodes"]), float(row["step_ms"]), float(row["step_ms_high"]))
        for row in csv.DictReader(text.splitlines())
    ]
