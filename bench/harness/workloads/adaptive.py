"""A plan whose batch changes by decisions. Given those, it is as pure as any other."""

import bisect
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from bench.config import changes
from bench.config.schema import DEFAULT_EPOCHS, Config
from bench.harness.workloads.plan import Place, Plan, steps_in
from bench.records import Decision


def adascale_gain(noise_scale: float, first: int, batch: int) -> float:
    """How many steps of `first` samples one step of `batch` is worth."""
    return (1 + noise_scale / first) / (1 + noise_scale / batch)


class _Stretch(NamedTuple):
    """Steps of one size, from a decision on."""

    step: int
    epoch: int
    start: int
    size: int
    gain: float


@dataclass(frozen=True)
class AdaptivePlan(Plan):
    """`samples_per_step` and `steps_per_epoch` are the first batch's, and `total_steps` is the most."""

    least: int = 0
    most: int = 0
    epochs: int | None = None
    steps_limit: int | None = None
    drop_last: bool = False
    is_replay: bool = False
    decisions: list[Decision] = field(default_factory=list)
    _stretches: list[_Stretch] = field(default_factory=list)

    @classmethod
    def of(cls, config: Config, samples: int) -> Self:
        size, first = config.batch_size, config.samples_per_step
        least = -(-(config.min_global_batch or first) // size) * size
        most = min(config.max_global_batch, max(samples, first)) // size * size
        epochs = config.epochs or (None if config.steps else DEFAULT_EPOCHS)
        fields: dict[str, Any] = vars(Plan.of(config, samples)) | {
            "samples_per_epoch": samples,
            "total_steps": min(
                limit for limit in (config.steps, epochs and epochs * -(-samples // least)) if limit
            ),
            "divisor": most // size if config.reduction == "exact" else config.world_size,
        }
        plan = cls(
            **fields,
            least=least,
            most=most,
            epochs=epochs,
            steps_limit=config.steps,
            drop_last=config.drop_last,
            is_replay=config.decisions is not None,
        )
        plan._stretches.append(_Stretch(0, 0, 0, first, 1.0))
        for decision in changes.decisions(config, least):
            plan.decide(decision)
        return plan

    @property
    def nominal_steps(self) -> int:
        return min(
            limit for limit in (self.steps_limit, self.epochs and self.epochs * self.steps_per_epoch) if limit
        )

    def decide(self, decision: Decision) -> None:
        """For steps that have not begun."""
        epoch, start, *_ = self.place(decision.step)
        gain = adascale_gain(decision.noise_scale, self.samples_per_step, decision.global_batch)
        self._stretches.append(_Stretch(decision.step, epoch, start, decision.global_batch, gain))
        self.decisions.append(decision)

    def size(self, index: int) -> int:
        return self._stretch(index).size

    def gain(self, index: int) -> float:
        return self._stretch(index).gain

    def progress(self, index: int) -> float:
        epoch, start, *_ = self.place(index)
        by_samples = (epoch + start / self.samples_per_epoch) / self.epochs if self.epochs else 0
        return max(by_samples, index / self.steps_limit if self.steps_limit else 0)

    def place(self, index: int) -> Place:
        first, epoch, start, size, _ = self._stretch(index)
        within, count = index - first, self._steps_in(self.samples_per_epoch - start, size)
        if within >= count:
            whole = self._steps_in(self.samples_per_epoch, size)
            epochs, within = divmod(within - count, whole)
            epoch, start, count = epoch + 1 + epochs, 0, whole
        start, ends_epoch = start + within * size, within == count - 1
        rest = self.samples_per_epoch - start
        samples = rest if ends_epoch and not self.drop_last else min(size, rest)
        ends_run = index + 1 == self.steps_limit or (ends_epoch and epoch + 1 == self.epochs)
        return Place(
            epoch, start, samples, samples >= min(size, self.samples_per_epoch), ends_epoch, ends_run
        )

    def _stretch(self, index: int) -> _Stretch:
        return self._stretches[bisect.bisect(self._stretches, index, key=lambda stretch: stretch.step) - 1]

    def _steps_in(self, samples: int, size: int) -> int:
        return steps_in(samples, size, self.batch_size, self.drop_last)
