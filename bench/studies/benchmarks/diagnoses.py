"""These parts count the false alarms of a run's summary and of `compare`, and the true ones."""

import dataclasses
import multiprocessing
import random
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from bench.records.benchmark import Figure
from bench.report.compare import is_regression
from bench.report.ranking import speed_ratio
from bench.report.runs import Repeats, Run
from bench.report.statistics import Estimate
from bench.studies.benchmarks.launching import launch

_HEALTHY = [
    *(f"backend={backend}" for backend in ("allreduce", "bucketed", "ddp", "byteps")),
    *("backend=serial", "nodes=1", "nodes=3", "nodes=4 backend=byteps", "nodes=3 global_batch=128"),
    "model=branchnet",
]
_GATE = 0.05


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


def slow_rank(rounds: int) -> Iterator[Figure]:
    """Count the runs with one slow rank in which that rank is blamed."""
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
            speeds = [_speed_ratio(a, b) for a, b in sides]
            faster = [not speed.low <= 1 <= speed.high for speed in speeds]
            failed = [is_regression(speed, _GATE) for speed in speeds]
            caught = [is_regression(dataclasses.replace(s, high=0.8 * s.high), _GATE) for s in speeds]
            yield Figure.counting(f"{case}: one side is wrongly called faster", faster, at_most=0.05)
            yield Figure.counting(f"{case}: a gate at 5% wrongly fails", failed, at_most=0.05)
            yield Figure.counting(f"{case}: it catches a 20% slowdown", caught)


def _speed_ratio(a: list[Run], b: list[Run]) -> Estimate:
    ratio = speed_ratio(Repeats(a), Repeats(b))
    assert ratio, "16 steps are enough to be timed"
    return ratio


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
