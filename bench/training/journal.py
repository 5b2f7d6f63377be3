"""Each step's loss and time, gathered from all ranks a few steps at a time, between timed steps."""

import math
from collections.abc import Callable

from bench.peers import gather_json
from bench.records import StepRow
from bench.workloads.plan import Plan, Step

WARM_UP_STEPS = 3
_SECONDS_BETWEEN_GATHERS = 0.25
_MOST_STEPS_BETWEEN_GATHERS = 128


class Journal:
    def __init__(self, plan: Plan, deliver: Callable[[list[StepRow]], None]) -> None:
        self._plan = plan
        self._deliver = deliver
        self._rows: list[StepRow] = []
        self._own: list[tuple[list[float], float]] = []
        self._window = 1
        self.diverged = False

    def add(self, step: Step, loss_sums: list[float], rate: float, seconds: float, checked: bool) -> None:
        is_full = step.samples >= min(self._plan.samples_per_step, self._plan.samples_per_epoch)
        timed = is_full and not checked and step.index >= WARM_UP_STEPS
        self._rows.append(StepRow(step.index, step.epoch, 0, rate, 0, step.samples, int(timed), int(checked)))
        self._own.append((loss_sums, seconds))
        if len(self._rows) >= self._window or step.index == self._plan.total_steps - 1:
            self._gather()

    def _gather(self) -> None:
        rows = []
        for row, *ranks in zip(self._rows, *gather_json(self._own), strict=True):
            losses = [loss for loss_sums, _ in ranks for loss in loss_sums]
            self.diverged = not all(map(math.isfinite, losses))
            # fsum has no order, so the figure is the same however the micro-batches were dealt.
            loss = sum(losses) if self.diverged else math.fsum(losses) / row.samples
            rows.append(row._replace(loss=loss, seconds=max(seconds for _, seconds in ranks)))
            if self.diverged:
                break
        # Every rank has the same times, and so chooses the same step for the next gather.
        steps = int(_SECONDS_BETWEEN_GATHERS * len(rows) / sum(row.seconds for row in rows))
        self._window = max(1, min(steps, _MOST_STEPS_BETWEEN_GATHERS))
        self._rows, self._own = [], []
        self._deliver(rows)
