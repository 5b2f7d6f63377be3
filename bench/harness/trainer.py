"""One process's part in a run: from a spec to trained weights.

The trainer builds the model, then the callbacks and the meters, and last the engine, which may wrap or shard
the model. It restores a checkpoint if the run is a resumed one, runs the loop, and records the outcome.
"""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from bench.errors import RunFailure
from bench.harness.adaptdl import AdaptDlStatistics
from bench.harness.adaptive_batch import BatchChooser
from bench.harness.callback import Callback
from bench.harness.checkpoint import Checkpointer
from bench.harness.evaluation import Evaluator
from bench.harness.gathering import Gatherer
from bench.harness.journal import Journal
from bench.harness.loop import TrainingLoop
from bench.harness.loss_scale import LossScale
from bench.harness.memory import MemoryMeter
from bench.harness.profiling import StepProfiler
from bench.harness.rank_state import RankState
from bench.harness.recipe import Scaling, Schedule
from bench.harness.reporting import ProgressLog, RecordUpdate, Reporter, SampleLog
from bench.harness.spec import TrainSpec
from bench.harness.statistics import GradientStatistics, Statistics
from bench.harness.stopwatch import Stopwatch
from bench.harness.workloads.data import Batch
from bench.harness.workloads.plan import AdaptivePlan
from bench.parallel.engine import Engine, EngineConfig
from bench.records import PROFILE, CrossBarrier, StepRow
from bench.system.collectives import all_gather_object
from bench.system.heap import peak_resident_bytes
from bench.system.tensors import assign, is_dense

CallbackFactory = Callable[["Trainer"], Callback]
# DDP lays its buckets out again after one step, and PowerSGD sets up its memory in the third.
_STEPS_BEFORE_RESUMING = 3
_ALWAYS_NEEDED = "tests, checkpoints or the run's end needed it too often"
_NO_BLOCKS = (
    "The model was gathered whole for each pass. To be gathered one at a time, its layers must be in an "
    "nn.ModuleList or nn.Sequential, run in every pass, and not have their outputs changed in place."
)
_RESUME_NOT_TRIED = (
    "With check=none, nothing has shown that the checkpoint holds all the state of your model and data. If "
    "they keep some elsewhere, the weights are not those of an uninterrupted run."
)


class Trainer:
    """Carries a spec out. Every rank has one and calls it alike, but only rank 0 uses `folder`.

    It makes the callbacks that the config's keys ask of the loop. `callbacks` make further ones, such as the
    verifier, while the model is still plain.
    """

    # These two exist from `fit` on.
    engine: Engine
    gatherer: Gatherer

    def __init__(
        self,
        spec: TrainSpec,
        callbacks: Iterable[CallbackFactory],
        folder: Path,
        reporter: Reporter,
        time_scale: float = 1.0,
    ) -> None:
        _refuse_unequal_steps(spec.plan.total_steps)
        self.spec = spec
        self.folder = folder
        self.notes: list[str] = []
        self.diverged = False
        # Gives what all ranks have sent so far. A callback that counts it puts its own function here.
        self.count_bytes: Callable[[], int | None] = lambda: None
        self._reporter = reporter
        self.loss_scale = LossScale(spec.workload.autocast == torch.float16, spec.sharding.scatters)
        self.model = spec.workload.build_model(spec.config.seed)
        self.rank_state = RankState(self.model, spec)
        if dist.get_rank():
            _scramble(self.model, dist.get_rank())
        self.stopwatch = Stopwatch(spec.workload.device, reporter.entering, time_scale)
        self.stopwatch.follow(self.model)
        self._journal = Journal(spec.plan, self.stopwatch, self._on_rows)
        self._scaling = Scaling(spec.recipe, spec.plan)
        self._schedule = Schedule(spec.recipe, spec.plan, self.model)
        self._statistics = _statistics_for(spec)
        self._callbacks = [*self._own_callbacks(), *(make(self) for make in callbacks)]
        self.memory = MemoryMeter(
            self.model, spec.workload.device, self.loss_scale, spec.workload.architecture.sparse
        )

    def fit(self, data: Iterator[Batch]) -> None:
        """Train the model, and put what was measured into the run's record."""
        spec, options = self.spec, self._engine_options()
        shapes = {name: parameter.shape for name, parameter in self.model.named_parameters()}
        spec.workload.compile(self.model)
        with spec.engine(self.model, spec.recipe.build_optimizer, options) as self.engine:
            self.gatherer = Gatherer(self.engine, spec.sharding, shapes)
            self._set_up()
            self._train(data)
            self._record_end()
            for callback in self._callbacks:
                callback.on_train_end(self.diverged)
        for callback in self._callbacks:
            callback.after_close()
        self.record(notes=[*self.notes, *self.rank_state.notes, *self.loss_scale.notes()])

    def accuracy(self, samples: int, test: bool) -> float | None:
        """Return rank 0's accuracy. The others only join its passes, if they hold shards of the weights."""
        if dist.get_rank() and not self.spec.sharding.shards_parameters:
            return None
        with self.engine.evaluating() as model:
            self.model.eval()
            accuracy = self.spec.workload.accuracy(model, samples, test, self._reporter)
            self.model.train()
        return accuracy

    def record(self, **fields: Any) -> None:
        """Put rank 0's values into the run's record."""
        if dist.get_rank() == 0:
            self._reporter(RecordUpdate(fields))

    def _own_callbacks(self) -> Iterator[Callback]:
        config, plan = self.spec.config, self.spec.plan
        yield ProgressLog(self._reporter, plan, self.folder)
        yield self.rank_state
        yield self._statistics
        if isinstance(plan, AdaptivePlan):
            yield BatchChooser(plan, self._journal, self._statistics, self.record)
        if config.test_every:
            meters = self.accuracy, lambda: self.count_bytes()
            yield Evaluator(self.spec, config.test_every, self._journal, *meters, self.record)
        if config.record_samples and dist.get_rank() == 0:
            yield SampleLog(self.folder, plan.first_step)

    def _engine_options(self) -> EngineConfig:
        """Complete the spec's options with this process's device, and with what is known of the model."""
        spec, workload = self.spec, self.spec.workload
        options = replace(spec.engine_config, device=workload.device, sparse=workload.architecture.sparse)
        if spec.sharding.shards_parameters:
            options = replace(options, blocks=workload.blocks(self.model))
            if not options.blocks and spec.config.backend.name == "fsdp":
                self.notes.append(_NO_BLOCKS)
        elif options.cross_barrier and workload.compiles:  # a model without blocks is compiled whole
            options = replace(options, blocks=workload.blocks(self.model) or ("",))
        return options

    def _set_up(self) -> None:
        """Hook everything onto the engine, and bring a resumed run to where it was."""
        for callback in self._callbacks:
            callback.setup(self.engine)
        self.stopwatch.setup(self.engine)
        self.memory.setup(self.engine)
        self.rank_state.attributes.ignore_additions()
        for callback in self._callbacks:
            callback.after_setup(self.engine)
        parts: dict[str, Any] = {c.checkpoint_key: c for c in self._callbacks if c.checkpoint_key}
        parts |= {"scaling": self._scaling, "loss_scale": self.loss_scale}
        checkpointer = Checkpointer(self.spec, self.model, self.gatherer, parts, self._journal, self.folder)
        self._callbacks.append(checkpointer)  # last, so that the others have seen a step before it is saved
        if self.spec.plan.first_step:
            self._resume(checkpointer)
        self.engine.zero_grad()

    def _resume(self, checkpointer: Checkpointer) -> None:
        """Repeat the first steps' passes, on which the order of a backend's sums depends. Then restore."""
        spec, engine, workload = self.spec, self.engine, self.spec.workload
        for step in map(spec.plan.step, range(min(spec.plan.first_step, _STEPS_BEFORE_RESUMING))):
            self.rank_state.before_step(step)
            for batch in spec.passes(step):
                workload.seed(batch.seed)
                with engine.accumulating(last=batch.is_last):
                    engine.backward(workload.loss(engine.model, workload.on_device(workload.load(batch))))
            engine.finish_gradients()
            engine.zero_grad()
            self._reporter()
        checkpointer.restore()
        if spec.config.check == "none" and workload.is_external:
            self.notes.append(_RESUME_NOT_TRIED)

    def _train(self, data: Iterator[Batch]) -> None:
        trace = self.folder / PROFILE if dist.get_rank() == 0 else None
        loop = TrainingLoop(
            self.spec,
            self.engine,
            self._schedule,
            self._scaling,
            self._statistics,
            self.loss_scale,
            self.stopwatch,
            self.memory,
            self._journal,
            self._callbacks,
            StepProfiler(self.spec.config.profile, self.spec.plan.total_steps, trace),
        )
        started = time.perf_counter()
        loop.run(data)
        self.record(training_seconds=time.perf_counter() - started)

    def _record_end(self) -> None:
        """Record how often the barrier was crossed and what memory it took, and see whether it diverged."""
        barrier = self.engine.barrier
        if self.spec.engine_config.cross_barrier:
            reason = None if barrier.steps else barrier.why_kept or _ALWAYS_NEEDED
            self.record(cross_barrier=CrossBarrier(barrier.steps > 0, barrier.steps, reason))
        self._reporter.entering("end")
        peak, weights = peak_resident_bytes(), self.engine.local_parameters()
        are_finite = all(bool(weights[name].isfinite().all()) for name in self.engine.spans.gradients)
        ends = all_gather_object([peak, are_finite])
        self.diverged = self._journal.diverged or not all(is_finite for _, is_finite in ends)
        memory, needed = self.memory.results(self.spec.sharding)
        self.record(peak_memory_bytes=max(peak for peak, _ in ends), memory=memory, memory_needed=needed)

    def _on_rows(self, rows: list[StepRow]) -> None:
        for callback in self._callbacks:
            callback.on_rows(rows)


def _statistics_for(spec: TrainSpec) -> GradientStatistics:
    config = spec.config
    if config.statistics == "adaptdl":
        return AdaptDlStatistics(config.batch_size)
    wants_noise_scale = config.statistics == "always" or config.adaptive_batch
    if wants_noise_scale or spec.recipe.needs_norms:
        return Statistics(wants_noise_scale, spec.sharding.gradient_ranks)
    return GradientStatistics()


def _scramble(model: nn.Module, rank: int) -> None:
    """Make this rank's weights differ, so that a backend that fails to broadcast them is found out.

    Another seed would also change what no backend sends, such as a random table in a plain attribute.
    """
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.itemsize > 1 and is_dense(parameter):
            assign(parameter, parameter.detach().roll(rank))


def _refuse_unequal_steps(total_steps: int) -> None:
    steps = all_gather_object(total_steps)
    least, most = min(steps), max(steps)
    if dist.get_rank() == 0 and least < most:
        raise RunFailure(
            f"rank {steps.index(least)}'s data gives {least} steps and rank {steps.index(most)}'s {most}, so "
            f"one would wait for ever. Give every rank the same data, or set steps={least}"
        )
