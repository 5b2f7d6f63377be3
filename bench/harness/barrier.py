"""Which steps cross the barrier, and so leave their exchange and update to the next forward pass."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from torch import Tensor

from bench.harness.workloads.plan import Step
from bench.parallel.engine import Crossing, Engine
from bench.records import CrossBarrier

if TYPE_CHECKING:
    from bench.harness.trainer import Trainer

# Step 0 sets the backend up, and step 1 shows how fast the wire is.
FIRST_CROSSING = 2
# But step 1's backward pass is slowed by the measuring of memory, so step 2 may still show a saving.
LAST_START = 3
_LEAST_SAVING = 0.02
_ALWAYS_NEEDED = "tests, checkpoints or the run's end needed it too often"


class Barrier:
    """Every rank decides alike."""

    def __init__(self, trainer: "Trainer") -> None:
        self.was_crossed = False  # as the step that is under way began
        self.is_crossed = False  # as it ends
        self.steps = 0  # that have crossed it
        self._trainer = trainer
        self._crossing: Crossing | None = None
        self._is_forced = trainer.spec.config.backend.cross_barrier is True
        self._is_late = self._was_checked = self._pays = False
        self._reason = _ALWAYS_NEEDED

    def setup(self, engine: Engine) -> None:
        self._engine, self._crossing = engine, engine.crossing
        if self._crossing:
            self._crossing.observer = self
        else:
            self._reason = f"fault={self._trainer.spec.config.fault} acts on the whole gradient"

    def before_step(self, step: Step) -> None:
        if not self._crossing:
            return
        self.was_crossed, self.is_crossed = self.is_crossed, self._pays and not self._is_needed(step.index)
        if self.is_crossed and not (self.was_crossed or self._is_forced):
            self.is_crossed = not self._is_needed(step.index + 1)  # or no step could be timed
        self._crossing.is_on, self._is_late = self.is_crossed, self.was_crossed
        self.steps += self.is_crossed

    def finish_updates(self) -> None:
        """Collective, after a step's first forward pass: those of the last step that it did not need."""
        if not (self._is_late and self._crossing):
            return
        self._is_late = False
        self._crossing.finish()
        # Nothing is under way now, so the clock may stop for a replayed step's checks.
        with self._trainer.stopwatch.during(None if self._was_checked else "optimizer"):
            for callback in self._trainer.callbacks:
                callback.after_late_updates()

    def after_passes(self) -> None:
        if self._is_late:  # this rank had none, but must join the broadcast of the buffers first
            with self._engine.accumulating(last=False):
                self.finish_updates()
        self._trainer.stopwatch.runs_on = self.is_crossed

    def after_update(self, step: Step, is_checked: bool) -> bool:
        """Collective. Returns whether the step's time is that of any other.

        It is not if only one of its ends was crossed, or if the last step's checks gave the wire a start.
        """
        is_steady = self.was_crossed == self.is_crossed and not (self.was_crossed and self._was_checked)
        self._was_checked, number = is_checked, step.index - self._trainer.spec.plan.first_step
        if self._crossing and FIRST_CROSSING - 1 <= number < LAST_START + self._pays:
            saving = self._crossing.plan()
            self._pays |= self._is_forced or saving >= _LEAST_SAVING
            self._reason = (
                _ALWAYS_NEEDED if self._pays else f"crossing would save about {saving:.1%} of a step"
            )
        return is_steady

    def close(self) -> CrossBarrier:
        """Collective. A run that diverges stops with an update under way."""
        self._is_late = self.is_crossed
        self.finish_updates()
        return CrossBarrier(self.steps > 0, self.steps, None if self.steps else self._reason)

    def waiting(self) -> AbstractContextManager[None]:
        return self._trainer.stopwatch.during("exchange")

    @contextmanager
    def updating(self, gradients: Mapping[str, Tensor | None]) -> Iterator[None]:
        with self._trainer.stopwatch.during("optimizer"):
            for callback in self._trainer.callbacks:
                callback.before_late_update(gradients)
            yield
            for callback in self._trainer.callbacks:
                callback.after_late_update(gradients.keys())

    def _is_needed(self, step: int) -> bool:
        ends_run = self._trainer.spec.plan.place(step).ends_run
        return ends_run or any(callback.needs_barrier(step) for callback in self._trainer.callbacks)
