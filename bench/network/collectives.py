"""Times all-reduce, all-gather and reduce-scatter by size, with the definitions of nccl-tests."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from bench.network.links import Wire
from bench.records.network import Collective
from bench.system.collectives import all_reduce, barrier

_PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1}  # of the array around a ring
_SIZES = [2**power for power in range(12, 29, 2)]
# The sizes end with the first that takes this much longer than the smallest.
_LAST_SECONDS = 0.25
_TIMED_SECONDS, _MOST_ITERATIONS = 0.2, 20
_ALIGNMENT = 16  # bytes
_PERIOD = 251  # a prime, so that a block in the wrong place has other values
# torch 2.14 deprecates the second names, and 2.11 lacks the first.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def measure_collectives(wire: Wire, after_size: Callable[[], None]) -> Iterator[Collective]:
    """Yield a row for each collective and size of the whole array. All ranks must call it."""
    ranks = dist.get_world_size()
    for name, passes in _PASSES.items():
        quickest = float("inf")
        for share in shares(ranks):
            seconds, wrong = _time(name, wire, share)
            size = 4 * ranks * share
            algbw = size / seconds
            yield Collective(name, size, seconds, algbw, algbw * passes * (ranks - 1) / ranks, wrong)
            after_size()
            quickest = min(quickest, seconds)
            if seconds > quickest + _LAST_SECONDS:
                break


def shares(ranks: int) -> list[int]:
    """Return one rank's float32 elements at each size, trimmed to a multiple of 16 bytes as in nccl-tests.

    NCCL copies blocks that are not so aligned more slowly, which would make the network seem slow.
    """
    return [size // (_ALIGNMENT * ranks) * _ALIGNMENT // 4 for size in _SIZES]


def _time(name: str, wire: Wire, share: int) -> tuple[float, int]:
    """Return the mean seconds over iterations and ranks, and the wrong elements of one iteration before."""
    run, result, expected = _set_up(name, wire, share)

    def mean_seconds(iterations: int) -> float:
        barrier()
        started = time.perf_counter()
        for _ in range(iterations):
            run(group=wire.group)
        wire.synchronize()
        seconds = torch.tensor([time.perf_counter() - started], dtype=torch.float64)
        return float(all_reduce(seconds)) / iterations / dist.get_world_size()

    first = mean_seconds(1)
    wrong = int(all_reduce((result != expected).sum().cpu()))
    return mean_seconds(max(1, min(int(_TIMED_SECONDS / first), _MOST_ITERATIONS))), wrong


def _set_up(name: str, wire: Wire, share: int) -> tuple[Callable[..., object], Tensor, Tensor]:
    """Return a collective that is ready to run, the tensor that it fills, and what that should then hold.

    The array has a row of whole numbers for each rank. Rank r gives r + 1 times them, so all sums are exact.
    """
    rank, ranks = dist.get_rank(), dist.get_world_size()
    period = torch.arange(1, _PERIOD + 1, dtype=torch.float32, device=wire.device)
    pattern = period.repeat(ranks * share // _PERIOD + 1)[: ranks * share].view(ranks, share)
    summed = sum(range(1, ranks + 1))
    if name == "all_reduce":
        result = pattern * (rank + 1)
        return partial(dist.all_reduce, result), result, pattern.mul_(summed)
    if name == "all_gather":
        expected = pattern.mul_(torch.arange(1, ranks + 1, device=wire.device)[:, None])
        result = torch.zeros_like(expected)
        return partial(_all_gather, result.view(-1), expected[rank].clone()), result, expected
    expected = pattern[rank] * summed
    result = torch.zeros_like(expected)
    return partial(_reduce_scatter, result, pattern.mul_(rank + 1).view(-1)), result, expected
