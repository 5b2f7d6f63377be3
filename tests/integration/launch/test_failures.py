"""Runs that go wrong, and what their records then say."""

import dataclasses
import json
import os
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from signal import SIGINT, SIGKILL, SIGSTOP, SIGTERM

import psutil
import pytest
from support import (
    BYTEPS,
    DDP,
    ROOT,
    exhaustive,
    has_steps,
    is_gone,
    named_children,
    run_command,
    start_command,
    suspend,
    until,
    when_rank_reaches,
    with_small_disk,
)

from bench import records
from bench.config.hydra_config import compose
from bench.config.validate import resolve_layout
from bench.errors import BadInput, RunFailure
from bench.harness import checkpoint
from bench.launch import doctor, supervision
from bench.launch.prepare import prepare
from bench.launch.processes import STAGES
from bench.launch.run import execute
from bench.system import scratch
from bench.system.processes import in_child


@pytest.fixture
def endless(tmp_path):
    """Starts a run, and returns its launcher once it trains. Its temporary folders go in tmp_path/tmp."""
    started = []

    def endless(line):
        with (tmp_path / "printed").open("w") as printed:
            arguments = f"steps=1000000 out=out {line}".split()
            started.append(
                start_command(*arguments, cwd=tmp_path, output=printed.fileno(), before=use_short_tmp)
            )
        until(lambda: has_steps(tmp_path / "out", 5))
        return started[-1]

    def use_short_tmp():
        tempfile.tempdir = short

    with tempfile.TemporaryDirectory() as short:
        endless.tmp, endless.use_tmp = Path(short), use_short_tmp
        yield endless
        for run in started:
            run.kill()


@pytest.mark.parametrize(
    ("backend", "victim", "stop", "status"),
    [
        ("ddp", "launcher", SIGINT, "interrupted"),
        exhaustive("byteps", "launcher", SIGINT, "interrupted"),
        ("byteps", "launcher", SIGTERM, "interrupted"),
        exhaustive("ddp", "launcher", SIGKILL, "running"),
        ("byteps", "launcher", SIGKILL, "running"),
        exhaustive("ddp", "rank1", SIGKILL, "failed"),
        exhaustive("byteps", "rank1", SIGKILL, "failed"),
        exhaustive("horovod", "rank1", SIGKILL, "failed"),
        ("byteps", "server0", SIGKILL, "failed"),
        exhaustive("byteps", "scheduler", SIGKILL, "failed"),
    ],
)
def test_a_stopped_run_keeps_its_record_and_leaves_nothing(endless, tmp_path, backend, victim, stop, status):
    run = endless(f"backend={backend} loader_workers=1")
    launcher = psutil.Process(run.pid)
    family = launcher.children(recursive=True)
    listening = [c.laddr.ip for p in (launcher, *family) for c in p.net_connections() if c.status == "LISTEN"]
    assert set(listening) == {"127.0.0.1"}
    assert len(family) == {"ddp": 4, "byteps": 6, "horovod": 4}[backend]
    named_children(run.pid).get(victim, launcher).send_signal(stop)
    until(lambda: run.exitcode is not None and all(map(is_gone, family)))
    record = records.read_record(tmp_path / "out")
    assert (record.status, record.verdict) == (status, "unchecked")
    assert "Traceback" not in (tmp_path / "printed").read_text()
    if status == "running":
        assert list(endless.tmp.glob("lockstep-*"))
        assert run_command("dry_run=true", cwd=tmp_path, before=endless.use_tmp)[0] == 0
    else:
        assert (run.exitcode, record.steps >= 5) == (1, True)
        assert (
            record.error.startswith(f"{victim} was killed by SIGKILL")
            if status == "failed"
            else not record.error
        )
    assert not list(endless.tmp.iterdir())


def test_the_next_launcher_removes_a_killed_ones_shared_memory_and_spares_a_live_ones(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(scratch, "_PREFIX", f"lockstep-test-{os.getpid()}-")

    def use(name):
        (tmp_path / name).touch()
        manager = scratch.scratch_folder()
        scratch.also_remove(manager.__enter__(), f"{name}*")
        return manager

    live = use("live")
    with pytest.raises(RunFailure):
        in_child(lambda: (use("dead"), os.kill(os.getpid(), SIGKILL)))
    with scratch.scratch_folder():
        assert [path.name for path in tmp_path.iterdir()] == ["live"]
    live.__exit__(None, None, None)
    assert not (tmp_path / "live").exists()


@pytest.mark.parametrize("backend", [exhaustive("ddp"), "byteps", exhaustive("horovod")])
def test_the_rank_that_raised_is_named_and_not_its_victims(train, backend):
    before = set(psutil.Process().children(recursive=True))
    run = train(f"backend={backend} nodes=3", inject=when_rank_reaches(1, 4, lambda: 1 / 0))
    assert (run.record.status, run.record.verdict, run.record.exit_status) == ("failed", "unchecked", 1)
    assert run.record.error.startswith("rank1 failed: ZeroDivisionError")
    assert "Also" not in run.record.error
    assert "Traceback" in (run.folder / "logs/rank1.log").read_text()
    assert records.read_record(run.folder) == run.record
    assert set(psutil.Process().children(recursive=True)) == before


def test_doctor_keeps_the_log_that_it_names(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr("bench.launch.worker.keep_freed_memory", lambda: 1 / 0)
    with pytest.raises(BadInput, match="ZeroDivisionError") as failure:
        doctor._training(resolve_layout(compose([])))
    (log,) = [
        log
        for log in tmp_path.glob("*/logs/*.log")
        if f"{log.parts[-3]}/logs/{log.name}" in str(failure.value)
    ]
    assert "Traceback" in log.read_text()


@pytest.fixture
def impatient(monkeypatch):
    """The timeout runs out soon after a run stalls for good, however long it took to get there."""

    def impatient(has_stalled):
        real = supervision._watch

        def watch(local, remote, timeout):
            until(lambda: not local.poll(0) and has_stalled(local.statuses(detailed=True)))
            return real(local, remote, 0.3)

        monkeypatch.setattr(supervision, "_watch", watch)

    return impatient


def is_exchanging(status, step=4):
    return (status.step, STAGES[status.stage]) == (step, "exchange")


@DDP
def test_a_frozen_rank_is_named_with_those_that_wait_for_it(train, impatient, backend):
    impatient(lambda statuses: statuses[-1].stopped and is_exchanging(statuses[-2]))
    freeze = when_rank_reaches(1, 4, lambda: os.kill(os.getpid(), SIGSTOP))
    error = train(f"backend={backend}", inject=freeze).record.error
    assert "rank1 was stopped, as by SIGSTOP, and the others waited for it" in error
    assert "rank0 was in the exchange of step 4" in error


@DDP
def test_a_rank_that_hangs_in_its_own_code_is_the_one_waited_for(train, impatient, backend):
    impatient(lambda statuses: sum(map(is_exchanging, statuses)) == 2)
    error = train(f"backend={backend} nodes=3", inject=when_rank_reaches(1, 4, signal.pause)).record.error
    assert "The others waited for rank1: rank1 was between steps, after step 3; rank0 and rank2" in error


@pytest.mark.exhaustive  # it waits out two real timeouts; test_cluster.py suspends a job too
def test_the_timeout_ends_a_frozen_server_but_not_a_job_that_was_suspended(endless, tmp_path):
    run = endless("backend=byteps timeout=8")
    suspend([run], 8.5, tmp_path / "out")
    assert run.is_alive(), (tmp_path / "printed").read_text()
    named_children(run.pid)["server0"].send_signal(SIGSTOP)
    run.join()
    assert "timeout=8 seconds. server0 was stopped" in records.read_record(tmp_path / "out").error


@DDP
def test_a_link_that_goes_down_is_named(train, impatient, backend):
    def cut():
        subprocess.run(
            ["ip", "link", "set", "eth0", "down"], env={"PATH": "/usr/sbin:/sbin:/usr/bin"}, check=True
        )

    def only_the_cut_is_left(statuses):
        ranks = [status for status in statuses if status.is_worker]
        return all(map(is_exchanging, ranks)) and len(ranks[1].unacknowledged) > 1

    impatient(only_the_cut_is_left)
    line = f"backend={backend} nodes=3 backend.colocate=true launcher=emulated link=1gbit"
    error = train(line, inject=when_rank_reaches(1, 4, cut)).record.error
    assert "Packets to and from node1 went unanswered" in error


@DDP
def test_ranks_with_unequal_steps_are_refused_and_do_not_hang(train, backend):
    def one_step_short(spec):
        plan = dataclasses.replace(spec.plan, total_steps=9 - spec.ranks[0])
        return dataclasses.replace(spec, plan=plan)

    error = train(f"backend={backend} steps=9", inject=one_step_short).record.error
    assert "rank 1's data gives 8 steps and rank 0's 9" in error
    assert "steps=8" in error


@BYTEPS
def test_a_small_dev_shm_stops_only_what_needs_it(tmp_path, backend):
    def run(line):
        return run_command(*line.split(), cwd=tmp_path, before=lambda: with_small_disk("/dev/shm", "64k"))

    assert run(f"backend={backend} steps=2 dataset.test_samples=0")[0] == 0
    status, printed = run(f"backend={backend} loader_workers=2")
    assert status == 2
    assert "--shm-size" in printed


@DDP
def test_a_full_disk_is_named_and_what_was_measured_is_kept(tmp_path, backend):
    def fill_up():
        with_small_disk(tmp_path, "400k")
        line = f"backend={backend} steps=100000 checkpoint_every=10 out=out"
        status, printed = run_command(*line.split(), cwd=tmp_path)
        return status, printed, records.read_record(tmp_path / "out"), checkpoint.first_step(tmp_path / "out")

    status, printed, record, step = in_child(fill_up)
    assert (status, record.status, record.steps, step) == (1, "failed", 20, 10)
    assert "is full. Make room" in record.error
    assert "python -m bench resume=out\n" in printed
    assert "Traceback" not in printed


@pytest.mark.parametrize(("line", "free"), [("", 0), ("", 8192), ("-m seed=1,2", 0)])
def test_a_disk_that_is_full_from_the_start_is_named(tmp_path, line, free):
    def on_a_full_disk():
        with_small_disk(tmp_path, "16k")
        (tmp_path / "filling").write_bytes(bytes(16384 - free))
        ended = run_command(*line.split(), "steps=2", "out=out", cwd=tmp_path)
        return *ended, [records.read_record(path.parent).status for path in tmp_path.rglob("run.json")]

    status, printed, statuses = in_child(on_a_full_disk)
    assert (status, statuses) == (1, ["failed"] if free else [])
    assert ("is full. Make room" if free else "the disk that holds out is full") in printed
    assert "Traceback" not in printed


@pytest.mark.parametrize(
    "choice", ["backend=ddp", exhaustive("backend=byteps"), exhaustive("backend=ddp_fp16"), "check=none"]
)
def test_a_loss_that_is_not_finite_is_divergence_and_never_agreement(train, choice):
    run = train(f"{choice} lr=1e9 steps=5000")
    assert (run.record.status, run.record.verdict, run.record.exit_status) == ("diverged", "unchecked", 1)
    *before, last = run.steps["loss"]
    assert all(abs(loss) < float("inf") for loss in before)
    assert not abs(last) < float("inf")
    json.loads((run.folder / "run.json").read_text(), parse_constant=pytest.fail)


def test_weights_that_overflow_in_the_last_update_are_divergence(train):
    run = train(
        "optimizer.weight_decay=1e12 steps=1 check=none",
        inject=lambda spec: dataclasses.replace(spec, recipe=dataclasses.replace(spec.recipe, lr=1e38)),
    )
    assert run.record.status == "diverged"


def run_briefly(backend, folder):
    return execute(prepare(compose([f"backend={backend}", "steps=40", "dataset.test_samples=0"])), folder)


@BYTEPS
def test_two_runs_at_once_do_not_meet(tmp_path, backend):
    with ProcessPoolExecutor(2, get_context("fork")) as pool:
        first, second = pool.map(run_briefly, [backend] * 2, [tmp_path / "a", tmp_path / "b"])
    assert first.verdict == second.verdict == "identical"
    assert first.weights_sha256 == second.weights_sha256


def test_a_record_holds_tuning_settings_but_no_secret_or_home(train, monkeypatch, tmp_path):
    for name, value in {"NCCL_ALGO": "Ring", "BYTEPS_TOKEN": "hunter2", "HOME": str(tmp_path)}.items():
        monkeypatch.setenv(name, value)
    shutil.copytree(ROOT / "bench/harness/workloads/mnist_sample", tmp_path / "data")
    run = train(f"steps=1 dataset=mnist data_dir={tmp_path}/data")
    assert run.record.environment["settings"]["NCCL_ALGO"] == "Ring"
    assert run["data_dir"] == "~/data"
    assert "hunter2" not in (run.folder / "run.json").read_text()
