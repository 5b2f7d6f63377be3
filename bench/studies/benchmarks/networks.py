"""These parts count how often `network` finds the defects that it is given, and no others."""

import io
import itertools
import os
import random
import subprocess
import sys
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from functools import partial
from typing import Self
from unittest import mock

import torch.distributed as dist

from bench.config.hydra_config import compose
from bench.launch.deployment import Deployment, Launcher
from bench.launch.network_test import run_network_test
from bench.launch.spec import RunSpec
from bench.network import compute
from bench.records import Outlier
from bench.records.benchmark import Figure
from bench.records.network import NetworkRecord
from bench.system.scratch import scratch_folder

_KINDS = {
    "send": "a host that sends at half the rate",
    "receive": "a host that receives at half the rate",
    "latency": "a host with 5 ms more delay",
    "compute": "a rank at two thirds of the pace",
}
_LEAST_RIGHT = 0.95


@dataclass(frozen=True)
class Defect:
    """What is wrong with a host."""

    kind: str  # one of `_KINDS`
    host: int

    @classmethod
    def of(cls, outlier: Outlier) -> Self:
        return cls(outlier.direction or outlier.what, outlier.host)


class _Miswired(Launcher):
    """A launcher whose links are slow in one direction alone, which no key can ask for."""

    def __init__(self, defects: Collection[Defect]) -> None:
        super().__init__()
        self._defects = [defect for defect in defects if defect.kind in ("send", "receive")]

    @contextmanager
    def deploy(self, spec: RunSpec) -> Iterator[Deployment]:
        with super().deploy(spec) as deployment:
            for defect in self._defects:
                assert deployment.network, "only emulated links can be shaped"
                rate = spec.links[defect.host].bits_per_second / 2
                deployment.network.shape(defect.host, rate, [defect.kind])
            yield deployment


def measured_with(defects: Collection[Defect], hosts: int, *overrides: str) -> NetworkRecord:
    """Run `network` on emulated hosts with paced compute and these defects."""
    delays = ",".join("5ms" if Defect("latency", host) in defects else "0ms" for host in range(hosts))
    paces = ",".join(f"{{step:0,rank:{one.host},times:1.5}}" for one in defects if one.kind == "compute")
    links = f"launcher=emulated nodes={hosts} link=200mbit link_delay=[{delays}]"
    pace = f"paced=true paced_speed=3200 pace_changes=[{paces}]"
    return _test_network([*links.split(), *pace.split(), *overrides], _Miswired(defects))


def _test_network(overrides: Sequence[str], launcher: Launcher) -> NetworkRecord:
    config = compose(["backend=allreduce", *overrides])
    with scratch_folder() as folder, redirect_stderr(io.StringIO()):
        return run_network_test(launcher.prepare(config), folder, launcher)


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
    with (
        mock.patch.object(compute, "confirmed", partial(_on_its_own_core, compute.confirmed, slowed)),
        mock.patch("bench.launch.network_test.measure_collectives", return_value=[]),  # only to save time
    ):
        record = _test_network(["device=cpu", "nodes=1", "nproc_per_node=2"], Launcher())
    return [outlier.rank for outlier in record.outliers]


def _on_its_own_core(
    speeds: Callable[[Callable[[], float]], list[float]], slowed: int | None, measure: Callable[[], float]
) -> list[float]:
    """Pin this rank to a core, and call `speeds`. The slowed rank shares its core meanwhile."""
    os.sched_setaffinity(0, {sorted(os.sched_getaffinity(0))[dist.get_rank()]})
    if dist.get_rank() != slowed:
        return speeds(measure)
    # Linux gives a process at niceness 3 a third of a core that it shares.
    with subprocess.Popen(["nice", "-n", "3", sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return speeds(measure)
        finally:
            busy.kill()
