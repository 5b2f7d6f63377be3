"""The order in which to send a gradient's chunks, worked out from how a backward pass went.

Buckets are known by their numbers, and times count from the start of that pass. A forward pass is the
backward pass in reverse, so it first needs the bucket that was ready last.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

_FORWARD_OVER_BACKWARD = 0.5


@dataclass(frozen=True)
class Backward:
    """The timing of one backward pass."""

    chunks: Sequence[Sequence[int]]  # for each bucket, the bytes of each
    ready: Sequence[float]  # when each bucket was full
    seconds: float

    def seconds_per_byte(self, exposed: float) -> float:
        """Return the wire's pace, if it took the buckets in turn and was done that long after the pass."""
        left = itertools.accumulate(map(sum, reversed(self.chunks)))
        since = (self.seconds + exposed - ready for ready in reversed(self.ready))
        return min((seconds / size for seconds, size in zip(since, left, strict=True) if size), default=0)

    def by_need(self) -> list[int]:
        """Return the buckets in the order in which the next forward pass will use them."""
        return sorted(range(len(self.ready)), key=lambda bucket: (self.ready[bucket], bucket), reverse=True)

    def schedule(self, seconds_per_byte: float) -> list[tuple[int, float]]:
        """Return each chunk's bucket and arrival, if the wire always takes the most urgent ready chunk."""
        waiting = {bucket: list(self.chunks[bucket]) for bucket in self.by_need()}
        now = 0.0
        sent = []
        while waiting:
            now = max(now, min(self.ready[bucket] for bucket in waiting))
            bucket = next(bucket for bucket in waiting if self.ready[bucket] <= now)
            now += waiting[bucket].pop(0) * seconds_per_byte
            sent.append((bucket, now))
            if not waiting[bucket]:
                del waiting[bucket]
        return sent

    def saving(self, seconds_per_byte: float) -> float:
        """Return the share of a step with the barrier that crossing it saves."""
        arrivals = dict(self.schedule(seconds_per_byte))
        needed = [self.seconds + _FORWARD_OVER_BACKWARD * (self.seconds - ready) for ready in self.ready]
        stall = max(0, *(arrival - needed[bucket] for bucket, arrival in arrivals.items()))
        exposed = max(0, max(arrivals.values()) - self.seconds)
        return (exposed - stall) / ((1 + _FORWARD_OVER_BACKWARD) * self.seconds + exposed)
