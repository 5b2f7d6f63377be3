"""Traces a few of a run's steps with torch.profiler, in our own loop or in a script's."""

from pathlib import Path

from torch.profiler import profile

_CHECKED_AT_THE_END = 2  # steps, whose checks would fill the trace


class StepProfiler:
    """Traces `count` steps near the end of a run of `total`, since a profiler may slow down what follows it.

    Every rank has one, so that all leave those steps untimed. Only one with a `path` traces.
    """

    def __init__(self, count: int, total: int, path: Path | None) -> None:
        end = max(total - _CHECKED_AT_THE_END, min(total, count))
        self._steps = range(max(0, end - count), end)
        self._path = path
        self._profile: profile | None = None

    def disturbs(self, step: int) -> bool:
        """Return whether a step is traced, or comes after that and so has the writing of the trace in it."""
        return bool(self._steps) and step >= self._steps.start

    def before_step(self, step: int) -> None:
        if step not in self._steps:
            self.stop()
        elif self._path and not self._profile:
            self._profile = profile(record_shapes=True)
            self._profile.start()

    def stop(self) -> None:
        """Write the trace, if one has been begun."""
        if self._profile:
            self._profile.stop()
            self._profile.export_chrome_trace(str(self._path))
            self._profile = None
