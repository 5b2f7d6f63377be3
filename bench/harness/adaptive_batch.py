"""`adaptive_batch=true`: choose the batch that makes the most progress in a second (Pollux, OSDI 2021).

A larger batch trains on more samples a second, since it shares one exchange and update among them. But each
sample then teaches less, the more so the smaller the gradient's noise scale is. Goodput is the product.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Any

from bench.harness.callback import Callback
from bench.harness.journal import Journal
from bench.harness.statistics import GradientStatistics
from bench.harness.stopwatch import WARM_UP_STEPS
from bench.harness.workloads.plan import AdaptivePlan, Step, adascale_gain
from bench.records import Decision, StepRow

STEPS_BETWEEN_DECISIONS = 10
# Smaller changes are within the noise of the estimates, and would only lengthen the record.
_LEAST_GAIN_IN_GOODPUT = 1.02
_LEAST_CHANGE_OF_RATE = 0.1


def goodput(batch: int, first: int, noise_scale: float, seconds: float) -> float:
    """Return the samples a second, each counted at its worth against one in a batch of `first`."""
    return batch / seconds * (noise_scale + first) / (noise_scale + batch)


def best_batch(plan: AdaptivePlan, now: int, noise_scale: float, each: float, fixed: float) -> int:
    """Return the next batch, if a step takes `each` seconds a round of micro-batches, and `fixed` more."""

    def rated(batch: int) -> float:
        return goodput(batch, plan.samples_per_step, noise_scale, each * _rounds(plan, batch) + fixed)

    # At most twice the present batch, since the rate jumps with it.
    best = max(range(plan.least, min(plan.most, 2 * now) + 1, plan.batch_size), key=rated)
    return best if rated(best) >= _LEAST_GAIN_IN_GOODPUT * rated(now) else now


def _rounds(plan: AdaptivePlan, batch: int) -> int:
    return -(-batch // (plan.batch_size * plan.world_size))


@dataclass
class BatchChooser(Callback):
    """Decides on the batch every few steps. All ranks have the same figures, and so decide alike."""

    plan: AdaptivePlan
    journal: Journal
    statistics: GradientStatistics
    record: Callable[..., None]

    def __post_init__(self) -> None:
        self._rows: deque[StepRow] = deque(maxlen=5 * STEPS_BETWEEN_DECISIONS)
        self.checkpoint_key = None if self.plan.is_replay else "decisions"
        self.record(decisions=self.plan.decisions)

    def after_step(self, step: Step) -> None:
        plan, following = self.plan, step.index + 1
        if plan.is_replay or following % STEPS_BETWEEN_DECISIONS or step.place.ends_run:
            return
        self.journal.flush()
        noise_scale = self.statistics.noise_scale
        if noise_scale is None or not self._rows or self.journal.diverged:
            return
        each = median(
            (row.data + row.forward + row.backward) / _rounds(plan, row.samples) for row in self._rows
        )
        fixed = median(row.seconds - row.data - row.forward - row.backward for row in self._rows)
        now = plan.size(following)
        batch = best_batch(plan, now, noise_scale, each, fixed)
        gain = adascale_gain(noise_scale, plan.samples_per_step, batch)
        if batch != now or abs(gain / plan.gain(following) - 1) > _LEAST_CHANGE_OF_RATE:
            plan.decide(Decision(following, batch, noise_scale))
            self.record(decisions=plan.decisions)

    def state_dict(self) -> list[dict[str, Any]]:
        return [vars(decision) for decision in self.plan.decisions]

    def load_state_dict(self, state: list[dict[str, Any]]) -> None:
        for fields in state:
            self.plan.decide(Decision(**fields))
        self.record(decisions=self.plan.decisions)

    def on_rows(self, rows: Sequence[StepRow]) -> None:
        self._rows += (row for row in rows if row.step >= self.plan.first_step + WARM_UP_STEPS)
