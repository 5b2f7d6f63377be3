"""One process's model, engine, clock and callbacks, from a spec to trained weights."""

import re
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bench.errors import RunFailure
from bench.harness.barrier import Barrier
from bench.harness.callback import Callback, GradientStatistics
from bench.harness.checkpointing import resume
from bench.harness.gathering import Gatherer
from bench.harness.journal import Journal
from bench.harness.loop import train
from bench.harness.loss_scale import LossScale
from bench.harness.memory import MemoryMeter
from bench.harness.rank_state import RankState
from bench.harness.reporting import ProgressLog, RecordUpdate, Reporter
from bench.harness.scaling import Scaling
from bench.harness.schedule import Schedule
from bench.harness.spec import TrainSpec
from bench.harness.stopwatch import Stopwatch
from bench.harness.workloads.data import Batch
from bench.parallel.engine import Engine
from bench.records import StepRow
from bench.system.collectives import all_gather_object
from bench.system.tensors import assign, is_dense

CallbackFactory = Callable[["Trainer"], Callback]
_NO_BLOCKS = (
    "The model was gathered whole for each pass. To be gathered one at a time, its layers must be in an "
    "nn.ModuleList or nn.Sequential, run in every pass, and not have their outputs changed in place."
)


class Trainer:
    """All of its methods are collective. Only rank 0 uses `folder`."""

    engine: Engine  # from `fit` on

    def __init__(
        self, spec: TrainSpec, callbacks: Iterable[CallbackFactory], folder: Path, reporter: Reporter
    ) -> None:
        _refuse_unequal_steps(spec.plan.total_steps)
        self.spec = spec
        self.folder = folder
        self.reporter = reporter
        self.notes: list[str] = []
        self.diverged = False
        self.loss_scale = LossScale(spec.workload.autocast == torch.float16, spec.sharding.scatters)
        self.model = spec.workload.build_model(spec.config.seed)
        self._shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        self.rank_state = RankState(self.model, spec.workload, spec.ranks, spec.config.reduction == "exact")
        if dist.get_rank():
            _scramble(self.model, dist.get_rank())
        self.stopwatch = Stopwatch(self.model, spec.workload.device, reporter.entering)
        self.journal = Journal(spec.plan, self.stopwatch, self._on_rows)
        self.scaling = Scaling(spec.recipe, spec.plan)
        self.schedule = Schedule(spec.recipe, spec.plan, self.model)
        self.barrier = Barrier(self)
        self.callbacks: list[Callback] = [ProgressLog(reporter, spec.plan, folder), self.rank_state]
        self.callbacks += (make(self) for make in callbacks)
        measuring = (callback for callback in self.callbacks if isinstance(callback, GradientStatistics))
        self.statistics = next(measuring, GradientStatistics())
        self.memory = MemoryMeter(self.model, spec.workload.device, self.loss_scale)

    @property
    def gatherer(self) -> Gatherer:
        return Gatherer(self.engine, self.spec.sharding, self._shapes)

    def fit(self, data: Iterator[Batch]) -> None:
        spec, options = self.spec, replace(self.spec.engine_config, device=self.spec.workload.device)
        if spec.sharding.shards_parameters:
            options = replace(options, blocks=spec.workload.blocks(self.model))
            if not options.blocks and spec.config.backend.name == "fsdp":
                self.notes.append(_NO_BLOCKS)
        if options.cross_barrier and spec.workload.compiles:
            options = replace(options, blocks=spec.workload.blocks(self.model) or ("",))
        spec.workload.compile(self.model)
        if spec.sharding.stage and spec.workload.device.name == "cpu":
            self.stopwatch.time_waits()
        with spec.engine(self.model, spec.recipe.build_optimizer, options) as self.engine:
            for callback in self.callbacks:
                callback.setup(self.engine)
            self.stopwatch.setup(self.engine)
            self.barrier.setup(self.engine)
            self.memory.setup(self.engine)
            self.rank_state.attributes.ignore_additions()
            for callback in self.callbacks:
                callback.after_setup(self.engine)
            if spec.plan.first_step:
                resume(self)
            self.engine.zero_grad()
            started = time.perf_counter()
            train(self, data)
            if options.cross_barrier:
                self.record(cross_barrier=self.barrier.close())
            self.record(training_seconds=time.perf_counter() - started)
            self.reporter.entering("end")
            peak, weights = _peak_memory(), self.engine.local_parameters()
            are_finite = all(bool(weights[name].isfinite().all()) for name in self.engine.spans.gradients)
            ends = all_gather_object([peak, are_finite])
            self.diverged = self.journal.diverged or not all(is_finite for _, is_finite in ends)
            memory, needed = self.memory.results(spec.sharding)
            self.record(peak_memory_bytes=max(peak for peak, _ in ends), memory=memory, memory_needed=needed)
            for callback in self.callbacks:
                callback.on_train_end(self.diverged)
        for callback in self.callbacks:
            callback.after_close()
        self.record(notes=[*self.notes, *self.rank_state.notes, *self.loss_scale.notes()])

    def accuracy(self, samples: int, test: bool) -> float | None:
        """Only rank 0's counts. The others join its passes if they hold shards of the parameters."""
        if dist.get_rank() and not self.spec.sharding.shards_parameters:
            return None
        with self.engine.evaluating() as model:
            self.model.eval()
            accuracy = self.spec.workload.accuracy(model, samples, test, self.reporter)
            self.model.train()
        return accuracy

    def record(self, **fields: Any) -> None:
        """Put rank 0's values into the run's record."""
        if dist.get_rank() == 0:
            self.reporter(RecordUpdate(fields))

    def _on_rows(self, rows: list[StepRow]) -> None:
        for callback in self.callbacks:
            callback.on_rows(rows)


def _scramble(model: nn.Module, rank: int) -> None:
    """So that a backend that fails to broadcast the weights is found out.

    Another seed would also change what no backend sends, such as a random table in a plain attribute.
    """
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.itemsize > 1 and is_dense(parameter):
            assign(parameter, parameter.detach().roll(rank))


def _refuse_unequal_steps(total_steps: int) -> None:
    steps = all_gather_object(total_steps)
    if dist.get_rank() == 0 and (least := min(steps)) < (most := max(steps)):
        raise RunFailure(
            f"rank {steps.index(least)}'s data gives {least} steps and rank {steps.index(most)}'s {most}, so "
            f"one would wait for ever. Give every rank the same data, or set steps={least}"
        )


def _peak_memory() -> int:
    status = Path("/proc/self/status").read_text()
    return 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)))
