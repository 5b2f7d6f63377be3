"""Under `--json`, standard output is one document, whatever the command does."""

import gc
import json
import math
import os
import shutil
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest
from support import ROOT

import bench
from bench.cli import COMMANDS, document, main
from bench.errors import Exit

RELEASED = ROOT / "tests/fixtures/records/1a064ee"


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Run a command line, and return its document, or None, and what went to standard error."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(gc, "set_threshold", lambda *_: None)

    def run(line):
        paths = tmp_path / "stdout", tmp_path / "stderr"
        with paths[0].open("w") as out, paths[1].open("w") as err, redirect_stdout(out), redirect_stderr(err):
            status = main(line.split())
        text = paths[0].read_text()
        found = json.loads(text, parse_constant=pytest.fail) if text else None
        assert not found or (found["format_version"], found["exit_status"]) == (1, status)
        return found, paths[1].read_text()

    return run


def test_numbers_that_json_lacks_are_null_and_no_print_reaches_the_document(run, monkeypatch):
    stream = []

    def command(parser, arguments):
        print("text")
        os.write(stream[0], b"from C\n")
        document.add(figures=[math.nan, -math.inf, np.float32(0.5), np.int64(3)], arguments=arguments)
        return Exit.DIFFERENT

    monkeypatch.setitem(COMMANDS, "check", ("", command))
    monkeypatch.setattr(document, "begin", lambda: stream.append(sys.stdout.fileno()))
    found, errors = run("--json check -- train.py --json")
    assert (found["exit_status"], found["figures"]) == (3, [None, None, 0.5, 3])
    assert found["arguments"] == ["--", "train.py", "--json"]
    assert sorted(errors.splitlines()) == ["from C", "text"]


def test_the_flag_after_two_dashes_is_the_scripts(run, tmp_path):
    (tmp_path / "train.py").touch()
    assert run("nodes=0 -- train.py --json")[0] is None


@pytest.mark.parametrize(
    ("error", "said"), [(KeyboardInterrupt(), "It was interrupted."), (KeyError("bug"), "KeyError: 'bug'")]
)
def test_an_interruption_and_a_bug_give_a_document_too(run, monkeypatch, error, said):
    def command(parser, arguments):
        raise error

    monkeypatch.setitem(COMMANDS, "doctor", ("", command))
    found, _ = run("doctor --json")
    assert (found["command"], found["exit_status"], found["error"]) == ("doctor", 1, said)


def test_bad_input_is_the_documents_error_without_its_secret(run):
    found, _ = run("--json model.args.token=Hj27sKq9Xw,b")
    assert (found["exit_status"], "Add -m" in found["error"]) == (2, True)
    assert "Hj27sKq9Xw" not in json.dumps(found)


def test_of_a_job_only_rank_0_prints_a_document(run, monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("RANK", "1")
    assert run("--json nodes=0,1")[0] is None
    monkeypatch.setenv("RANK", "0")
    assert run("--json nodes=0,1")[0]["exit_status"] == 2


def test_the_config_is_given_for_each_run(run):
    found, _ = run("-m seed=1,2 --cfg job --json")
    assert [config["seed"] for config in found["configs"]] == [1, 2]


def test_a_prediction_has_every_row(run, tmp_path):
    found, errors = run("predict model=convnet speed=100 link=1G nodes=4 out=all.csv --json")
    assert len(found["rows"]) == len((tmp_path / "all.csv").read_text().splitlines()) - 1
    assert found["sentences"][0] in errors


def test_a_comparison_names_its_runs_as_load_does(run, tmp_path):
    shutil.copytree(RELEASED / "sweep/000_backend=ddp_clip=0.25", tmp_path / "a")
    shutil.copytree(RELEASED / "different", tmp_path / "b")
    found, _ = run("compare a b --json")
    (pair,) = found["pairs"]
    assert (found["exit_status"], pair["same_model"], pair["speed_ratio"]) == (3, False, None)
    (row,), loaded = found["b"]["runs"], bench.load(tmp_path / "b").runs
    assert (pair["b"], list(row), row["verdict"]) == ([row["run"]], ["run", *loaded.columns], "different")


def test_a_report_gives_the_tables_that_it_wrote(run, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.report.publish.draw_plots", lambda *_: [])
    found, _ = run(f"report {RELEASED / 'sweep'} --json")
    written = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "report").glob("*.json")}
    assert written
    assert (found["folder"], found["tables"]) == ("report", written)
