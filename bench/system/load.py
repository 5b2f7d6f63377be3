"""How much of this process's cores other programs use, while it and its descendants work."""

import os
import time
from contextlib import suppress

import psutil

# The kernel counts in hundredths of a second, so a shorter time would give mostly noise.
_LEAST_SECONDS = 0.25


class OtherPrograms:
    """Call `sample` now and then, once all the descendants have started."""

    def __init__(self) -> None:
        self._ours: list[psutil.Process] = []
        # The first sample and the latest: when it was taken, and the others' seconds of CPU until then.
        self._samples: list[tuple[float, float]] = []

    def sample(self) -> None:
        # Once a descendant has gone, its seconds would pass for another program's. So the samples end there.
        with suppress(psutil.Error, IndexError):
            self._ours = self._ours or [psutil.Process(), *psutil.Process().children(recursive=True)]
            cores = psutil.cpu_times(percpu=True)
            # Interrupts are left out, since they move the run's own packets.
            busy = sum(cores[n].user + cores[n].nice + cores[n].system for n in os.sched_getaffinity(0))
            times = (process.cpu_times() for process in self._ours)
            own = sum(t.user + t.system + t.children_user + t.children_system for t in times)
            self._samples[1:] = [(time.monotonic(), busy - own)]

    @property
    def cores(self) -> float | None:
        """The cores that other programs kept busy on average, or None if the time was too short."""
        if len(self._samples) < 2:
            return None
        (start, before), (end, after) = self._samples
        return (after - before) / (end - start) if end - start >= _LEAST_SECONDS else None
