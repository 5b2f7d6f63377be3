"""The order in which to send a gradient's chunks, worked out from how a backward pass went.

Buckets are known by their numbers, and times count from the start of that pass. A forward pass is the
backward pass in reverse, so it first needs the bucket that was ready last.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bench.parallel.bucketed import Leg

_FORWARD_OVER_BACKWARD = 0.5


class Sent(NamedTuple):
    """One leg of a bucket's next chunk."""

    bucket: int
    leg: Leg
    arrival: float


@dataclass(frozen=True)
class Backward:
    """The timing of one backward pass."""

    chunks: Sequence[Sequence[int]]  # for each bucket, the bytes of each
    ready: Sequence[float]  # when each bucket was full
    seconds: float
    # The loop clips, so no update can be made until all first legs have arrived. They then go first.
    in_two_legs: bool = False

    def seconds_per_byte(self, exposed: float) -> float:
        """Return the wire's pace, if it took the buckets in turn and was done that long after the pass."""
        left = itertools.accumulate(map(sum, reversed(self.chunks)))
        since = (self.seconds + exposed - ready for ready in reversed(self.ready))
        return min((seconds / size for seconds, size in zip(since, left, strict=True) if size), default=0)

    def by_need(self) -> list[int]:
        """Return the buckets in the order in which the next forward pass will use them."""
        return sorted(range(len(self.ready)), key=lambda bucket: (self.ready[bucket], bucket), reverse=True)

    def schedule(self, seconds_per_byte: float) -> list[Sent]:
        """Return all that is sent, if the wire always takes the most urgent chunk that is ready."""
        by_urgency = [(bucket, Leg.WHOLE) for bucket in self.by_need()]
        if self.in_two_legs:
            seconds_per_byte /= 2
            by_urgency = [(bucket, Leg.REDUCE) for bucket in reversed(self.by_need())]
            by_urgency += [(bucket, Leg.SHARE) for bucket in self.by_need()]
        waiting = {(bucket, leg): list(self.chunks[bucket]) for bucket, leg in by_urgency}
        now = 0.0
        sent = []
        while waiting:
            now = max(now, min(self.ready[bucket] for bucket, _ in waiting))
            turn = next((bucket, leg) for bucket, leg in waiting if self.ready[bucket] <= now)
            now += waiting[turn].pop(0) * seconds_per_byte
            sent.append(Sent(*turn, now))
            if not waiting[turn]:
                del waiting[turn]
        return sent

    def saving(self, seconds_per_byte: float) -> float:
        """Return the share of a step with the barrier that crossing it saves."""
        schedule = self.schedule(seconds_per_byte)
        # What a pass does after its last bucket is mostly to start the sums, which no forward pass mirrors.
        last = max(self.ready)
        needed = [self.seconds + _FORWARD_OVER_BACKWARD * (last - ready) for ready in self.ready]
        delays = (s.arrival - (self.seconds if s.leg == Leg.REDUCE else needed[s.bucket]) for s in schedule)
        stall = max(0, *delays)
        exposed = max(0, schedule[-1].arrival - self.seconds)
        return (exposed - stall) / ((1 + _FORWARD_OVER_BACKWARD) * self.seconds + exposed)
