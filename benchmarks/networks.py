"""Whether `network` finds the faults that it is given, and leaves a healthy cluster alone."""

import contextlib
import io
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from unittest import mock

import torch.distributed as dist

from bench.config.compose import compose
from bench.launch.launcher import Launcher
from bench.launch.network_test import run_network_test
from bench.network import compute
from benchmarks.figures import Figure
from benchmarks.harness import interleaved, module_output

_MBITS = 200
_KINDS = {
    "send": "a host that sends at half the rate",
    "receive": "a host that receives at half the rate",
    "latency": "a host with 5 ms more delay",
    "compute": "a rank at two thirds of the pace",
}
_TRIALS = 20


@dataclass(frozen=True)
class Fault:
    kind: str  # send, receive, latency or compute
    host: int

    @classmethod
    def of(cls, outlier):
        return cls(outlier.direction or outlier.what, outlier.host)


class Miswired(Launcher):
    """No key makes a link slow in one direction alone."""

    def __init__(self, faults):
        super().__init__()
        self._faults = [fault for fault in faults if fault.kind in ("send", "receive")]

    @contextlib.contextmanager
    def deploy(self, spec):
        with super().deploy(spec) as deployment:
            for fault in self._faults:
                deployment.network.shape(fault.host, spec.links[fault.host].bits_per_second / 2, [fault.kind])
            yield deployment


def measured_with(faults, hosts, *overrides):
    """The record of emulated hosts with those faults: half the rate, 5 ms more, or 2/3 of a paced speed."""
    delays = ",".join("5ms" if Fault("latency", host) in faults else "0ms" for host in range(hosts))
    paces = ",".join(f"{{step:0,rank:{f.host},times:1.5}}" for f in faults if f.kind == "compute")
    line = f"backend=allreduce launcher=emulated nodes={hosts} link={_MBITS}mbit link_delay=[{delays}]"
    config = compose([*line.split(), "paced=true", "paced_speed=3200", f"pace_changes=[{paces}]", *overrides])
    return _measured(config, faults)


def _measured(config, faults):
    launcher = Miswired(faults)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        return run_network_test(launcher.prepare(config), Path(scratch), launcher)


def network_faults(rounds):
    """Emulated clusters of 4 to 8 hosts: those in which `network` names just the faults that are there"""
    pick = random.Random(0)
    cases = {"no fault": [()]} | {text: [(kind,)] for kind, text in _KINDS.items()}
    cases["two of those at once"] = list(itertools.combinations_with_replacement(_KINDS, 2))
    for name, choices in cases.items():
        right = []
        for kinds in itertools.islice(itertools.cycle(choices), _TRIALS):
            hosts = pick.randint(4, 8)
            faults = set(map(Fault, kinds, pick.sample(range(hosts), len(kinds))))
            right.append(set(map(Fault.of, measured_with(faults, hosts).outliers)) == faults)
        yield Figure.counting(name, right, at_least=0.95)
    sound = [not measured_with((), pick.randint(4, 8), "link=10gbit").outliers for _ in range(_TRIALS)]
    yield Figure.counting("no fault, on 10 Gbit/s links that the cores cannot fill", sound, at_least=0.95)


def network_compute(rounds):
    """Two ranks that really compute, each on a core of its own"""

    def named(slowed):
        with (
            mock.patch.object(compute, "confirmed", partial(_on_its_own_core, compute.confirmed, slowed)),
            mock.patch("bench.launch.network_test.measure_collectives", return_value=[]),
        ):
            record = _measured(
                compose(["backend=allreduce", "device=cpu", "nodes=1", "nproc_per_node=2"]), ()
            )
        return [outlier.rank for outlier in record.outliers]

    right = [named(trial % 2) == [trial % 2] for trial in range(_TRIALS)]
    yield Figure.counting("a real rank that loses a third of its core", right, at_least=0.95)
    yield Figure.counting(
        "two real ranks, and no fault", [not named(None) for _ in range(_TRIALS)], at_least=0.95
    )


def _on_its_own_core(speeds, slowed, measure):
    """Linux gives a process at niceness 3 a third of a core that it shares."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[dist.get_rank()]})
    if dist.get_rank() != slowed:
        return speeds(measure)
    with subprocess.Popen(["nice", "-n", "3", sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return speeds(measure)
        finally:
            busy.kill()


def network_time(rounds):
    """`network` as a user starts it, on emulated 200 Mbit/s links"""

    def seconds(hosts):
        with tempfile.TemporaryDirectory() as scratch:
            started = time.perf_counter()
            line = f"network launcher=emulated link={_MBITS}mbit nodes={hosts}"
            module_output("bench", *line.split(), f"out={scratch}")
            return time.perf_counter() - started

    for hosts, found in interleaved({n: partial(seconds, n) for n in (4, 8, 16)}, min(rounds, 3)).items():
        yield Figure(f"seconds of network on {hosts} hosts", found, ".0f", at_most=60)
