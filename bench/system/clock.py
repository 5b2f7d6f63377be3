"""Waits that leave out the time in which this process did not run: Ctrl-Z, Slurm's suspend, a paused VM."""

import time

# Whoever waits on a deadline looks at it at least this often.
LONGEST_SLEEP = 0.2


class Deadline:
    """No signal tells of a frozen cgroup, so a suspension is known by the gap that it leaves between looks.

    `longest_gap` is for a caller that must block for longer than `LONGEST_SLEEP`.
    """

    def __init__(self, seconds: float, longest_gap: float = 1.25 * LONGEST_SLEEP) -> None:
        self._left = seconds
        self._longest_gap = longest_gap
        self._polled_at = time.monotonic()

    def seconds_left(self) -> float:
        now = time.monotonic()
        self._left -= min(now - self._polled_at, self._longest_gap)
        self._polled_at = now
        return max(0.0, self._left)

    def has_passed(self) -> bool:
        return not self.seconds_left()
