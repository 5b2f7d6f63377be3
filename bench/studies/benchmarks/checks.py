"""These parts measure the time and the memory that `check` takes, on the example scripts."""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import bench
from bench.config.check import SCRIPTS, CheckConfig
from bench.errors import RunFailure
from bench.records import read_record
from bench.records.benchmark import Figure
from bench.studies.benchmarks import stopped
from bench.studies.benchmarks.launching import interleaved, ratios, time_python
from bench.system.scratch import scratch_folder

_TORCHRUN = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
_SECONDS_TO_START = 10


def check(rounds: int, script: str) -> Iterator[Figure]:
    """Set `check` on two ranks beside the same updates of the script under torchrun."""
    # The script runs by itself first, which fetches whatever a check may not download.
    by_itself = f"{_TORCHRUN} -m {stopped.__name__} {CheckConfig.steps} {script}"
    costs = interleaved(_cost, (by_itself, f"-m bench check device=cpu -- {script}"), rounds)
    alone, checked = ([cost["seconds"] for cost in side] for side in costs.values())
    yield Figure(f"{script}: seconds by itself", alone, ".1f")
    yield Figure(f"{script}: seconds of the check", checked, ".1f")
    what = f"{script}: the check's time, less {_SECONDS_TO_START} s to start, over the script's"
    yield Figure(what, ratios((seconds - _SECONDS_TO_START for seconds in checked), alone), at_most=4)


def longer_check(rounds: int, script: str, steps: int, network: str = "false") -> Iterator[Figure]:
    """Measure how the memory and the disk of a check grow with ten times as many updates."""
    keys = f"device=cpu network={network}"
    commands = [f"-m bench check {keys} steps={n} -- {script}" for n in (steps, 10 * steps)]
    costs = interleaved(partial(_cost, is_sampled=True), commands, rounds)
    for what in ("memory", "disk"):
        short, long = ([cost[what] for cost in side] for side in costs.values())
        yield Figure(f"peak {what} for {steps} updates, in GB", [size / 1e9 for size in short])
        yield Figure(f"peak {what} for ten times as many, over that", ratios(long, short), at_most=1.1)


def small_check(rounds: int, script: str) -> Iterator[Figure]:
    """Time the whole check of a small script that trains on simulated GPUs, once the simulator is built."""
    _seconds_on("simulated", script, steps=1)
    seconds = [_seconds_on("simulated", script, CheckConfig.steps) for _ in range(rounds)]
    yield Figure(f"{script}: seconds on simulated GPUs", seconds, ".1f", at_most=20)


def simulated_over_cpu(rounds: int, script: str, steps: int) -> Iterator[Figure]:
    """Set a check on simulated GPUs beside the same on the CPU. A model that it loads must be on disk."""
    sides = interleaved(lambda device: _seconds_on(device, script, steps), ("cpu", "simulated"), rounds)
    yield Figure(f"{script}: seconds on the CPU", sides["cpu"], ".1f")
    yield Figure(f"{script}: seconds on simulated GPUs", sides["simulated"], ".1f")
    yield Figure(f"{script}: simulated over the CPU", ratios(sides["simulated"], sides["cpu"]), at_most=3)


def _seconds_on(device: str, script: str, steps: int) -> float:
    """Time a check that passes. A script that left the device unused would flatter the simulator."""
    with scratch_folder() as out:
        seconds = _cost(f"-m bench check device={device} steps={steps} out={out} -- {script}")["seconds"]
        checked = read_record(out).script
    if not checked or checked.device != device:
        raise RunFailure(f"{script} did not train on device={device}. Time a script that takes a GPU.")
    return seconds


def _cost(command: str, is_sampled: bool = False) -> dict[str, float]:
    """Run a command in a copy of the example scripts, and return its seconds.

    Sampling slows it down, and adds the most bytes that all its processes, and its files, held at once.
    """
    peaks = {"memory": 0.0, "disk": 0.0}
    with scratch_folder(for_sockets=False) as scratch:

        def sample(resident: dict[int, int]) -> None:
            peaks["memory"] = max(peaks["memory"], sum(resident.values()))
            with suppress(OSError):  # a file was deleted meanwhile
                peaks["disk"] = max(peaks["disk"], sum(path.stat().st_size for path in scratch.rglob("*")))

        scripts = shutil.copytree(SCRIPTS, scratch / "scripts")
        root = str(Path(bench.__file__).parents[1])
        env = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": root, "GLOO_SOCKET_IFNAME": "lo"}
        seconds = time_python(command.split(), sample if is_sampled else None, 0.1, cwd=scripts, env=env)
    return peaks | {"seconds": seconds}
