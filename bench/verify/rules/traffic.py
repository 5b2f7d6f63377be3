"""The ranks should send about what their algorithm needs."""

from collections.abc import Iterator, Sequence

from bench.verify.bounds import Reduction
from bench.verify.evidence import Evidence

# A generous allowance for the headers that a ring sends with one tensor, for each pair of ranks.
_HEADER_BYTES = 600


class SentBytes:
    """By all ranks in one step, from `first_step` on."""

    def __init__(
        self, reduction: Reduction, sizes: Sequence[int], first_step: int, gathered: int = 0, buffers: int = 0
    ) -> None:
        """`gathered` is the bytes of weights that a pass must gather, where they are sharded.

        `buffers` is the bytes that rank 0 may broadcast in each step.
        """
        self._reduction, self._gathered = reduction, gathered
        self._gradient = sum(sizes) * reduction.dtype.itemsize
        self._headers = _HEADER_BYTES * len(sizes) * reduction.ranks * (reduction.ranks - 1)
        self._broadcast = buffers * (reduction.ranks - 1)
        self._first_step = first_step
        self._bytes = self._steps = self._passes = 0
        self._first_passes = 0

    @property
    def per_step(self) -> float | None:
        return self._bytes / self._steps if self._steps else None

    @property
    def needed(self) -> float:
        """By the algorithm, without compression."""
        sharding, ranks = self._reduction.sharding, self._reduction.ranks
        passes = self._passes / self._steps if self._steps else self._first_passes
        if not sharding.scatters:
            return (self._reduction.traffic + (ranks - 1 if sharding.stage else 0)) * self._gradient
        groups = ranks // sharding.ranks
        # A reduce-scatter, or an all-gather, sends each byte to all of a group's ranks but one.
        spread = groups * (sharding.ranks - 1)
        reduced = (spread + 2 * (groups - 1)) * self._gradient * (passes if sharding.each_pass else 1)
        return reduced + spread * (self._gathered * passes if sharding.shards_parameters else self._gradient)

    def add(self, ranks: Sequence[Evidence]) -> None:
        self._first_passes = self._first_passes or len(ranks[0].samples)
        sent = [evidence.bytes_sent for evidence in ranks if evidence.bytes_sent is not None]
        if ranks[0].step >= self._first_step and len(sent) == len(ranks):
            self._bytes += sum(sent)
            self._passes += len(ranks[0].samples)
            self._steps += 1

    def notes(self) -> Iterator[str]:
        reduction = self._reduction
        widened = (
            reduction.traffic * self._gradient * (8 / reduction.dtype.itemsize - 1) if reduction.exact else 0
        )
        if not (self.per_step and (needed := self.needed + widened)):
            return
        if reduction.sharding.scatters and self.per_step - self._broadcast > 1.1 * needed:
            yield (
                f"The ranks sent {self.per_step / needed:.1f} times the bytes that sharding needs: here a "
                "reduce-scatter is made of all-reduces. Over NCCL it may send less, and so be faster."
            )
        elif self.per_step - self._broadcast - self._headers > 1.5 * needed:
            yield (
                f"The ranks sent {self.per_step / needed:.1f} times the bytes that one exchange "
                "needs. The gradients are probably averaged twice, which is harmless but slow."
            )
