"""The one training loop."""

from collections.abc import Iterator, Sequence
from statistics import fmean

from torch import nn

from bench.backends.base import Replica
from bench.training.callback import Callback
from bench.training.journal import Journal
from bench.training.norms import total_norm
from bench.training.parts import Parts
from bench.training.schedule import Schedule
from bench.workloads.data import Batch
from bench.workloads.workload import Workload


def train(
    parts: Parts,
    workload: Workload,
    replica: Replica,
    data: Iterator[Batch],
    schedule: Schedule,
    callbacks: Sequence[Callback],
    journal: Journal,
) -> None:
    optimizer, watch = replica.optimizer, journal.stopwatch
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    optimizer.zero_grad()
    for step in parts.plan.steps():
        batches, losses, rate = step.micro_batches(parts.wiring.ranks), [], parts.rate(step.index)
        checked = [callback.before_step(step) for callback in callbacks]

        for batch in batches:
            watch.begin("data")
            tensors = next(data)
            workload.seed(batch.seed)
            for callback in callbacks:
                callback.before_forward(batch)
            watch.begin("forward")
            with replica.accumulating(last=batch.is_last):
                loss = workload.loss(replica.model, tensors)
                watch.begin("backward")
                (loss * batch.weight).backward()
                watch.end_backward()
            losses.append((loss.detach().clone(), len(batch.indices)))
        watch.begin("exchange")
        replica.finish_gradients()
        watch.begin("optimizer")
        rates = schedule.rates(step, rate)
        watch.stop()

        for callback in callbacks:
            callback.after_exchange(rates)

        watch.begin("optimizer")
        if schedule.clip is not None:
            nn.utils.clip_grads_with_norm_(parameters, schedule.clip, total_norm(p.grad for p in parameters))
        for group, own in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = own
        optimizer.step()
        optimizer.zero_grad()
        watch.stop()

        for callback in callbacks:
            callback.after_update()
        journal.add(step, losses, fmean(rates), schedule.noise_scale, any(checked))
        for callback in callbacks:
            callback.after_step(step)
        if journal.diverged:
            return
