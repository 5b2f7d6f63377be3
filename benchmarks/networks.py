"""Whether `network` finds the faults that it is given, and leaves a healthy cluster alone."""

import contextlib
import io
import os
import random
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from bench.config.compose import compose
from bench.launch.launcher import Launcher
from bench.launch.network_test import run_network_test
from benchmarks.harness import module_output, report

_MBITS = 200
_CASES = [
    (),
    ("send",),
    ("receive",),
    ("latency",),
    ("compute",),
    ("send", "latency"),
    ("receive", "compute"),
    ("send", "receive"),
]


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
    launcher = Miswired(faults)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stderr(io.StringIO()):
        return run_network_test(launcher.prepare(config), Path(scratch), launcher)


def network(rounds):
    """20 emulated clusters of 4 to 8 hosts for each fault: the share in which just the faults are named"""
    pick, trials = random.Random(0), max(rounds, 20)
    for kinds in _CASES:
        right = 0
        for _ in range(trials):
            hosts = pick.randint(4, 8)
            faults = set(map(Fault, kinds, pick.sample(range(hosts), len(kinds))))
            right += set(map(Fault.of, measured_with(faults, hosts).outliers)) == faults
        report(f"{' and '.join(kinds) or 'healthy'}, of {trials}", right / trials, at_least=0.95)
    sound = sum(not measured_with((), pick.randint(4, 8), "link=10gbit").outliers for _ in range(trials))
    report(
        f"healthy, on links too fast for {len(os.sched_getaffinity(0))} cores", sound / trials, at_least=0.95
    )


def network_time(rounds):
    """`network` as a user starts it, on emulated 200 Mbit/s links: its seconds"""
    for hosts in (4, 8, 16):
        with tempfile.TemporaryDirectory() as scratch:
            started = time.perf_counter()
            line = f"network launcher=emulated link={_MBITS}mbit nodes={hosts}"
            module_output("bench", *line.split(), f"out={scratch}")
            seconds = time.perf_counter() - started
        report(f"{hosts} hosts", seconds, at_most=60, form=".1f")
