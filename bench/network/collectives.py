"""Times all-reduce, all-gather and reduce-scatter by size, with the definitions of nccl-tests."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from bench.network.links import Wire
from bench.records.network import Collective
from bench.system.collectives import all_reduce, barrier

_SIZES = [2**power for power in range(12, 29, 2)]
# The sizes end with the first that takes this much longer than the smallest.
_LAST_SECONDS = 0.25
_TIMED_SECONDS, _MOST_ITERATIONS = 0.2, 20
_ALIGNMENT = 16  # bytes
_PERIOD = 251  # a prime, so that a block in the wrong place has other values
# torch 2.14 deprecates the second names, and 2.9 lacks the first.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


@dataclass(frozen=True)
class _Timed:
    """A collective that is ready to run, with the tensor that it fills and what that should then hold."""

    run: Callable[[], object]
    result: Tensor
    expected: Tensor


def measure_collectives(wire: Wire, after_size: Callable[[], None]) -> Iterator[Collective]:
    """Yield a row for each collective and size of the whole array. All ranks must call it."""
    ranks = dist.get_world_size()
    for name, (make, passes) in _COLLECTIVES.items():
        quickest = float("inf")
        for share in shares(ranks):
            seconds, wrong = _time(make(wire, _pattern(wire, ranks, share)), wire)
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


def _time(case: _Timed, wire: Wire) -> tuple[float, int]:
    """Return the mean seconds over iterations and ranks, and the wrong elements of one iteration before."""

    def mean_seconds(iterations: int) -> float:
        barrier()
        started = time.perf_counter()
        for _ in range(iterations):
            case.run()
        wire.synchronize()
        seconds = torch.tensor([time.perf_counter() - started], dtype=torch.float64)
        return float(all_reduce(seconds)) / iterations / dist.get_world_size()

    first = mean_seconds(1)
    wrong = int(all_reduce((case.result != case.expected).sum().cpu()))
    return mean_seconds(max(1, min(int(_TIMED_SECONDS / first), _MOST_ITERATIONS))), wrong


def _pattern(wire: Wire, ranks: int, share: int) -> Tensor:
    """Return a row of whole numbers for each rank. Rank r gives r + 1 times them, so all sums are exact."""
    period = torch.arange(1, _PERIOD + 1, dtype=torch.float32, device=wire.device)
    return period.repeat(ranks * share // _PERIOD + 1)[: ranks * share].view(ranks, share)


def _summed(pattern: Tensor) -> int:
    """Return 1 + 2 + ... + the number of ranks."""
    return len(pattern) * (len(pattern) + 1) // 2


def _all_reduce_case(wire: Wire, pattern: Tensor) -> _Timed:
    own = pattern * (dist.get_rank() + 1)
    return _Timed(partial(dist.all_reduce, own, group=wire.group), own, pattern.mul_(_summed(pattern)))


def _all_gather_case(wire: Wire, pattern: Tensor) -> _Timed:
    expected = pattern.mul_(torch.arange(1, len(pattern) + 1, device=wire.device)[:, None])
    result, own = torch.zeros_like(expected), expected[dist.get_rank()].clone()
    return _Timed(partial(_all_gather, result.view(-1), own, group=wire.group), result, expected)


def _reduce_scatter_case(wire: Wire, pattern: Tensor) -> _Timed:
    expected = pattern[dist.get_rank()] * _summed(pattern)
    result, own = torch.zeros_like(expected), pattern.mul_(dist.get_rank() + 1).view(-1)
    return _Timed(partial(_reduce_scatter, result, own, group=wire.group), result, expected)


# With the times that each passes the array around a ring.
_COLLECTIVES = {
    "all_reduce": (_all_reduce_case, 2),
    "all_gather": (_all_gather_case, 1),
    "reduce_scatter": (_reduce_scatter_case, 1),
}
