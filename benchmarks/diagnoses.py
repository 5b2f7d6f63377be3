"""How often a healthy run is given a cause for its speed, and whether a slow rank still is."""

import multiprocessing
import random
import time
from contextlib import contextmanager, nullcontext

from benchmarks.figures import Figure
from benchmarks.harness import launch

_HEALTHY = [
    *(f"backend={backend}" for backend in ("allreduce", "bucketed", "ddp", "byteps")),
    *("backend=serial", "nodes=1", "nodes=3", "nodes=4 backend=byteps", "nodes=3 global_batch=128"),
    "model=branchnet",
]


def diagnoses(rounds):
    """Healthy local runs of 189 steps, alone and beside a busy process: those that name a cause"""
    for name, neighbour in (("alone", nullcontext), ("beside a busy process", _busy_cpu)):
        found = []
        for seed, line in enumerate(_HEALTHY * rounds):
            with neighbour(seed):
                found.append(launch(f"{line} steps=189"))
        blaming = [bool(record.shift and record.shift.cause == "network") for record in found]
        naming = [bool(record.straggler or (record.shift and record.shift.host)) for record in found]
        yield Figure.counting(f"healthy, {name}: the network is blamed", blaming, at_most=0)
        yield Figure.counting(f"healthy, {name}: a rank is blamed", naming, at_most=0.05)
        yield Figure.counting(f"healthy, {name}: a shift is reported", [bool(run.shift) for run in found])
    line = "paced=true paced_speed=1600 steps=30 pace_changes=[{step:0,rank:1,times:2.5}]"
    found = [launch(line).straggler for _ in range(2 * rounds)]
    named = [bool(straggler and straggler.rank == 1) for straggler in found]
    yield Figure.counting("one rank is 2.5 times slower: the slow rank is blamed", named)


@contextmanager
def _busy_cpu(seed):
    """For every second seed it is busy throughout, and for the others it comes and goes."""

    def spin():
        pick = random.Random(seed)
        while True:
            until = time.monotonic() + pick.uniform(0.3, 2)
            while time.monotonic() < until:
                pass
            time.sleep(pick.uniform(0.3, 2) if (seed + seed // len(_HEALTHY)) % 2 else 0)

    process = multiprocessing.get_context("fork").Process(target=spin, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()
