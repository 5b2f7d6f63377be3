"""What the release of commit 1a064ee accepted and wrote still works. Its files are never to be edited."""

import dataclasses
import importlib
import json
import shutil

import pytest
from released import assert_holds
from support import ROOT, run_command

from bench import records
from bench.predict.calibration import Calibration
from bench.records.timeline import Timeline

RELEASED = ROOT / "tests/fixtures/records/1a064ee"


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-m -c job -cd . seed=1,2", "seed: 2"),
        ("--multirun --cfg job --config-dir . seed=range(3)", "seed: 2"),
        ("-h", "usage"),
        ("--help", "usage"),
        ("--version", "Lockstep"),
        ("doctor --build --cfg job", "backend"),
        ("server 127.0.0.1:29500 --cfg job", "backend"),
        ("contract --help", "usage"),
        ("predict --help", "usage"),
        ("report {0}/paced --out here", "here"),
        ("compare {0}/paced {0}/paced", "in every bit"),
    ],
)
def test_every_command_and_flag_is_accepted(tmp_path, line, said):
    status, printed = run_command(*(word.format(RELEASED) for word in line.split()), cwd=tmp_path)
    assert (status, said in printed) == (0, True), printed


def test_compare_takes_a_threshold(tmp_path):
    line = ("compare", str(RELEASED / "paced"), str(RELEASED / "paced"), "--threshold", "5%")
    assert "the gate could never fail" in run_command(*line, cwd=tmp_path)[1]  # with one launch of each


@pytest.mark.quick
def test_an_interrupted_sweep_resumes_to_the_losses_of_the_runs_that_had_finished(tmp_path):
    """Those ran under DDP, which on two ranks has the same bits as the all-reduce by hand."""
    folder = shutil.copytree(RELEASED / "sweep", tmp_path / "sweep")
    status, printed = run_command("resume=sweep", cwd=tmp_path)
    assert status == 0, printed
    runs = sorted(folder.glob("00*"))
    assert [records.read_record(run).verdict for run in runs] == ["identical"] * 4
    assert [resumption.step for resumption in records.read_record(runs[2]).resumed] == [4]
    for finished, resumed in zip(runs[:2], runs[2:], strict=True):
        assert (finished / "run.json").read_bytes() == (
            RELEASED / "sweep" / finished.name / "run.json"
        ).read_bytes()
        expected = pytest.approx(records.read_steps(finished)["loss"].tolist(), rel=1e-4)  # on any CPU
        assert records.read_steps(resumed)["loss"].tolist() == expected


def test_a_timeline_and_a_calibration_open_whole_and_predict(tmp_path):
    written = json.loads((RELEASED / "different/timeline.json").read_text())
    assert_holds(dataclasses.asdict(Timeline.from_json(written)), written)
    written = json.loads((calibration := RELEASED / "calibration.json").read_text())
    assert_holds({"format_version": 1} | dataclasses.asdict(Calibration.read(calibration)), written)
    line = (str(RELEASED / "different"), "link=1gbit", f"calibration={calibration}")
    status, printed = run_command("predict", *line, cwd=tmp_path)
    assert (status, "On 24 emulated configurations" in printed) == (0, True), printed


@pytest.mark.parametrize("part", ["compare_backends", "watch_a_loop"])
def test_a_program_written_against_the_release_works(tmp_path, monkeypatch, part):
    monkeypatch.syspath_prepend(RELEASED)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    getattr(importlib.import_module("program"), part)()
