"""Measures how fast a rank computes, while all others do too. All ranks must call each function together."""

import time
from collections.abc import Callable
from statistics import median_high

import torch

from bench.system.collectives import all_gather_object, barrier

# Large enough to keep the device busy, and in the type that it trains in.
_MATRICES = {"cpu": (512, torch.float32), "cuda": (8192, torch.float16)}
_WINDOWS, _SECONDS = 12, 0.25
_MOST_TRIES, _LEVEL = 10, 0.95


def confirmed(measure: Callable[[], float]) -> list[float]:
    """Return each rank's best speed. All measure again until none lags behind the median.

    A virtual machine's core can lose a quarter of its speed to a neighbour, for many seconds. That would make
    a sound rank look slow, or hide a slow one beside it.
    """
    best = 0.0
    for _ in range(_MOST_TRIES):
        best = max(best, measure())
        speeds = all_gather_object(best)
        if min(speeds) >= _LEVEL * median_high(speeds):
            break
    return speeds


def flops(device: torch.device) -> float:
    """Return this rank's FLOP/s in a matrix product."""
    side, dtype = _MATRICES[device.type]
    left, right, product = torch.rand(3, side, side, dtype=dtype, device=device).sub_(0.5)
    synchronize = torch.get_device_module(device).synchronize

    def multiply() -> None:
        torch.mm(left, right, out=product)
        synchronize()

    return 2 * side**3 * calls_per_second(multiply)


def calls_per_second(work: Callable[[], None]) -> float:
    """Return the rate in the best of several windows, so that a passing disturbance does not count."""

    def window() -> float:
        started, calls = time.perf_counter(), 0
        while (seconds := time.perf_counter() - started) < _SECONDS:
            work()
            calls += 1
        return calls / seconds

    work()
    barrier()
    return max(window() for _ in range(_WINDOWS))
