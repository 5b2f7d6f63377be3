"""Choose the batch that makes the most progress in a second (Pollux, OSDI 2021)."""

from collections import deque
from collections.abc import Sequence
from statistics import median
from typing import Any

from bench.harness.callback import Callback
from bench.harness.stopwatch import WARM_UP_STEPS
from bench.harness.trainer import Trainer
from bench.harness.workloads.adaptive import AdaptivePlan, adascale_gain
from bench.harness.workloads.plan import Step
from bench.records import Decision, StepRow

STEPS_BETWEEN_DECISIONS = 10
# Smaller changes are within the noise of the estimates, and would only lengthen the record.
_LEAST_GAIN_IN_GOODPUT, _LEAST_CHANGE_OF_RATE = 1.02, 0.1


def goodput(batch: int, first: int, noise_scale: float, seconds: float) -> float:
    return batch / seconds * (noise_scale + first) / (noise_scale + batch)


def best_batch(plan: AdaptivePlan, now: int, noise_scale: float, each: float, fixed: float) -> int:
    """A step takes `each` seconds for every round of micro-batches, and `fixed` for exchange and update."""

    def rated(batch: int) -> float:
        return goodput(batch, plan.samples_per_step, noise_scale, each * _rounds(plan, batch) + fixed)

    # At most twice the present batch, since the rate jumps with it.
    best = max(range(plan.least, min(plan.most, 2 * now) + 1, plan.batch_size), key=rated)
    return best if rated(best) >= _LEAST_GAIN_IN_GOODPUT * rated(now) else now


def _rounds(plan: AdaptivePlan, batch: int) -> int:
    return -(-batch // (plan.batch_size * plan.world_size))


class BatchChooser(Callback):
    """Every rank has the same times and statistics, and so decides alike."""

    def __init__(self, trainer: Trainer, plan: AdaptivePlan) -> None:
        self._trainer = trainer
        self._plan = plan
        self._rows: deque[StepRow] = deque(maxlen=5 * STEPS_BETWEEN_DECISIONS)
        self.checkpoint_key = None if plan.is_replay else "decisions"
        trainer.record(decisions=plan.decisions)

    def after_step(self, step: Step) -> None:
        plan, following = self._plan, step.index + 1
        if plan.is_replay or following % STEPS_BETWEEN_DECISIONS or step.place.ends_run:
            return
        self._trainer.journal.flush()
        noise_scale = self._trainer.statistics.noise_scale
        if noise_scale is None or not self._rows or self._trainer.journal.diverged:
            return
        each = median(
            (row.data + row.forward + row.backward) / _rounds(plan, row.samples) for row in self._rows
        )
        fixed = median(row.seconds - row.data - row.forward - row.backward for row in self._rows)
        batch = best_batch(plan, now := plan.size(following), noise_scale, each, fixed)
        gain = adascale_gain(noise_scale, plan.samples_per_step, batch)
        if batch != now or abs(gain / plan.gain(following) - 1) > _LEAST_CHANGE_OF_RATE:
            plan.decide(Decision(following, batch, noise_scale))
            self._trainer.record(decisions=plan.decisions)

    def state_dict(self) -> list[dict[str, Any]]:
        return [vars(decision) for decision in self._plan.decisions]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for fields in state:
            self._plan.decide(Decision(**fields))
        self._trainer.record(decisions=self._plan.decisions)

    def on_rows(self, rows: Sequence[StepRow]) -> None:
        self._rows += (row for row in rows if row.step >= self._plan.first_step + WARM_UP_STEPS)
