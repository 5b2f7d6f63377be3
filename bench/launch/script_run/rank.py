"""What a run starts in each rank of a script: the backend, the timer, the pace and the verdict.

It changes little else. The generators are seeded, trackers are switched off, and the CPU stands in for GPUs
that are not there. Dropout and precision stay as the script has them.
"""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from bench import records, simulator
from bench.config.fields import from_fields
from bench.config.schema import BackendConfig
from bench.errors import as_typed
from bench.harness.profiling import StepProfiler
from bench.harness.stopwatch import Stopwatch
from bench.launch.script_run import protocol
from bench.launch.script_run.loading import SlowLoading
from bench.launch.script_run.pacer import Marks, Pacer, PaceRecorder
from bench.launch.script_run.protocol import EndReport, ExchangeVerdict, RankSettings, Reports, StepReport
from bench.launch.script_run.survey import Survey
from bench.launch.script_run.timer import Observer, StepTimer, TimedStep
from bench.launch.script_run.watching import ExchangeWatcher, checked_steps
from bench.parallel.barrier import Barrier
from bench.parallel.swap import Swapped, swap_ddp
from bench.parallel.wrapper.entry import wrappers
from bench.probe import libraries
from bench.probe.endings import Endings
from bench.probe.frames import script_line
from bench.probe.frameworks import FrameworkAdapters
from bench.probe.hooks import BackwardPass, Hook, Listener, listening
from bench.probe.lines import messages
from bench.probe.mailbox import Mailbox
from bench.probe.positions import Positions
from bench.probe.private.tensors import active_modes
from bench.probe.stand_ins import ON_CPU, STAND_IN, process_group
from bench.probe.stand_ins.cuda import StandIn, replace_nccl
from bench.records import CrossBarrier, Memory, ScriptLoop
from bench.records.timeline import Timeline
from bench.system.devices import seed_everything
from bench.system.heap import keep_freed_memory, peak_resident_bytes
from bench.system.patching import around, once_imported
from bench.system.processes import is_ending_with_error
from bench.verify.replay.traffic import sent_by_connection

_SECONDS_BETWEEN_REPORTS = 0.5  # since reading a GPU's clock makes the host wait
# This step never crosses the barrier, and the optimizer has its state by then.
_SETTLED_STEP = 1
_EAGER = "torch.compile ran as eager code, since compiled code can be neither paced nor moved to the CPU."
_NO_SAMPLES = "No tensor was seen to go into the model, so each step of a rank counts as one sample."
_ALONE = "One rank has no exchange, and so nothing was checked."
_HIDDEN = (
    "The bench.py beside the script hides Lockstep's package. Rename it before you add `import bench`, and "
    "until then type lockstep for python -m bench."
)
_OWN_EXCHANGES = {
    "FSDP": "shards its model with FSDP",
    "DeepSpeed": "trains under DeepSpeed",
    "parallelize": "has chosen its backend with Lockstep already",
    "by hand": "exchanges its gradients without DDP",
}


def install(settings: dict[str, Any]) -> None:
    """Follow the script for the rest of the process's life, given its `RankSettings` as plain data."""
    Rank(msgspec.convert(settings, RankSettings)).install()


class _StandingIn(Listener):
    """Keeps the stand-in's mode in force, also in the backward pass."""

    def __init__(self, mode: StandIn) -> None:
        self.modes = [mode]


class Rank(Listener, Observer):
    """One rank of a script's run. As a listener it comes last, and so ends a step that the rest have seen."""

    def __init__(self, settings: RankSettings) -> None:
        self._settings = settings
        self._config = from_fields(settings.config)
        self._rank = int(os.environ[protocol.RANK_VARIABLE])
        self._mailbox = Mailbox(Path(settings.mailbox))
        self._positions = Positions(self._mailbox)
        self._notes: dict[str, str] = {}
        self._survey = Survey()
        self._timer = StepTimer(settings.time_scale, self)
        is_watched = self._config.check != "none" and self._config.world_size > 1
        self._watcher = (
            ExchangeWatcher(self._config, self._timer, settings.side_interface) if is_watched else None
        )
        # Also on one rank, which is not watched, so that a baseline is timed on the same steps.
        self._set_aside = checked_steps(self._config) if self._config.check == "auto" else ()
        trace = self._mailbox.folder / records.PROFILE if self._rank == 0 else None
        self._profiler = StepProfiler(self._config.profile, self._config.steps or 0, trace)
        self._swapped: list[Swapped] = []
        self._barriers: list[Barrier] = []  # of those, and of the models that the script has parallelized
        self._stand_in: StandIn | None = None
        self._while_needed = ExitStack()  # the stand-in's mode
        self._marks: Marks | None = None
        self._loading = SlowLoading(settings.time_scale) if settings.time_scale > 1 else None
        self._stepped: list[Optimizer] = []  # in the first step, of which the last ends every step
        self._loop = ScriptLoop("none")
        self._memory: tuple[Memory, Memory] | None = None
        self._sent_before: dict[str, int] | None = None
        self._unreported: list[tuple[TimedStep, int, bool, bool]] = []
        self._reported_at = 0.0
        self._last = TimedStep(-1)
        self._is_checked = self._has_ended = False

    def install(self) -> None:
        settings, config = self._settings, self._config
        # With one seed, a script that sets none would draw the same data and masks on all ranks.
        torch.manual_seed(config.seed + self._rank)
        seed_everything(config.seed + self._rank)
        keep_freed_memory()
        options = self._mailbox.read(protocol.OPTIONS)
        self._stand_in_for_gpus(options.transport)
        process_group.meet_in(
            lambda number, _: dist.PrefixStore(f"group{number}", self._store), self._joining
        )
        process_group.play_own_rank(int(os.environ["LOCAL_RANK"]), settings.ranks)
        swap_ddp(config, replace(options, ranks=range(self._rank, self._rank + 1)), self._on_swapped)
        self._adapt_libraries()
        listening(self._survey)
        listening(self._timer)
        if self._watcher:
            self._watcher.start()
        listening(self)
        Endings(lambda _: None if is_ending_with_error() else self._end(), tells_how=False).install()

    # What the script is given.

    def _stand_in_for_gpus(self, transport: str) -> None:
        settings = self._settings
        if settings.gpus < settings.gpus_seen:
            self._stand_in = StandIn(settings.gpus, settings.gpus_seen, self._notes)
            self._while_needed = listening(_StandingIn(self._stand_in))
            self._stand_in.install()
        elif transport == "gloo":
            replace_nccl(self._notes)

        @around(torch, "compile")
        def _(original: Hook, *args: Any, **kwargs: Any) -> Any:
            if self._config.paced or settings.records_pace or (self._stand_in and self._stand_in.has_moved):
                torch.compiler.set_stance("force_eager")
                self._notes[_EAGER] = _EAGER
            return original(*args, **kwargs)

    def _adapt_libraries(self) -> None:
        settings = self._settings

        def on_cpu() -> None:
            self._notes[f"{STAND_IN} device"] = ON_CPU

        def on_other_strategy(strategy: str) -> None:
            self._refuse(f"The script asks for {strategy}. Run it on GPUs, or with device=simulated.")

        def refuse_if_provided(package: str) -> None:
            if package in libraries.provided:
                self._refuse(protocol.why_not_timed(package))

        FrameworkAdapters(
            settings.ranks, settings.gpus > 0, on_cpu, on_other_strategy, lambda: False, settings.nodes
        ).install()
        for package in libraries.LIBRARIES:
            once_imported(package, lambda module: refuse_if_provided(module.__name__))

    @cached_property
    def _store(self) -> dist.Store:
        return protocol.open_store(self._mailbox.folder, self._settings.store)

    @cached_property
    def _reports(self) -> Reports:
        return Reports(self._store, self._rank)

    def _joining(self, rank: int, world_size: int) -> AbstractContextManager[object]:
        ranks = self._config.world_size
        if (rank, world_size) != (self._rank, ranks):
            self._refuse(
                f"The script joins its process group as rank {rank} of {world_size}, in the process that is "
                f"rank {self._rank} of {ranks}. Have it read RANK and WORLD_SIZE, as under torchrun."
            )
        self._positions.open(rank, world_size)
        return self._positions.inside("init_process_group", uses_gpu=False)

    def _on_swapped(self, swapped: Swapped) -> None:
        self._swapped.append(swapped)
        self._survey.swapped.append(swapped.model)
        self._survey.wraps_at = self._survey.wraps_at or script_line()

    def _refuse(self, reason: str) -> NoReturn:
        messages.refuse(self._settings.mailbox, reason)

    # What the timer tells.

    def on_start(self, clock: Stopwatch, module: nn.Module | None) -> None:
        self._survey.first_called = module
        # A script whose model has come this far without a GPU names none, and need not pay for the mode.
        if self._stand_in and not self._stand_in.has_moved and list(active_modes()) == [self._stand_in]:
            self._while_needed.close()
        if self._watcher:
            compressed = (each.compressed_to for each in self._swapped if each.compressed_to)
            self._watcher.findings.declare(next(compressed, None), any(s.is_lossy for s in self._swapped))

    def on_loaded(self, clock: Stopwatch) -> None:
        if self._loading:
            self._loading.end(clock)

    def on_forward(self, samples: int) -> None:
        if self._marks:
            self._marks.begin_pass(samples)

    def is_trained(self, module: nn.Module) -> bool:
        return self._survey.holds(module)

    def ends_step(self, optimizer: Optimizer) -> bool:
        if self._timer.step.index:
            return optimizer is self._stepped[-1]
        is_last = self._survey.is_last_to_step(optimizer, self._stepped)
        self._stepped.append(optimizer)
        return is_last

    def on_step(self, step: TimedStep) -> None:
        if step.index == 0:
            self._settle()
        self._loop = self._survey.loop(step.passes)
        barriers = self._barriers
        is_usual = (
            all(barrier.was_crossed == barrier.is_crossed for barrier in barriers)
            and not (step.has_evaluated and not self._last.has_evaluated)  # unless every step does
            and step.index not in self._set_aside
            and not (step.was_skipped or self._profiler.disturbs(step.index))
        )
        is_checked = bool(self._watcher and self._watcher.is_checking)
        is_usual &= not (self._is_checked and any(barrier.is_crossed for barrier in barriers))
        self._unreported.append((step, self._survey.epoch, is_usual, is_checked))
        self._last, self._is_checked = step, is_checked
        self._profiler.before_step(step.index + 1)
        self._pace(step)
        self._positions.after_update()
        if step.index == _SETTLED_STEP:
            self._sent_before = sent_by_connection()
        if time.monotonic() - self._reported_at > _SECONDS_BETWEEN_REPORTS:
            self._report_steps()

    def _settle(self) -> None:
        """Take stock after the first step, and refuse a script that the run's keys cannot be kept for."""
        survey, config, clock = self._survey, self._config, self._timer.clock
        assert clock
        survey.settle()
        own = [wrapper.passes.barrier for wrapper in wrappers if wrapper.passes]
        self._barriers = list(dict.fromkeys([*(swapped.barrier for swapped in self._swapped), *own]))
        for barrier in self._barriers:
            barrier.listener = self._timer
        if config.world_size > 1 and survey.strategy == "none":
            self._refuse(
                f"The script trains without a process group, so each of the {config.world_size} ranks would "
                "train alone. Give it the arguments that make it distributed, or use nodes=1."
            )
        asked = next(self._keys_for_ddp(), None)
        if asked and survey.strategy in _OWN_EXCHANGES:
            self._refuse(
                f"The script {_OWN_EXCHANGES[survey.strategy]}, so {asked} has no DDP to take the place of. "
                "Leave that out, and the script is timed as it is."
            )
        pace: Timeline | None = self._mailbox.read(protocol.PACE)
        if self._settings.records_pace:
            self._marks = PaceRecorder(survey.models)
        elif pace:
            self._marks = Pacer(survey.models, pace, clock)
        # The clock's hooks come after the pacer's, so that the last layer's wait is part of the pass.
        if survey.parameters() and not survey.is_sharded:
            model = survey.as_one_module()
            named = dict(model.named_parameters())
            clock.follow(model)
            clock.hook_gradients(lambda name, hook: named[name].register_hook(hook), len(survey.models) > 1)

    def _keys_for_ddp(self) -> Iterator[str]:
        """Yield the run's settings that only a script under DDP can be given."""
        for key, usual in vars(BackendConfig("ddp")).items():
            value = getattr(self._config.backend, key)
            if value != usual and key not in ("colocate", "archive"):
                yield f"backend={value}" if key == "name" else f"backend.{key}={as_typed(value)}"
        if self._config.reduction != "native":
            yield f"reduction={self._config.reduction}"

    def _pace(self, step: TimedStep) -> None:
        if self._marks:
            self._marks.end_step(step.index, step.passes)
        for change in self._settings.pace_changes:
            if isinstance(self._marks, Pacer) and change.rank == self._rank and change.step <= step.index + 1:
                self._marks.slowness = change.times

    # The reports, and the end.

    def before_update(self, optimizer: Optimizer) -> None:
        if self._timer.step.index == _SETTLED_STEP and not self._memory:
            self._memory = self._survey.memory()

    def after_step(self, optimizer: Optimizer) -> None:
        if self._timer.step.index == self._config.steps:
            self._end()
            messages.halt()
        self._begin_loading()

    def after_backward(self, backward: BackwardPass) -> None:
        self._begin_loading()

    def _begin_loading(self) -> None:
        if self._loading and self._timer.clock:
            self._loading.begin(self._timer.clock)

    def _report_steps(self) -> None:
        steps, self._unreported = self._unreported, []
        self._reports.post(
            [
                StepReport(step.measured(), step.samples, epoch, step.rate, is_usual, is_checked)
                for step, epoch, is_usual, is_checked in steps
            ]
        )
        self._reported_at = time.monotonic()

    def _end(self) -> None:
        """Make the last report, after the run's steps or as the script ends by itself."""
        survey, clock, steps = self._survey, self._timer.clock, self._timer.step.index
        if self._has_ended or not (clock and steps):
            return
        self._has_ended = True
        self._report_steps()
        self._profiler.stop()
        are_finite = all(bool(shard.weights.values.isfinite().all()) for shard in survey.parameters())
        sent = self._bytes_sent(steps)  # now that the weights have been read, and so have all arrived
        outcome, notes = self._conclude()
        notes += [note for swapped in self._swapped for note in swapped.notes]
        notes += [*self._notes.values(), *sorted(simulator.replaced)]
        notes += [] if self._timer.has_counted_samples else [_NO_SAMPLES]
        notes += [_HIDDEN] if Path(sys.path[0], "bench.py").is_file() else []
        timeline = self._marks.timeline() if isinstance(self._marks, PaceRecorder) else None
        if not (self._marks or survey.is_sharded) and steps > 2:
            timeline = clock.timeline(max(1, self._last.samples // self._last.passes))
        report = EndReport(
            loop=self._loop,
            device=self._timer.device.name,
            outcome=outcome,
            notes=list(dict.fromkeys(notes)),
            weights_sha256=survey.weights_sha256(),
            are_finite=are_finite,
            memory=self._memory,
            peak_memory_bytes=peak_resident_bytes(),
            bytes_sent=sent,
            gradient_bytes=survey.gradient_bytes(),
            cross_barrier=self._cross_barrier(),
            seconds_per_sample=self._marks.own_seconds() if isinstance(self._marks, Pacer) else None,
            timeline=timeline if timeline and timeline.layers else None,
            trace=clock.on_the_wall_clock(),
        )
        self._reports.post([report])

    def _cross_barrier(self) -> CrossBarrier | None:
        if self._swapped:
            return self._swapped[0].cross_barrier()
        return next((wrapper.cross_barrier for wrapper in wrappers if wrapper.passes), None)

    def _bytes_sent(self, steps: int) -> float | None:
        counted = steps - _SETTLED_STEP - 1
        if self._sent_before is None or not counted:
            return None
        ours = self._watcher.connections if self._watcher else set()
        sent = (
            count - self._sent_before.get(key, 0)
            for key, count in sent_by_connection().items()
            if key not in ours
        )
        return sum(sent) / counted

    def _conclude(self) -> tuple[ExchangeVerdict, list[str]]:
        if not self._watcher:
            return ExchangeVerdict(), [_ALONE] if self._config.world_size == 1 else []
        self._watcher.guarded(self._watcher.conclude)()
        return self._watcher.outcome(), self._watcher.notes()
