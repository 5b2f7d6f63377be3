"""The one training loop, which every backend runs under. Without its clock and its callbacks it is:

    for step in plan.steps():
        for batch in spec.passes(step):
            with engine.accumulating(last=batch.is_last):
                engine.backward(batch.weight * workload.loss(engine.model, next(data)))
        engine.finish_gradients()
        engine.step(schedule.settings(step), clip)

The engine's barrier decides which steps overlap. The loop only tells it when a whole update is needed.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from bench.harness.callback import Callback
from bench.harness.journal import Journal, Losses
from bench.harness.loss_scale import LossScale
from bench.harness.memory import MemoryMeter
from bench.harness.profiling import StepProfiler
from bench.harness.recipe import Scaling, Schedule
from bench.harness.spec import TrainSpec
from bench.harness.statistics import GradientStatistics
from bench.harness.stopwatch import Stopwatch
from bench.harness.workloads.data import Batch
from bench.harness.workloads.plan import Step
from bench.parallel.barrier import BarrierListener
from bench.parallel.engine import Engine, Settings
from bench.system.collectives import shared_counts


@dataclass
class TrainingLoop(BarrierListener):
    """Takes the plan's steps. It is also the barrier's listener, so that late updates are timed and seen."""

    spec: TrainSpec
    engine: Engine
    schedule: Schedule
    scaling: Scaling
    statistics: GradientStatistics
    loss_scale: LossScale
    clock: Stopwatch
    memory: MemoryMeter
    journal: Journal
    callbacks: Sequence[Callback]
    profiler: StepProfiler
    _last_was_checked: bool = False

    def run(self, data: Iterator[Batch]) -> None:
        """Train until the plan ends or the loss diverges. `data` has a batch for each of `spec.passes`."""
        self.engine.barrier.listener = self
        for step in self.spec.plan.steps():
            is_checked = self._begin_step(step)
            with self.memory.measuring():
                losses = self._passes(step, data)
                settings = self._exchange(step)
            for callback in self.callbacks:
                callback.after_exchange(settings)
            with self.memory.measuring():
                self._update(settings)
            for callback in self.callbacks:
                callback.after_update()
            self._end_step(step, losses, settings, is_checked)
            if self.journal.diverged:
                break
        self.engine.barrier.finish_updates()  # a run that diverges may stop with an update under way
        self.profiler.stop()

    def _begin_step(self, step: Step) -> bool:
        """Return whether a callback will check this step closely."""
        barrier = self.engine.barrier
        self.profiler.before_step(step.index)
        self.memory.before_step(step)
        barrier.begin_step(needs_update=barrier.can_cross and self._keeps_barrier(step.index))
        self.clock.runs_on = barrier.is_crossed
        checks = [callback.before_step(step) for callback in self.callbacks]
        return any(checks)

    def _passes(self, step: Step, data: Iterator[Batch]) -> Losses:
        workload, engine, clock = self.spec.workload, self.engine, self.clock
        step, data = self._weighed(step, data)
        passes = self.spec.passes(step)
        if not passes:  # so that what a backend draws here is the same after a resume
            workload.seed(step.batches[-1].seed)
        losses = []
        for batch in passes:
            clock.begin("data")
            tensors = workload.on_device(next(data))
            workload.seed(batch.seed)
            for callback in self.callbacks:
                callback.before_forward(batch)
            clock.begin("forward")
            with engine.accumulating(last=batch.is_last):
                loss = workload.loss(engine.model, tensors)
                self.memory.sample()
                clock.begin("backward")
                factor = batch.weight * self.loss_scale.scale
                engine.backward(loss if factor == 1 else loss * factor)
                clock.end_backward()
            self.memory.count()
            if not batch.is_filler:
                losses.append((loss.detach().clone(), batch.count))
        return losses

    def _weighed(self, step: Step, data: Iterator[Batch]) -> tuple[Step, Iterator[Batch]]:
        """Weigh the micro-batches by their targets, if the loss does. All ranks must first count theirs."""
        targets = self.spec.workload.objective.targets
        if not targets:
            return step, data
        self.clock.begin("data")
        loaded = [(batch, next(data)) for batch in self.spec.passes(step)]
        counts = {batch.position: targets.count(tensors) for batch, tensors in loaded if not batch.is_filler}
        self.clock.begin("exchange")
        step = self.spec.plan.weighed(step, shared_counts(counts, len(step.batches)))
        return step, (targets.with_finite_loss(tensors) for _, tensors in loaded)

    def _exchange(self, step: Step) -> Sequence[Settings]:
        """Average the gradients, and return the update's settings, which may depend on them."""
        self.clock.begin("exchange")
        self.engine.finish_gradients()
        self.clock.begin("optimizer")
        factors = self.scaling.factors(step.index, self.statistics.measure(step))
        settings = self.schedule.settings(step.index, factors)
        self.clock.stop()
        return settings

    def _update(self, settings: Sequence[Settings]) -> None:
        self.clock.begin("optimizer")
        if self.loss_scale.unscale(self.engine):
            self.engine.step(settings, self.spec.recipe.clip)
        else:
            self.engine.zero_grad()
        self.clock.stop()

    def _end_step(self, step: Step, losses: Losses, settings: Sequence[Settings], is_checked: bool) -> None:
        self.engine.barrier.end_step()
        rate = fmean(group["lr"] for group in settings)
        is_usual = self._was_usual() and not self.profiler.disturbs(step.index)
        self.journal.add(step, losses, rate, self.statistics.noise_scale, is_checked, is_usual)
        self._last_was_checked = is_checked
        for callback in self.callbacks:
            callback.after_step(step)

    def _was_usual(self) -> bool:
        """Return whether the step that is ending took the time of any other."""
        barrier = self.engine.barrier
        if barrier.was_crossed != barrier.is_crossed:
            return False  # it overlapped only one of its neighbours
        if barrier.was_crossed and self._last_was_checked:
            return False  # the last step's checks gave the wire a head start
        return not (self.memory.is_due or self.loss_scale.has_skipped)

    def _keeps_barrier(self, step: int) -> bool:
        if self._needs_update(step):
            return True
        # One crossing alone leaves no step that can be timed, so it is made only if the user insists.
        would_start = not self.engine.barrier.is_crossed
        return would_start and not self.spec.engine_config.always_cross and self._needs_update(step + 1)

    def _needs_update(self, step: int) -> bool:
        ends_run = self.spec.plan.place(step).ends_run
        return ends_run or any(callback.needs_barrier(step) for callback in self.callbacks)

    def waiting(self) -> AbstractContextManager[None]:
        return self.clock.during("exchange")

    @contextmanager
    def updating(self, gradients: Mapping[str, Tensor | None]) -> Iterator[None]:
        with self.clock.during("optimizer"):
            for callback in self.callbacks:
                callback.before_late_update(gradients)
            yield
            for callback in self.callbacks:
                callback.after_late_update(gradients.keys())

    def all_updated(self) -> None:
        # Nothing is under way now, so the clock may stop for a replayed step's checks.
        with self.clock.during(None if self._last_was_checked else "optimizer"):
            for callback in self.callbacks:
                callback.after_late_updates()
