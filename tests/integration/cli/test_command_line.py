"""`python -m bench` as a user runs it."""

import contextlib
import csv
import json
import os
import pty
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from support import ROOT, lockstep, run_command, start_command, with_small_disk

import bench
from bench import cli
from bench.cli.parser import Answered
from bench.config.schema import Config, keys
from bench.parallel.transport import TorchTransport


def test_a_run_ends_with_its_summary_and_leaves_its_folder(tmp_path):
    result = lockstep("backend=byteps", "nodes=2", "steps=20", "label=$a^$ [red]", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    summary = dict(line.split(maxsplit=1) for line in result.stdout.strip().splitlines())
    assert {"loss", "accuracy", "speed"} < set(summary)
    assert summary["verdict"].startswith("identical")
    assert (tmp_path / summary["plot"]).read_bytes().startswith(b"\x89PNG")
    assert "20/20" in result.stderr
    assert not set("\r\x1b") & set(result.stdout + result.stderr)
    assert {path.stem for path in (folder / "logs").iterdir()} == {"rank0", "rank1", "scheduler", "server0"}
    record = json.loads((folder / "run.json").read_text())
    assert (record["format_version"], record["status"], record["finding"]) == (1, "ok", None)
    assert record["config"]["label"] == "$a^$ [red]"
    with (folder / "steps.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file)] == [str(step) for step in range(20)]


def test_a_terminal_gets_a_progress_bar_and_a_different_run_exits_3(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    ours, theirs = pty.openpty()
    run = start_command("steps=10", "fault=sum_not_mean", cwd=tmp_path, output=theirs)
    os.close(theirs)
    screen = b""
    with contextlib.suppress(OSError):
        while chunk := os.read(ours, 4096):
            screen += chunk
    os.close(ours)
    run.join()
    assert run.exitcode == 3
    assert "━" in screen.decode()
    assert "different: at step 0 every gradient is 2.000 times the mean over 2 ranks" in screen.decode()


@pytest.mark.quick
def test_a_sweep_finishes_its_other_runs_and_ends_in_one_table(tmp_path):
    status, printed = run_command(
        "-m", "lr=1e9,0.05", "backend=allreduce,ddp", "steps=9", "out=out", cwd=tmp_path
    )
    assert status == 1
    rows = [line.split() for line in printed.splitlines() if line.startswith(("allreduce ", "ddp "))]
    assert [row[3] for row in rows] == ["(diverged)", "(diverged)", "identical", "identical"]
    with (tmp_path / "out/summary.csv").open() as file:
        assert [row["verdict"] for row in csv.DictReader(file)] == ["unchecked"] * 2 + ["identical"] * 2


def test_a_dry_run_names_the_processes_and_builds_and_writes_nothing(tmp_path, empty_cache):
    arguments = "backend=byteps nproc_per_node=[2,1] servers=2 dry_run=true"
    status, printed = run_command(*arguments.split(), cwd=tmp_path)
    names = [line.split()[0] for line in printed.splitlines() if not line.startswith(" ")]
    assert (status, names) == (0, ["scheduler", "server0", "server1", "rank0", "rank1", "rank2"])
    assert "DMLC_NUM_WORKER=2" in printed
    assert not list(tmp_path.iterdir())


def test_help_lists_every_key_without_importing_torch(tmp_path):
    result = lockstep("--help", cwd=tmp_path, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert result.returncode == 0
    assert all(f"{name}=" in result.stdout for name, _, _ in keys(Config()))
    assert "byteps_optimizer" in result.stdout
    commands = result.stdout.partition("\n\n")[0].splitlines()
    assert [line.partition("-m bench ")[2].split()[0] for line in commands] == [
        "[-m]",
        *list(cli.COMMANDS)[1:],
    ]
    assert "hydra" in result.stderr
    assert "torch" not in result.stderr


@pytest.mark.parametrize(
    ("line", "status", "word"),
    [
        ("--version", 0, bench.__version__),
        ("steps=7 -c job nodes=3", 0, "steps: 7"),
        ("-cd . --build doctor steps=7 --cfg job", 0, "steps: 7"),
        ("server 127.0.0.1:1 steps=7 --cfg job", 0, "steps: 7"),
        ("contract steps=7 --cfg job", 0, "steps: 7"),
        ("compare --help", 0, "--threshold 5%"),
        ("doctor --help", 0, "backend="),
        ("predict link=1G -h", 0, "server_cost="),
        ("report --help", 0, "--out"),
        ("report", 2, "DIR"),
        ("compare a --thresh 5 b", 2, "5%"),
        ("contract --build", 2, "doctor"),
        ("--config-dir report", 2, "not a folder"),
        ("--multi", 2, "KEY=VALUE"),
    ],
)
def test_flags_may_stand_before_between_and_after_the_other_arguments(tmp_path, line, status, word):
    found, printed = run_command(*line.split(), cwd=tmp_path)
    assert (found, word in printed) == (status, True), printed


def test_the_arguments_of_a_script_are_not_parsed(tmp_path, monkeypatch):
    def read_check(settings, script):
        print(json.dumps([settings, script]))
        raise Answered

    monkeypatch.setattr(cli.commands, "read_check", read_check)
    script = ["train.py", "--help", "-m", "report", "--", "a=1"]
    status, printed = run_command("check", "nodes=2", "--", *script, cwd=tmp_path)
    assert (status, json.loads(printed)) == (0, [["nodes=2"], script])


@pytest.mark.exhaustive
def test_a_wheel_runs_from_any_directory(tmp_path):
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT], check=True)
    (wheel,) = tmp_path.glob("lockstep_bench-*.whl")
    subprocess.run(
        [*pip, "install", "--no-deps", "--no-index", "--target", tmp_path / "site", wheel], check=True
    )
    (tmp_path / "elsewhere").mkdir()
    options = {"cwd": tmp_path / "elsewhere", "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    where = subprocess.check_output([sys.executable, "-c", "import bench; print(bench.__file__)"], **options)
    assert where.decode().startswith(str(tmp_path / "site"))
    result = lockstep("backend=byteps", "nodes=2", "steps=3", **options)
    assert result.returncode == 0, result.stderr
    assert "identical" in result.stdout


def test_doctor_names_each_lack_and_fails_only_for_what_the_settings_need(tmp_path, empty_cache, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, printed = run_command("doctor", cwd=tmp_path)
    rows = {line[9:23].strip(): line for line in printed.splitlines()}
    assert status == 0
    assert all(
        rows[name].startswith("ok") for name in ("torch", "training", "namespaces", "interface", "data")
    )
    assert rows["compiler"].startswith("lacking")
    assert rows["GPUs"].startswith("lacking")
    assert rows["BytePS"].startswith("- ")

    arguments = [
        "doctor",
        "backend=byteps",
        "device=cuda",
        "interface=nope0",
        "dataset=mnist",
        "data_dir=nowhere",
    ]
    status, printed = run_command(*arguments, cwd=tmp_path, before=lambda: with_small_disk("/dev/shm", "64m"))
    problems = {line[9:23].strip(): line for line in printed.splitlines() if line.startswith("PROBLEM")}
    assert status == 2
    assert list(problems) == ["GPUs", "compiler", "interface", "data"]
    for fix in ("apt install g++", "Use one of: lo", "Point data_dir", "--shm-size"):
        assert fix in printed
    assert [*tmp_path.iterdir(), *empty_cache.iterdir()] == [empty_cache, empty_cache / "simulator"]


def test_doctor_finds_a_collective_that_sums_wrongly(tmp_path, monkeypatch):
    monkeypatch.setattr(TorchTransport, "start_sum", lambda *_: SimpleNamespace(wait=lambda: None))
    status, printed = run_command("doctor", cwd=tmp_path)
    assert (status, "PROBLEM  training" in printed, "nothing was exchanged" in printed) == (2, True, True)


@pytest.mark.exhaustive
def test_doctor_refuses_what_the_run_would(tmp_path):
    status, printed = run_command("doctor", "loader_workers=64", "batch_size=100000000", cwd=tmp_path)
    assert (status, "PROBLEM  settings" in printed) == (2, True)


@pytest.mark.parametrize(("output", "status"), [("a closed pipe", 0), ("/dev/full", 1)])
def test_output_that_cannot_be_written_harms_no_run(tmp_path, output, status):
    if output == "/dev/full":
        writer = os.open(output, os.O_WRONLY)
    else:
        reader, writer = os.pipe()
        os.close(reader)
    line = "-m seed=1,2 steps=2 nodes=1 dataset.test_samples=0 out=out"
    sweep = start_command(*line.split(), cwd=tmp_path, output=writer)
    os.close(writer)
    sweep.join()
    assert (sweep.exitcode, bench.load(tmp_path / "out").runs["status"].tolist()) == (status, ["ok", "ok"])


def test_a_command_needs_no_output_at_all(tmp_path):
    command = f"{sys.executable} -m bench predict model=convnet speed=1 link=1G out=all.csv >&- 2>&-"
    assert subprocess.run(command, shell=True, cwd=tmp_path).returncode == 0
    assert (tmp_path / "all.csv").read_text().startswith("nodes,")


@pytest.mark.parametrize("module", ["hydra", "torch"])
def test_ctrl_c_during_the_imports_is_an_interruption(tmp_path, module):
    # As an extension module does, it turns what is raised inside it into an error of its own.
    (tmp_path / f"{module}.py").write_text(
        "import signal\ntry:\n    signal.raise_signal(signal.SIGINT)\nfinally:\n    raise ImportError\n"
    )
    result = lockstep(cwd=tmp_path, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL))
    assert (result.returncode, result.stderr) == (1, "Interrupted.\n")


def test_predict_gives_one_answer_for_two_spellings(tmp_path):
    lines = ("link=25gbit node_link=1000gbit nodes=10", "link=25GbE node_link=1Tbps nodes=1e1")
    first, second = (
        run_command("predict", "model=convnet", "speed=100", "gpus=2", *line.split(), cwd=tmp_path)
        for line in lines
    )
    assert (first[0], first) == (0, second)
