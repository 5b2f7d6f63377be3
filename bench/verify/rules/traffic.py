"""The ranks should send about what their algorithm needs."""

from collections.abc import Iterator, Sequence

from bench.verify.bounds import Reduction
from bench.verify.evidence import Evidence

# A generous allowance for the headers that a ring sends with one tensor, for each pair of ranks.
_HEADER_BYTES = 600


class SentBytes:
    """By all ranks in one step, from `first_step` on."""

    def __init__(self, reduction: Reduction, sizes: Sequence[int], first_step: int) -> None:
        self.needed = reduction.traffic * sum(sizes) * reduction.dtype.itemsize
        self._on_the_wire = reduction.traffic * sum(sizes) * 8 if reduction.exact else self.needed
        self._headers = _HEADER_BYTES * len(sizes) * reduction.ranks * (reduction.ranks - 1)
        self._first_step = first_step
        self._bytes = self._steps = 0

    @property
    def per_step(self) -> float | None:
        return self._bytes / self._steps if self._steps else None

    def add(self, ranks: Sequence[Evidence]) -> None:
        sent = [evidence.bytes_sent for evidence in ranks if evidence.bytes_sent is not None]
        if ranks[0].step >= self._first_step and len(sent) == len(ranks):
            self._bytes += sum(sent)
            self._steps += 1

    def notes(self) -> Iterator[str]:
        if self.per_step and self._on_the_wire and self.per_step - self._headers > 1.5 * self._on_the_wire:
            yield (
                f"The ranks sent {self.per_step / self._on_the_wire:.1f} times the bytes that one exchange "
                "needs. The gradients are probably averaged twice, which is harmless but slow."
            )
