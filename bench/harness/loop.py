"""The one training loop."""

from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

from bench.harness.journal import Losses
from bench.harness.workloads.data import Batch
from bench.harness.workloads.plan import Step
from bench.system.collectives import shared_counts

if TYPE_CHECKING:
    from bench.harness.trainer import Trainer


def train(trainer: "Trainer", data: Iterator[Batch]) -> None:
    spec, engine, callbacks, clock = trainer.spec, trainer.engine, trainer.callbacks, trainer.stopwatch
    memory, loss_scale, barrier = trainer.memory, trainer.loss_scale, trainer.barrier
    for step in spec.plan.steps():
        memory.before_step(step)
        barrier.before_step(step)
        checked = [callback.before_step(step) for callback in callbacks]

        with memory.measuring():
            losses = _passes(trainer, step, data)
            clock.begin("exchange")
            barrier.after_passes()
            engine.finish_gradients()
            clock.begin("optimizer")
            norms = trainer.statistics.measure(step)
            settings = trainer.schedule.settings(step.index, trainer.scaling.factors(step.index, norms))
            clock.stop()
        for callback in callbacks:
            callback.after_exchange(settings)

        with memory.measuring():
            clock.begin("optimizer")
            if loss_scale.unscale(engine):
                engine.step(settings, spec.recipe.clip)
            else:
                engine.zero_grad()
            clock.stop()
        for callback in callbacks:
            callback.after_update()

        is_usual = barrier.after_update(step, any(checked)) and not (memory.is_due or loss_scale.has_skipped)
        rate = fmean(group["lr"] for group in settings)
        trainer.journal.add(step, losses, rate, trainer.statistics.noise_scale, any(checked), is_usual)
        for callback in callbacks:
            callback.after_step(step)
        if trainer.journal.diverged:
            return


def _passes(trainer: "Trainer", step: Step, data: Iterator[Batch]) -> Losses:
    spec, workload, engine, clock = trainer.spec, trainer.spec.workload, trainer.engine, trainer.stopwatch
    losses = []
    if targets := workload.objective.targets:  # no weight is known until all ranks have counted
        clock.begin("data")
        loaded = [(batch, next(data)) for batch in spec.passes(step)]
        counts = {batch.position: targets.count(tensors) for batch, tensors in loaded if not batch.is_filler}
        data = (targets.with_finite_loss(tensors) for _, tensors in loaded)
        clock.begin("exchange")
        step = spec.plan.weighed(step, shared_counts(counts, len(step.batches)))
    if not (passes := spec.passes(step)):  # so that what a backend draws here is the same after a resume
        workload.seed(step.batches[-1].seed)
    for batch in passes:
        clock.begin("data")
        tensors = workload.on_device(next(data))
        workload.seed(batch.seed)
        for callback in trainer.callbacks:
            callback.before_forward(batch)
        clock.begin("forward")
        with engine.accumulating(last=batch.is_last):
            loss = workload.loss(engine.model, tensors)
            trainer.barrier.finish_updates()
            trainer.memory.sample()
            clock.begin("backward")
            factor = batch.weight * trainer.loss_scale.scale
            engine.backward(loss if factor == 1 else loss * factor)
            clock.end_backward()
        trainer.memory.count()
        if not batch.is_filler:
            losses.append((loss.detach().clone(), batch.count))
    return losses
