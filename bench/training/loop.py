"""The one training loop."""

from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

from bench.system.collectives import shared_counts
from bench.training.journal import Losses
from bench.workloads.data import Batch
from bench.workloads.plan import Step

if TYPE_CHECKING:
    from bench.training.trainer import Trainer


def train(trainer: "Trainer", data: Iterator[Batch]) -> None:
    spec, engine, callbacks, clock = trainer.spec, trainer.engine, trainer.callbacks, trainer.stopwatch
    for step in spec.plan.steps():
        rate = spec.recipe.rate(step.index)
        checked = [callback.before_step(step) for callback in callbacks]

        with trainer.memory.measuring(step):
            losses = _passes(trainer, step, data)
            clock.begin("exchange")
            engine.finish_gradients()
            clock.begin("optimizer")
            norms = trainer.statistics.measure(step)
            rates = [rate * factor for factor in trainer.scaling.factors(step.index, norms)]
            settings = [{"lr": rate} for rate in rates]
            clock.stop()
        for callback in callbacks:
            callback.after_exchange(settings)

        with trainer.memory.measuring(step):
            clock.begin("optimizer")
            engine.step(settings, spec.recipe.clip)
            clock.stop()
        for callback in callbacks:
            callback.after_update()

        trainer.journal.add(step, losses, fmean(rates), trainer.statistics.noise_scale, any(checked))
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
    for batch in spec.passes(step):
        clock.begin("data")
        tensors = workload.on_device(next(data))
        workload.seed(batch.seed)
        for callback in trainer.callbacks:
            callback.before_forward(batch)
        clock.begin("forward")
        with engine.accumulating(last=batch.is_last):
            loss = workload.loss(engine.model, tensors)
            trainer.memory.sample()
            clock.begin("backward")
            engine.backward(loss * batch.weight)
            clock.end_backward()
        trainer.memory.count()
        if not batch.is_filler:
            losses.append((loss.detach().clone(), batch.count))
    return losses
