"""Helpers that several test files share."""

import dataclasses
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import seaborn  # noqa: F401 (so that forked commands find it loaded)
import torch

import bench.cli.execute
import bench.launch.cluster.joining  # noqa: F401 (likewise)
from bench.cli import main
from bench.config.compose import compose
from bench.harness.faults.engines import FaultyEngine
from bench.harness.memory import MemoryMeter
from bench.launch.deployment import deploy_locally
from bench.launch.prepare import prepare
from bench.launch.processes import NAME_VARIABLE
from bench.launch.supervision import run_processes
from bench.launch.worker import process_group
from bench.parallel.adapter import ReplicaEngine
from bench.parallel.engine import EngineConfig
from bench.parallel.serial import SerialReplica
from bench.system import namespaces
from bench.system.patching import around

ROOT = Path(__file__).parent.parent
LOSSLESS = ["allreduce", "bucketed", "ddp", "byteps", "byteps_optimizer", "byteps_ddp"]
LOSSY = ["ddp_fp16", "ddp_powersgd"]
DEEPSPEED = [f"deepspeed backend.stage={stage}" for stage in (1, 2, 3)]
SHARDED = ["fsdp", "zero", *DEEPSPEED]


def exhaustive(*values):
    """A case that only `make test-all` runs."""
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def first_of(cases, count=1):
    """`make test` runs the first few, and `make test-all` every one."""
    cases = list(cases)
    return cases[:count] + [
        exhaustive(*case) if isinstance(case, tuple) else exhaustive(case) for case in cases[count:]
    ]


def matrix(rows, columns):
    """Every pair, for `make test-all`. `make test` runs a diagonal, which has each row and each column."""
    rows, columns = list(rows), list(columns)
    diagonal = {(n % len(rows), n % len(columns)) for n in range(max(len(rows), len(columns)))}
    return [
        (row, column) if (r, c) in diagonal else exhaustive(row, column)
        for r, row in enumerate(rows)
        for c, column in enumerate(columns)
    ]


def on_every_rank(line, body, logs, build=None, timeout=120):
    """Run `body(spec, rank)` in each of a run's workers, beside its services. Returns the results by rank."""
    spec = prepare(compose(line.split()))
    if spec.backend.runtime:
        spec.backend.runtime.prepare(spec.config)
    results = {}
    with deploy_locally(spec) as deployment:

        def worker(rank, send):
            torch.set_num_threads(1)
            with process_group(spec, deployment, rank):
                send({rank: body(spec, rank)})
                torch.distributed.barrier()

        processes = deployment.processes(worker)
        if build:
            other = {"PYTHONPATH": str(build), "LOCKSTEP_BYTEPS_BUILD": str(build)}
            processes = [dataclasses.replace(p, environment={**p.environment, **other}) for p in processes]
        run_processes(processes, logs, timeout, results.update)
    return [results[rank] for rank in sorted(results)]


def engine_of(model):
    """One that exchanges nothing."""
    engine, options = ReplicaEngine(model), EngineConfig(range(1), (1,))
    engine.drive(SerialReplica(model, torch.optim.SGD(model.parameters()), options), options)
    return engine


def lockstep(*arguments, cwd, **options):
    """The command in a new interpreter."""
    command = [sys.executable, "-m", "bench", *arguments]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=600, **options)


def start_command(*arguments, cwd, output, before=lambda: None):
    """The command in a forked process, which spares it the import of torch. `output` is a descriptor."""

    def command():
        before()
        os.chdir(cwd)
        sys.stdout = os.fdopen(output, "w", buffering=1, encoding="utf-8")
        sys.stderr = os.fdopen(os.dup(output), "w", buffering=1, encoding="utf-8")  # as 2>&1 gives
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it as ignored
        sys.exit(main(arguments))

    process = multiprocessing.get_context("fork").Process(target=command)
    process.start()
    return process


def run_command(*arguments, cwd, **options):
    """Its exit status, and all that it printed."""
    with tempfile.TemporaryFile("w+") as printed:
        process = start_command(*arguments, cwd=cwd, output=printed.fileno(), **options)
        process.join()
        printed.seek(0)
        return process.exitcode, printed.read()


def at(step, ranks, change):
    """Inject `change(gradients, parameters)` after one step's exchange, on some ranks."""

    class Once(FaultyEngine):
        steps = 0

        def spoil(self, gradients):
            if self.steps == step and self.spec.ranks[0] in ranks:
                with torch.no_grad():
                    change(gradients, self.parameters)
            self.steps += 1

    return Once.inject


def before_each_step(act):
    """Inject `act(spec, step)`."""

    def inject(spec):  # in the worker, so nothing needs undoing
        @around(MemoryMeter, "before_step")
        def _(original, meter, step):
            act(spec, step.index)
            original(meter, step)

        return spec

    return inject


def when_rank_reaches(rank, step, act):
    """Inject `act()` as that step begins."""
    return before_each_step(lambda spec, now: now == step and rank in spec.ranks and act())


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_steps(folder, count):
    return (folder / "steps.csv").exists() and len((folder / "steps.csv").read_text().splitlines()) > count


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def named_children(pid):
    """A launcher's workers and services, by name."""
    return {p.environ().get(NAME_VARIABLE, p.name()): p for p in psutil.Process(pid).children()}


def mount_privately(*arguments):
    """For this process and its children alone. It must be root, if only of a user namespace."""
    namespaces.unshare(namespaces.NEW_MOUNT)
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", *map(str, arguments)], check=True)


def with_small_disk(path, size):
    namespaces.unshare_user(as_root=True)
    mount_privately("-t", "tmpfs", "-o", f"size={size}", "tmpfs", path)


def suspend(launchers, seconds, folder):
    """Stop them with all their processes, as Slurm does. Returns once their run has gone on, or ended."""
    processes = [psutil.Process(launcher.pid) for launcher in launchers]
    processes += [child for process in processes for child in process.children(recursive=True)]
    for process in processes:
        process.suspend()
    time.sleep(seconds)
    steps = len((folder / "steps.csv").read_text().splitlines())
    for process in processes:
        with suppress(psutil.NoSuchProcess):  # a launcher that gives up ends the others
            process.resume()
    until(lambda: has_steps(folder, steps + 50) or not all(launcher.is_alive() for launcher in launchers))
