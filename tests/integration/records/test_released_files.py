"""What the release of commit 9c6d46b stored still opens, whole. Its files are never to be edited."""

import csv
import dataclasses
import json
import shutil
import tarfile

import pytest
from support import ROOT, run_command

from bench import records
from bench.records.formats import read_claims
from bench.records.network import NetworkRecord
from bench.records.predictions import read_predictions
from benchmarks import results
from benchmarks.figures import BenchmarkRecord
from tests.integration.records.test_released import assert_holds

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


def test_a_report_shows_the_checks_and_the_predictions(tmp_path):
    names = ("check", "check_different", "unbroken", "predictions.csv")
    status, printed = run_command("report", *(str(RELEASED / name) for name in names), cwd=tmp_path)
    assert status == 0, printed
    page = (tmp_path / "report/index.html").read_text()
    for shown in ("unequal_weighting", "token_mean.py", "resnet50"):
        assert shown in page


def test_a_check_is_published_without_the_logs_of_any_of_its_launches(tmp_path):
    logs = shutil.copytree(RELEASED / "check", tmp_path / "sweep/check") / "logs"
    shutil.copytree(RELEASED / "check/logs", logs / "float32")
    results.pack(tmp_path / "sweep", tmp_path)
    with tarfile.open(tmp_path / results.ARCHIVE) as tar:
        assert tar.getnames() == ["check/run.json"]


@pytest.mark.parametrize("name", ["sharded", "crossed"])
def test_a_checkpoint_resumes_to_the_losses_of_the_unbroken_run(tmp_path, monkeypatch, name):
    """That ran under DDP, which on two ranks has the same bits as FSDP and as a crossed barrier."""
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    monkeypatch.syspath_prepend(RELEASED)
    status, printed = run_command(f"resume={name}", cwd=tmp_path)
    assert status == 0, printed
    record = records.read_record(folder)
    assert (record.verdict, [resumption.step for resumption in record.resumed]) == ("identical", [6])
    unbroken = records.read_steps(RELEASED / "unbroken")["loss"].tolist()
    assert records.read_steps(folder)["loss"].tolist() == pytest.approx(unbroken, rel=1e-5)  # on any CPU
