"""Each step's loss and time, gathered from all ranks a few steps at a time, between timed steps.

Only then are they read from a GPU. In between the host runs ahead of it, and so its own work costs no time.
"""

import math
import os
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

from torch import Tensor

from bench.harness.stopwatch import WARM_UP_STEPS, Stopwatch
from bench.harness.workloads.plan import Plan, Step
from bench.records import PHASES, StepRow
from bench.system.collectives import all_gather_object

_SECONDS_BETWEEN_GATHERS = 0.25
_MOST_STEPS_BETWEEN_GATHERS = 128
# Each micro-batch's mean loss, and the samples or targets of which it is the mean.
Losses = list[tuple[Tensor, int]]


def cpu_wait() -> float | None:
    """Return the seconds that this thread has spent ready to run, while other threads had the cores."""
    try:
        return int(os.pread(_schedule_statistics(threading.get_native_id()), 128, 0).split()[1]) / 1e9
    except OSError:
        return None


def unqueued_seconds() -> float:
    """Return a time that stands still while this thread waits for a core."""
    return time.perf_counter() - (cpu_wait() or 0)


@cache
def _schedule_statistics(thread: int) -> int:
    """Return a descriptor of this thread's file. To open it anew would cost a small step a percent."""
    return os.open("/proc/thread-self/schedstat", os.O_RDONLY)


class Queueing:
    """Measures `cpu_wait` from one step to the next, on a clock that runs `time_scale` times too slowly."""

    def __init__(self, time_scale: float) -> None:
        self._time_scale = time_scale
        self._so_far = cpu_wait()

    def take(self) -> float | None:
        before, self._so_far = self._so_far, cpu_wait()
        return None if before is None or self._so_far is None else (self._so_far - before) / self._time_scale


class RankStep(NamedTuple):
    """What one rank measured in one step."""

    losses: list[tuple[float, int]]
    laps: list[float]  # the seconds in each of `PHASES`
    cpu_wait: float | None

    @property
    def compute(self) -> float:
        return sum(self.laps) - self.laps[PHASES.index("exchange")]


class Journal:
    """Makes a `StepRow` of each step, and hands the rows to `on_rows`. All ranks must call it alike."""

    def __init__(self, plan: Plan, stopwatch: Stopwatch, on_rows: Callable[[list[StepRow]], None]) -> None:
        self.diverged = False  # known only once the step has been gathered
        self._plan = plan
        self._stopwatch = stopwatch
        self._on_rows = on_rows
        # For each step that awaits the next gather: the fields that every rank knows, and this rank's own.
        self._known: list[dict[str, Any]] = []
        self._own: list[tuple[Losses, Callable[[], list[float]], float | None]] = []
        self._queueing = Queueing(stopwatch.time_scale)
        self._steps_to_gather = 1

    def add(
        self, step: Step, losses: Losses, rate: float, noise: float | None, checked: bool, is_usual: bool
    ) -> None:
        """Enter a finished step. It counts towards the run's speed only if it is usual and not checked."""
        is_warm = step.index >= self._plan.first_step + WARM_UP_STEPS
        timed = is_warm and is_usual and step.place.is_full and not checked
        known = {"step": step.index, "epoch": step.epoch, "samples": step.samples, "lr": rate}
        self._known.append(known | {"noise_scale": noise, "timed": int(timed), "checked": int(checked)})
        self._own.append((losses, self._stopwatch.finish(step.index), self._queueing.take()))
        if len(self._known) >= self._steps_to_gather or step.place.ends_run:
            self.flush()

    def flush(self) -> None:
        """Gather the waiting steps now, up to the first whose loss is not finite."""
        if not self._known:
            return
        own = [
            RankStep([(float(mean), n) for mean, n in losses], laps(), wait)
            for losses, laps, wait in self._own
        ]
        rows = []
        for known, *ranks in zip(self._known, *all_gather_object(own, list[RankStep]), strict=True):
            rows.append(joined_row(known, ranks))
            self.diverged = not math.isfinite(rows[-1].loss)
            if self.diverged:
                break
        # Every rank has the same times, and so chooses the same step for the next gather.
        seconds = self._stopwatch.time_scale * sum(row.seconds for row in rows)
        steps = int(_SECONDS_BETWEEN_GATHERS * len(rows) / seconds)
        self._steps_to_gather = max(1, min(steps, _MOST_STEPS_BETWEEN_GATHERS))
        self._known, self._own = [], []
        self._on_rows(rows)


def joined_row(known: dict[str, Any], ranks: list[RankStep]) -> StepRow:
    """Join the ranks' figures of one step. Its phases are those of the rank that computed longest."""
    sums = [mean * n for rank in ranks for mean, n in rank.losses]
    counted = max(1, sum(n for rank in ranks for _, n in rank.losses))
    # fsum has no order, so the figure is the same however the micro-batches were dealt.
    loss = math.fsum(sums) / counted if all(map(math.isfinite, sums)) else sum(sums)
    seconds = max(sum(rank.laps) for rank in ranks)
    computes = [rank.compute for rank in ranks]
    slowest = computes.index(max(computes))
    phases: dict[str, Any] = dict(zip(PHASES, ranks[slowest].laps, strict=True))
    waited = ranks[slowest].cpu_wait
    most_passes = max(len(rank.losses) for rank in ranks)  # a rank with fewer is not quicker
    return StepRow(
        **known,
        loss=loss,
        seconds=seconds,
        **phases,
        slowest_rank=slowest,
        least_compute=min(rank.compute for rank in ranks if len(rank.losses) == most_passes),
        cpu_wait=seconds if waited is None else waited,  # unknown, so it may be the whole step
    )
