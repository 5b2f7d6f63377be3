"""These parts count how often a run's summary, `compare` and `network` blame the right thing."""

import dataclasses
import io
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext, redirect_stderr
from pathlib import Path
from typing import Self
from unittest import mock

import torch.distributed as dist

from bench.config.hydra_config import compose
from bench.launch import network_test
from bench.launch.deployment import Deployment, Launcher
from bench.launch.spec import Spec
from bench.network import compute
from bench.records import Outlier
from bench.records.benchmark import Figure
from bench.records.network import NetworkRecord
from bench.report.compare import is_regression
from bench.report.ranking import speed_ratio
from bench.report.runs import Repeats, Run
from bench.studies.benchmarks.launching import launch
from bench.system.scratch import scratch_folder

_HEALTHY = [
    *(f"backend={backend}" for backend in ("allreduce", "bucketed", "ddp", "byteps")),
    *("backend=serial", "nodes=1", "nodes=3", "nodes=4 backend=byteps", "nodes=3 global_batch=128"),
    "model=branchnet",
]
_GATE = 0.05
_KINDS = {
    "send": "a host that sends at half the rate",
    "receive": "a host that receives at half the rate",
    "latency": "a host with 5 ms more delay",
    "compute": "a rank at two thirds of the pace",
}
_LEAST_RIGHT = 0.95


def healthy_runs(rounds: int, steps: int) -> Iterator[Figure]:
    """Count the healthy runs that are given a cause for their speed, alone and beside a busy process."""
    for name, is_beside in (("alone", False), ("beside a busy process", True)):
        found = []
        for seed, line in enumerate(_HEALTHY * rounds):
            with _busy_process(seed) if is_beside else nullcontext():
                found.append(launch(f"{line} steps={steps}"))
        network = [bool(record.shift and record.shift.cause == "network") for record in found]
        rank = [bool(record.straggler or (record.shift and record.shift.host)) for record in found]
        yield Figure.counting(f"healthy, {name}: the network is blamed", network, at_most=0)
        yield Figure.counting(f"healthy, {name}: a rank is blamed", rank, at_most=0.05)
        yield Figure.counting(f"healthy, {name}: a shift is reported", [bool(run.shift) for run in found])


@contextmanager
def _busy_process(seed: int) -> Iterator[None]:
    """Keep a core busy: throughout for half of the seeds, and now and then for the others."""
    # Each set-up meets both kinds, in alternate rounds.
    takes_breaks = (seed + seed // len(_HEALTHY)) % 2

    def spin() -> None:
        pick = random.Random(seed)
        while True:
            until = time.monotonic() + pick.uniform(0.3, 2)
            while time.monotonic() < until:
                pass
            time.sleep(pick.uniform(0.3, 2) if takes_breaks else 0)

    process = multiprocessing.get_context("fork").Process(target=spin, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


def slow_rank(rounds: int) -> Iterator[Figure]:
    line = "paced=true paced_speed=1600 steps=30 pace_changes=[{step:0,rank:1,times:2.5}]"
    found = [launch(line).straggler for _ in range(rounds)]
    named = [bool(straggler and straggler.rank == 1) for straggler in found]
    yield Figure.counting("one rank is 2.5 times slower: the slow rank is blamed", named)


def false_alarms(rounds: int, launches: int) -> Iterator[Figure]:
    """Launch one config `launches` times a round, and `compare` the two sides of every window of them."""
    runs = [Run(Path(), launch("steps=16")) for _ in range(launches * rounds)]
    for count in (6, 10, 30):
        windows = [runs[start : start + 2 * count] for start in range(len(runs) - 2 * count + 1)]
        if not windows:
            break
        orders = {
            "in turns": [(window[::2], window[1::2]) for window in windows],
            "A, then B": [(window[:count], window[count:]) for window in windows],
        }
        for order, sides in orders.items():
            case = f"{count} launches a side, {order}"
            speeds = list(filter(None, (speed_ratio(Repeats(a), Repeats(b)) for a, b in sides)))
            assert len(speeds) == len(sides), "16 steps are enough to be timed"
            faster = [not speed.low <= 1 <= speed.high for speed in speeds]
            failed = [is_regression(speed, _GATE) for speed in speeds]
            caught = [is_regression(dataclasses.replace(s, high=0.8 * s.high), _GATE) for s in speeds]
            yield Figure.counting(f"{case}: one side is wrongly called faster", faster, at_most=0.05)
            yield Figure.counting(f"{case}: a gate at 5% wrongly fails", failed, at_most=0.05)
            yield Figure.counting(f"{case}: it catches a 20% slowdown", caught)


@dataclasses.dataclass(frozen=True)
class Defect:
    """What is wrong with a host."""

    kind: str  # one of `_KINDS`
    host: int

    @classmethod
    def of(cls, outlier: Outlier) -> Self:
        return cls(outlier.direction or outlier.what, outlier.host)


def measured_with(defects: Collection[Defect], hosts: int, *overrides: str) -> NetworkRecord:
    """Run `network` on emulated hosts with paced compute and these defects."""

    class Miswired(Launcher):
        """A launcher whose links are slow in one direction alone, which no key can ask for."""

        @contextmanager
        def deploy(self, spec: Spec) -> Iterator[Deployment]:
            with super().deploy(spec) as deployment:
                assert deployment.network, "only emulated links can be shaped"
                for defect in defects:
                    if defect.kind in ("send", "receive"):
                        rate = spec.links[defect.host].bits_per_second / 2
                        deployment.network.shape(defect.host, rate, [defect.kind])
                yield deployment

    delays = ",".join("5ms" if Defect("latency", host) in defects else "0ms" for host in range(hosts))
    paces = ",".join(f"{{step:0,rank:{one.host},times:1.5}}" for one in defects if one.kind == "compute")
    links = f"launcher=emulated nodes={hosts} link=200mbit link_delay=[{delays}]"
    pace = f"paced=true paced_speed=3200 pace_changes=[{paces}]"
    return _test_network(Miswired(), *links.split(), *pace.split(), *overrides)


def _test_network(launcher: Launcher, *overrides: str) -> NetworkRecord:
    config = compose(["backend=allreduce", *overrides])
    with scratch_folder() as folder, redirect_stderr(io.StringIO()):
        return network_test.run_network_test(launcher.prepare(config), folder, launcher)


def emulated_defects(trials: int) -> Iterator[Figure]:
    """Place each kind of defect at random in clusters of 4 to 8 hosts, and count the exact answers."""
    pick = random.Random(0)
    cases: dict[str, list[tuple[str, ...]]] = {"no fault": [()]}
    cases |= {text: [(kind,)] for kind, text in _KINDS.items()}
    cases["two of those at once"] = list(itertools.combinations_with_replacement(_KINDS, 2))
    for name, choices in cases.items():
        right = []
        for kinds in itertools.islice(itertools.cycle(choices), trials):
            hosts = pick.randint(4, 8)
            defects = set(map(Defect, kinds, pick.sample(range(hosts), len(kinds))))
            right.append(set(map(Defect.of, measured_with(defects, hosts).outliers)) == defects)
        yield Figure.counting(name, right, at_least=_LEAST_RIGHT)
    sound = [not measured_with((), pick.randint(4, 8), "link=10gbit").outliers for _ in range(trials)]
    what = "no fault, on 10 Gbit/s links that the cores cannot fill"
    yield Figure.counting(what, sound, at_least=_LEAST_RIGHT)


def slowed_core(trials: int) -> Iterator[Figure]:
    """Count the right answers for two ranks that really compute, each on a core of its own."""
    right = [_ranks_blamed(slowed=trial % 2) == [trial % 2] for trial in range(trials)]
    yield Figure.counting("a real rank that loses a third of its core", right, at_least=_LEAST_RIGHT)
    sound = [not _ranks_blamed(slowed=None) for _ in range(trials)]
    yield Figure.counting("two real ranks, and no fault", sound, at_least=_LEAST_RIGHT)


def _ranks_blamed(slowed: int | None) -> list[int | None]:
    """Run `network` with each rank pinned to a core, which the slowed one shares while it is measured."""
    confirmed = compute.confirmed

    def on_its_own_core(measure: Callable[[], float]) -> list[float]:
        os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[dist.get_rank()]})
        if dist.get_rank() != slowed:
            return confirmed(measure)
        # Linux gives a process at niceness 3 a third of a core that it shares.
        with subprocess.Popen(["nice", "-n", "3", sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return confirmed(measure)
            finally:
                busy.kill()

    with (
        mock.patch.object(compute, "confirmed", on_its_own_core),
        mock.patch.object(network_test, "measure_collectives", return_value=[]),  # only to save time
    ):
        record = _test_network(Launcher(), "device=cpu", "nodes=1", "nproc_per_node=2")
    return [outlier.rank for outlier in record.outliers]
