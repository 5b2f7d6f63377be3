"""The one training loop."""

from collections.abc import Iterator
from statistics import fmean
from typing import TYPE_CHECKING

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
    workload, engine, clock, losses = trainer.spec.workload, trainer.engine, trainer.stopwatch, []
    for batch in trainer.spec.passes(step):
        clock.begin("data")
        tensors = next(data)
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
            losses.append((loss.detach().clone(), len(batch.indices)))
    return losses
