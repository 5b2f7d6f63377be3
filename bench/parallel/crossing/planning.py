"""Times the backward passes of a run's first steps, and has all ranks order the exchange by them."""

from typing import Any

from bench.parallel.bucketed import Bucket, BucketedExchange
from bench.parallel.crossing.order import Backward
from bench.system.collectives import all_gather_object
from bench.system.devices import Cpu


class Planner:
    """One rank's timings."""

    def __init__(self, exchange: BucketedExchange, device: Cpu) -> None:
        self.in_two_legs = False  # the order's, on all ranks
        self._exchange = exchange
        self._device = device
        self._seconds_per_byte = 0.0
        # When the last backward pass began, filled each bucket and ended, and when its exchange did.
        self._marks: dict[Bucket | str, Any] = {}

    def mark(self, moment: Bucket | str) -> None:
        if moment == "start":
            self._marks = {}
        self._marks[moment] = self._device.mark()

    def plan(self, has_waited: bool, wants_two_legs: bool) -> float:
        """Order the exchange, and return the share of a step that crossing saves. All ranks call it together.

        The wire's pace is known only from a step that `has_waited` for its whole exchange.
        """
        last_pass = self._last_pass(wants_two_legs)
        passes = list(filter(None, all_gather_object(last_pass, tuple[Backward, float] | None)))
        if not passes:
            return 0
        if has_waited:  # the rank that waited least was not waiting for another
            backward, exposed = min(passes, key=lambda found: found[1])
            self._seconds_per_byte = backward.seconds_per_byte(exposed)
        slowest: Backward = max((backward for backward, _ in passes), key=lambda backward: backward.seconds)
        self.in_two_legs = slowest.in_two_legs
        buckets = self._exchange.buckets
        self._exchange.order = [(buckets[s.bucket], s.leg) for s in slowest.schedule(self._seconds_per_byte)]
        return slowest.saving(self._seconds_per_byte)

    def _last_pass(self, in_two_legs: bool) -> tuple[Backward, float] | None:
        """Return the last backward pass's timing and how long the exchange outlasted it, if there was one."""
        marks, self._marks = self._marks, {}
        buckets = self._exchange.buckets
        if not buckets or not {"start", "exchanged"} <= marks.keys():
            return None
        times = dict(zip(marks, self._device.seconds(list(marks.values())), strict=True))
        start, end = times["start"], times["end"]
        ready = [times.get(bucket, end) - start for bucket in buckets]
        chunks = [bucket.chunk_bytes for bucket in buckets]
        return Backward(chunks, ready, end - start, in_two_legs), times["exchanged"] - end
