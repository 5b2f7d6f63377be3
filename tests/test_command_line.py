"""`python -m bench` as a user runs it."""

import contextlib
import csv
import json
import os
import pty
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import ROOT, lockstep, run_command, start_command

from bench.config.schema import Config, keys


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
    assert "hydra" in result.stderr
    assert "torch" not in result.stderr


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.parametrize(
    ("victim", "stop", "status", "error"),
    [
        ("launcher", signal.SIGINT, "interrupted", None),
        ("launcher", signal.SIGTERM, "interrupted", None),
        ("launcher", signal.SIGKILL, "running", None),
        ("rank1", signal.SIGKILL, "failed", "rank1 was killed by SIGKILL"),
        ("server0", signal.SIGKILL, "failed", "server0 was killed by SIGKILL"),
    ],
)
def test_a_stopped_run_keeps_its_record_and_leaves_no_process(tmp_path, victim, stop, status, error):
    out, steps = tmp_path / "out", tmp_path / "out/steps.csv"
    with (tmp_path / "printed").open("w") as printed:
        arguments = "backend=byteps steps=1000000 loader_workers=1 out=out"
        run = start_command(*arguments.split(), cwd=tmp_path, output=printed.fileno())
    try:
        until(lambda: steps.exists() and len(steps.read_text().splitlines()) > 5)
        launcher = psutil.Process(run.pid)
        family = launcher.children(recursive=True)
        named = {Path(f"/proc/{p.pid}/fd/1").readlink().stem: p for p in launcher.children()}
        named.get(victim, launcher).send_signal(stop)
        until(lambda: run.exitcode is not None)
    finally:
        run.kill()
    assert len(family) == 6
    until(lambda: all(map(is_gone, family)))
    record = json.loads((out / "run.json").read_text())
    assert (record["status"], record["verdict"]) == (status, "unchecked")
    assert "Traceback" not in (tmp_path / "printed").read_text()
    if status != "running":
        assert run.exitcode == 1
        assert record["steps"] >= 5
        assert record["error"].startswith(error) if error else record["error"] is None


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
