"""All that watches one rank's loop besides the checker, as the config asks for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch.distributed as dist
from torch import nn

from bench.backends.tensors import trainable
from bench.config.changes import PaceChange
from bench.config.links import LinkChange
from bench.launch.emulated.network import Network
from bench.launch.processes import Outbox
from bench.launch.spec import RunSpec
from bench.system.collectives import barrier
from bench.training.adaptdl import AdaptDlStatistics
from bench.training.callback import Callback
from bench.training.goodput import BatchChooser
from bench.training.journal import Journal
from bench.training.rank_state import RankState
from bench.training.readings import SampleLog, Tester
from bench.training.saving import Stateful
from bench.training.scaling import Scaling
from bench.training.schedule import Schedule
from bench.training.statistics import Statistics
from bench.workloads.adaptive import AdaptivePlan
from bench.workloads.paced import PacedModel
from bench.workloads.plan import Step


@dataclass
class LinkChanger(Callback):
    coming: list[LinkChange]  # in order
    network: Network

    def before_step(self, step: Step) -> bool:
        while self.coming and self.coming[0].step <= step.index:  # earlier ones too, after a resume
            change = self.coming.pop(0)
            if dist.get_rank() == 0:
                self.network.shape(change.host, change.bits_per_second)
            barrier()
        return False


@dataclass(frozen=True)
class PaceChanger(Callback):
    changes: Sequence[PaceChange]  # in order
    model: PacedModel

    def before_step(self, step: Step) -> bool:
        for change in self.changes:
            if change.step <= step.index and change.rank == dist.get_rank():
                self.model.slowness = change.times
        return False


@dataclass(frozen=True)
class Whereabouts(Callback):
    """With the stopwatch, it lets the launcher say who was waiting for whom."""

    send: Outbox

    def before_step(self, step: Step) -> bool:
        self.send.entering("data", step.index)
        return False

    def after_update(self) -> None:
        self.send.entering("bookkeeping")


@dataclass
class Company:
    """The loop's schedule and observers, and those of them that a checkpoint must keep."""

    schedule: Schedule
    callbacks: list[Callback]
    stateful: dict[str, Stateful]


def company_for(
    spec: RunSpec,
    model: nn.Module,
    rank_state: RankState,
    journal: Journal,
    network: Network | None,
    folder: Path,
    send: Outbox,
    learn: Callable[..., None],
) -> Company:
    config, plan, workload = spec.config, spec.plan, spec.workload
    callbacks: list[Callback] = [Whereabouts(send), rank_state]
    scaling = Scaling(spec.recipe, plan)
    stateful: dict[str, Stateful] = {"scaling": scaling}
    if workload.may_keep_state:
        stateful["attributes"] = rank_state
    if network:
        callbacks.append(LinkChanger(list(spec.link_changes), network))
    if isinstance(model, PacedModel) and spec.pace_changes:
        callbacks.append(PaceChanger(spec.pace_changes, model))

    gauge: Statistics | AdaptDlStatistics | None = None
    wants_noise_scale = config.statistics == "always" or config.adaptive_batch
    if config.statistics == "adaptdl":
        callbacks.append(gauge := AdaptDlStatistics(trainable(model), config.batch_size))
    elif wants_noise_scale or spec.recipe.needs_norms:
        stateful["statistics"] = gauge = Statistics(trainable(model), pairs=wants_noise_scale)
        callbacks.append(gauge)
    if isinstance(plan, AdaptivePlan) and plan.is_replay:
        learn(decisions=plan.decisions)
    elif isinstance(plan, AdaptivePlan) and isinstance(gauge, Statistics):
        stateful["decisions"] = chooser = BatchChooser(
            plan, journal, gauge, lambda made: learn(decisions=made)
        )
        callbacks.append(chooser)

    def accuracies() -> tuple[float, float]:
        on_train, on_test = (
            workload.accuracy(model, min(len(part), len(workload.data.test)), bool(test), send)
            for test, part in enumerate((workload.data.train, workload.data.test))
        )
        return on_train or 0.0, on_test or 0.0

    if config.test_every:
        tester = Tester(plan, config.test_every, journal, accuracies, lambda taken: learn(readings=taken))
        stateful["readings"] = tester
        callbacks.append(tester)
    if config.record_samples and dist.get_rank() == 0:
        callbacks.append(SampleLog(folder, plan.first_step))
    return Company(Schedule(scaling, gauge, spec.recipe.clip), callbacks, stateful)
