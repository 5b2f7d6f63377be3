"""Each step's loss and time, gathered from all ranks a few steps at a time, between timed steps.

Only then are they read from a GPU. In between the host runs ahead of it, and so its own work costs no time.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import Tensor

from bench.harness.stopwatch import WARM_UP_STEPS, Stopwatch
from bench.harness.workloads.plan import Plan, Step
from bench.records import PHASES, StepRow
from bench.system.collectives import all_gather_object

_SECONDS_BETWEEN_GATHERS = 0.25
_MOST_STEPS_BETWEEN_GATHERS = 128
# Each micro-batch's mean loss, and the samples or targets of which it is the mean.
Losses = list[tuple[Tensor, int]]


def _cpu_wait() -> float | None:
    """The seconds that this thread has spent ready to run, while other threads had the cores."""
    try:
        return int(Path("/proc/thread-self/schedstat").read_bytes().split()[1]) / 1e9
    except FileNotFoundError:
        return None


class Journal:
    def __init__(self, plan: Plan, stopwatch: Stopwatch, on_rows: Callable[[list[StepRow]], None]) -> None:
        self._stopwatch = stopwatch
        self.diverged = False
        self._on_rows = on_rows
        self._plan = plan
        self._rows: list[dict[str, Any]] = []
        self._local: list[tuple[Losses, Callable[[], list[float]], float | None]] = []
        self._cpu_wait = _cpu_wait()
        self._window = 1

    def add(
        self, step: Step, losses: Losses, rate: float, noise: float | None, checked: bool, is_usual: bool
    ) -> None:
        is_warm = step.index >= self._plan.first_step + WARM_UP_STEPS
        timed = is_warm and is_usual and step.place.is_full and not checked
        known = {
            "step": step.index,
            "epoch": step.epoch,
            "samples": step.samples,
            "lr": rate,
            "noise_scale": noise,
        }
        self._rows.append(known | {"timed": int(timed), "checked": int(checked)})
        before, self._cpu_wait = self._cpu_wait, _cpu_wait()
        waited = None if before is None or self._cpu_wait is None else self._cpu_wait - before
        self._local.append((losses, self._stopwatch.finish(step.index), waited))
        if len(self._rows) >= self._window or step.place.ends_run:
            self.flush()

    def flush(self) -> None:
        """Collective."""
        if not self._rows:
            return
        rows = []
        read = [
            ([(float(mean), n) for mean, n in losses], laps(), wait) for losses, laps, wait in self._local
        ]
        for known, *ranks in zip(self._rows, *all_gather_object(read), strict=True):
            means = [pair for of_rank, *_ in ranks for pair in of_rank]
            losses, counted = [mean * n for mean, n in means], max(1, sum(n for _, n in means))
            self.diverged = not all(map(math.isfinite, losses))
            phases = [dict(zip(PHASES, seconds, strict=True)) for _, seconds, _ in ranks]
            compute = [sum(laps.values()) - laps["exchange"] for laps in phases]
            # A rank with fewer micro-batches is not quicker.
            most = max(len(of_rank) for of_rank, *_ in ranks)
            slowest, seconds = compute.index(max(compute)), max(sum(laps.values()) for laps in phases)
            waited = ranks[slowest][2]
            rows.append(
                StepRow(
                    **known,
                    # fsum has no order, so the figure is the same however the micro-batches were dealt.
                    loss=sum(losses) if self.diverged else math.fsum(losses) / counted,
                    seconds=seconds,
                    **phases[slowest],
                    slowest_rank=slowest,
                    least_compute=min(
                        spent for spent, (done, *_) in zip(compute, ranks, strict=True) if len(done) == most
                    ),
                    cpu_wait=seconds if waited is None else waited,  # unknown, so it may be the whole step
                )
            )
            if self.diverged:
                break
        # Every rank has the same times, and so chooses the same step for the next gather.
        steps = int(_SECONDS_BETWEEN_GATHERS * len(rows) / sum(row.seconds for row in rows))
        self._window = max(1, min(steps, _MOST_STEPS_BETWEEN_GATHERS))
        self._rows, self._local = [], []
        self._on_rows(rows)
