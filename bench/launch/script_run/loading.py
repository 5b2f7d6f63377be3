"""Slows a script's loading down by the run's time scale.

The real cluster would load on CPUs like this one. So on a clock that runs slowly, loading must take longer by
the same factor, or a slow loader would vanish from the figures.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from bench.harness.journal import unqueued_seconds
from bench.harness.stopwatch import Stopwatch
from bench.probe.private.data import FETCHERS, NEXT_BATCH
from bench.system.patching import around


class SlowLoading:
    """Stretches each DataLoader's reading, in its workers too, and all else that comes before a pass."""

    def __init__(self, time_scale: float) -> None:
        self._extra = time_scale - 1
        self._thread = threading.get_ident()
        self._has_prefetcher = False  # a thread that reads a loader, and for which this one may wait
        self._in_loaders = 0.0  # the seconds that this thread has spent there, which are stretched already
        self._since: tuple[float, float] | None = None
        for fetcher in FETCHERS:
            around(fetcher, "fetch")(self._fetch)
        around(*NEXT_BATCH)(self._next_batch)

    def begin(self, clock: Stopwatch) -> None:
        """Note that the script's own work before a pass begins."""
        self._since = self._own_seconds(clock), time.thread_time()

    def end(self, clock: Stopwatch) -> None:
        """Wait for as long again as that work takes on the slow clock."""
        if self._since:
            own, on_cpu = self._own_seconds(clock) - self._since[0], time.thread_time() - self._since[1]
            self._since = None
            time.sleep(self._extra * max(0, min(own, on_cpu) if self._has_prefetcher else own))

    def _own_seconds(self, clock: Stopwatch) -> float:
        return unqueued_seconds() - clock.interrupted - self._in_loaders

    def _fetch(self, original: Callable[..., Any], *arguments: Any) -> Any:
        started = unqueued_seconds()
        batch = original(*arguments)
        time.sleep(self._extra * max(0, unqueued_seconds() - started))
        return batch

    def _next_batch(self, original: Callable[..., Any], iterator: object) -> Any:
        if threading.get_ident() != self._thread:
            self._has_prefetcher = True
            return original(iterator)
        started, before = unqueued_seconds(), self._in_loaders
        try:
            return original(iterator)
        finally:
            self._in_loaders = before + unqueued_seconds() - started
