"""The one training loop."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import torch
from torch import nn

from bench.backends.base import Replica
from bench.training.journal import Journal
from bench.training.parts import Parts
from bench.workloads.plan import MicroBatch, Step
from bench.workloads.workload import Batch, Workload


class Observer(Protocol):
    """Sees each step and changes nothing. Only `before_forward` runs on the clock."""

    def before_step(self, step: Step) -> bool:
        """Returns whether it will look so closely that the step's time means nothing."""

    def before_forward(self, batch: MicroBatch) -> None: ...

    def after_exchange(self) -> None: ...

    def after_update(self) -> None: ...


class Unobserved:
    def before_step(self, step: Step) -> bool:
        return False

    def before_forward(self, batch: MicroBatch) -> None: ...

    def after_exchange(self) -> None: ...

    def after_update(self) -> None: ...


def train(
    parts: Parts,
    workload: Workload,
    replica: Replica,
    data: Iterator[Batch],
    clip: float | None,
    observers: Sequence[Observer],
    journal: Journal,
) -> None:
    optimizer, watch = replica.optimizer, journal.stopwatch
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    optimizer.zero_grad()
    for step in parts.plan.steps():
        batches, losses, rate = step.micro_batches(parts.wiring.ranks), [], parts.rate(step.index)
        checked = [observer.before_step(step) for observer in observers]

        watch.start()
        for batch in batches:
            tensors = next(data)
            torch.default_generator.manual_seed(batch.seed)
            for observer in observers:
                observer.before_forward(batch)
            watch.lap("data")
            with replica.accumulating(last=batch.is_last):
                loss = workload.loss(replica.model, tensors)
                watch.lap("forward")
                (loss * batch.weight).backward()
                watch.lap_backward()
            watch.lap("exchange")
            losses.append(loss.detach())
        replica.finish_gradients()
        watch.lap("exchange")

        for observer in observers:
            observer.after_exchange()

        watch.start()
        if clip is not None:
            nn.utils.clip_grad_norm_(parameters, clip)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        watch.lap("optimizer")

        for observer in observers:
            observer.after_update()
        loss_sums = [float(loss) * len(batch.indices) for loss, batch in zip(losses, batches, strict=True)]
        journal.add(step, loss_sums, rate, any(checked))
        if journal.diverged:
            return
