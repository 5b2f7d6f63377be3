"""What the release of commit 1a064ee accepted and wrote still works. Its files are never to be edited."""

import dataclasses
import importlib
import json
import shutil
from contextlib import contextmanager

import pytest
from support import ROOT, run_command

import bench
from bench import records
from bench.config.fields import flat, to_fields
from bench.config.hydra_config import compose, single
from bench.config.overrides import parse_settings
from bench.config.schema import keys
from bench.errors import BadInput, Exit, as_typed
from bench.harness.checkpoint import Checkpoint
from bench.predict.calibration import Calibration
from bench.predict.settings import PredictConfig
from bench.records import formats
from bench.records.timeline import Timeline

RELEASED = ROOT / "tests/fixtures/records/1a064ee"
SURFACE = json.loads((RELEASED / "surface.json").read_text())
STAMPED = ["sweep/sweep.json", "paced/run.json", "calibration.json"]
CHECKPOINT = next(RELEASED.glob("sweep/002*/checkpoint.safetensors"))


def assert_holds(read, written):
    """All that was written, and perhaps more."""
    if isinstance(written, dict):
        for key, value in written.items():
            assert_holds(read[key], value)
    elif isinstance(written, list):
        for pair in zip(read, written, strict=True):
            assert_holds(*pair)
    else:
        assert read == written


def assert_accepts(settings, released):
    present = {name: (rules, value) for name, rules, value in keys(settings)}
    for name, old in released.items():
        rules, default = present[name]
        assert default == old["default"], name
        assert not rules.choices or {*old["choices"]} <= {*rules.choices}, name
        assert rules.least is None or rules.least <= old["least"], name
        assert rules.most is None or rules.most >= old["most"], name


def test_every_key_has_its_default_its_choices_and_its_range():
    config = compose()
    assert_accepts(config, SURFACE["keys"])
    assert {group: getattr(config, group).name for group in SURFACE["groups"]} == SURFACE["groups"]
    assert compose([f"{name}={as_typed(old['default'])}" for name, old in SURFACE["keys"].items()]) == config


def test_every_key_of_predict_has_its_default_and_its_range():
    released = SURFACE["predict_keys"]
    typed = [f"{name}={old['default']}" for name, old in released.items() if old["default"] is not None]
    assert_accepts(PredictConfig(), released)
    assert parse_settings(PredictConfig, typed, "predict") == (PredictConfig(), [])


def test_every_option_of_a_group_sets_what_it_did():
    for option, released in SURFACE["options"].items():
        values = flat(to_fields(single([option], None).config))
        assert {name: values[name] for name in released} == released, option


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


def test_the_exit_statuses_keep_their_numbers():
    assert {name: Exit[name] for name in SURFACE["exit_statuses"]} == SURFACE["exit_statuses"]
    statuses = {name: bench.load(RELEASED / name).exit_status for name in ("paced", "sweep", "different")}
    assert statuses == {"paced": 0, "sweep": 1, "different": 3}


@pytest.mark.parametrize("path", sorted(RELEASED.rglob("run.json")), ids=lambda path: path.parent.name)
def test_a_record_opens_whole_and_its_steps_to_the_last_bit(path):
    written = json.loads(path.read_text())
    del written["format_version"]
    assert_holds(dataclasses.asdict(records.read_record(path.parent)), written)
    assert records.read_steps(path.parent).to_csv(index=False) == (path.parent / "steps.csv").read_text()


def test_load_has_every_column_that_it_had():
    results = bench.load(RELEASED)
    assert (len(results.runs), results.unreadable) == (6, {})
    assert set(SURFACE["columns"]["runs"]) <= set(results.runs)
    assert set(SURFACE["columns"]["steps"]) <= set(results.steps)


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
