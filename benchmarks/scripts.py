"""What `check` costs."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from bench.config.check import SCRIPTS, CheckConfig
from benchmarks import ROOT
from benchmarks.figures import Figure, ratios
from benchmarks.harness import interleaved

_TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
_TIMES, _SECONDS_MORE = 4, 10


class Cost(NamedTuple):
    seconds: float
    memory: int  # the most that all processes had at once
    disk: int  # likewise, of scratch files and the record


def checking_scripts(rounds):
    """check on two ranks, beside the same updates of the script under torchrun"""
    steps = CheckConfig.steps  # the script runs by itself first, which fetches what a check may not download
    for script in ("no_set_epoch.py", "no_loader.py", "resnet18.py", "distilgpt2.py"):
        variants = {
            "alone": partial(_cost, f"{_TORCHRUN} -m benchmarks.stopped {steps} {script}"),
            "checked": partial(_cost, f"-m bench check -- {script}"),
        }
        costs = interleaved(variants, min(rounds, 3))
        alone, checked = ([cost.seconds for cost in costs[name]] for name in variants)
        yield Figure(f"{script}: seconds by itself", alone, ".1f")
        yield Figure(f"{script}: seconds of the check", checked, ".1f")
        cost = ratios([seconds - _SECONDS_MORE for seconds in checked], alone)
        what = f"{script}: the check's time, less {_SECONDS_MORE} s to start, over the script's"
        yield Figure(what, cost, at_most=_TIMES)


def long_check(rounds):
    """check on distilgpt2, for ten times the default steps"""
    short, long = (
        _cost(f"-m bench check network=true steps={steps} -- distilgpt2.py", is_sampled=True)
        for steps in (CheckConfig.steps, 10 * CheckConfig.steps)
    )
    for what in ("memory", "disk"):
        yield Figure(f"peak {what} for {CheckConfig.steps} updates, in GB", [getattr(short, what) / 1e9])
        growth = getattr(long, what) / getattr(short, what)
        yield Figure(f"peak {what} for ten times as many, over that", [growth], at_most=1.1)


def _cost(command, is_sampled=False):
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryFile("w+") as printed:
        work = shutil.copytree(SCRIPTS, Path(scratch, "scripts"))
        variables = os.environ | {"TMPDIR": scratch, "PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
        started, memory, disk = time.perf_counter(), 0, 0
        process = psutil.Popen(
            [sys.executable, *command.split()],
            cwd=work,
            env=variables,
            stdout=printed,
            stderr=subprocess.STDOUT,
        )
        while is_sampled and process.poll() is None:
            with suppress(psutil.Error, OSError):
                memory = max(memory, sum(p.memory_info().rss for p in (process, *process.children(True))))
                disk = max(disk, sum(path.stat().st_size for path in Path(scratch).rglob("*")))
            time.sleep(0.1)
        if process.wait():
            printed.seek(0)
            raise SystemExit(f"{command} failed:\n{printed.read()}")
        return Cost(time.perf_counter() - started, memory, disk)
