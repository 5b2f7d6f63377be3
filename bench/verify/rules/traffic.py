"""The ranks should send about what their algorithm needs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench.verify.bounds import Reduction

# A generous allowance for the headers that a ring sends with one tensor, for each pair of ranks.
_HEADER_BYTES = 600


class Sent(NamedTuple):
    """The means over the steps that were counted."""

    bytes: float  # by all ranks
    passes: float  # of one rank


class NeededBytes:
    """What all ranks together must send in one step."""

    def __init__(
        self, reduction: Reduction, sizes: Sequence[int], gathered: int = 0, buffers: int = 0
    ) -> None:
        """`gathered` is the bytes of weights that a pass must gather, where they are sharded.

        `buffers` is the bytes that rank 0 may broadcast in each step.
        """
        self._reduction, self._gathered = reduction, gathered
        self._gradient = sum(sizes) * reduction.dtype.itemsize
        self._headers = _HEADER_BYTES * len(sizes) * reduction.ranks * (reduction.ranks - 1)
        self._broadcast = buffers * (reduction.ranks - 1)

    def for_step(self, passes: float) -> float:
        """By the algorithm, without compression."""
        sharding, ranks = self._reduction.sharding, self._reduction.ranks
        if not sharding.scatters:
            return (self._reduction.traffic + (ranks - 1 if sharding.stage else 0)) * self._gradient
        groups = ranks // sharding.ranks
        # A reduce-scatter, or an all-gather, sends each byte to all of a group's ranks but one.
        spread = groups * (sharding.ranks - 1)
        reduced = (spread + 2 * (groups - 1)) * self._gradient * (passes if sharding.each_pass else 1)
        return reduced + spread * (self._gathered * passes if sharding.shards_parameters else self._gradient)

    def notes(self, sent: Sent) -> Iterator[str]:
        reduction = self._reduction
        widened = (
            reduction.traffic * self._gradient * (8 / reduction.dtype.itemsize - 1) if reduction.exact else 0
        )
        if not (needed := self.for_step(sent.passes) + widened):
            return
        if reduction.sharding.scatters and sent.bytes - self._broadcast > 1.1 * needed:
            yield (
                f"The ranks sent {sent.bytes / needed:.1f} times the bytes that sharding needs: here a "
                "reduce-scatter is made of all-reduces. Over NCCL it may send less, and so be faster."
            )
        elif sent.bytes - self._broadcast - self._headers > 1.5 * needed:
            yield (
                f"The ranks sent {sent.bytes / needed:.1f} times the bytes that one exchange "
                "needs. The gradients are probably averaged twice, which is harmless but slow."
            )
