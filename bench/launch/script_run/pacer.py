"""Makes a script take as long as it would on another device, while it really computes.

Each layer ends with a mark: its module's return in the forward pass, and its gradient in the backward pass.
A `PaceRecorder` notes the CPU's time from one mark to the next, and a `Pacer` waits at each mark until that
layer's time is up. Neither counts what is spent on waiting for other ranks, or on a late update.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from statistics import median
from typing import Any

from torch import nn

from bench.harness.journal import unqueued_seconds
from bench.harness.stopwatch import Stopwatch
from bench.harness.workloads.paced import Metronome, PassTimes, median_layers
from bench.probe.hooks import BackwardPass, Listener, is_in_backward, listening
from bench.probe.models import Model
from bench.probe.shards import GradientHooks, shards_of
from bench.records.timeline import Timeline

Mark = tuple[str, str]  # "forward" or "backward", and a tensor's name
_SETTLING_STEPS = 2  # DDP lays its buckets out again in the second


class Marks(Listener):
    """Calls `reach` at each mark of the models' training passes."""

    def __init__(self, models: Sequence[Model]) -> None:
        shards = shards_of(*models)
        trained = {name: s for name, s in shards.items() if not s.is_buffer and s.held.requires_grad}
        self.shapes = {name: shard.weights.shape for name, shard in trained.items()}
        self.buffer_bytes = sum(shard.held.nbytes for shard in shards.values() if shard.is_buffer)
        self.is_in_pass = False
        modules = [member for model in models for member in model.modules()]
        # A module's time goes to its first parameter. A wrapper gives way to what it wraps.
        firsts = {
            name[: len(name) - len(name.replace(":", ".").rpartition(".")[2])]: name
            for name in reversed(trained)
        }
        self._names = {module: firsts[prefix] for prefix, module in dict(modules).items() if prefix in firsts}
        hooks = GradientHooks(lambda name, _: self._see(("backward", name)))
        hooks.add(trained, modules)
        listening(hooks)
        listening(self)

    def begin_pass(self, samples: int) -> None:
        self.is_in_pass = True

    def end_step(self, step: int, passes: int) -> None:
        """Note that a step of so many backward passes has ended."""

    def reach(self, mark: Mark) -> None:
        raise NotImplementedError

    def after_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        if module in self._names and not is_in_backward():
            self._see(("forward", self._names[module]))

    def after_backward(self, backward: BackwardPass) -> None:
        self.is_in_pass = False

    def _see(self, mark: Mark) -> None:
        if self.is_in_pass:
            self.reach(mark)


class PaceRecorder(Marks):
    """Records the timeline of one pass. It goes by the thread's CPU time, which no other rank can disturb."""

    def __init__(self, models: Sequence[Model]) -> None:
        super().__init__(models)
        self._steps: list[PassTimes] = []  # each with the mean over its passes
        self._spent: PassTimes = defaultdict(float)
        self._samples: list[int] = []
        self._since = 0.0

    def begin_pass(self, samples: int) -> None:
        super().begin_pass(samples)
        self._samples.append(samples)
        self._since = time.thread_time()

    def reach(self, mark: Mark) -> None:
        before, self._since = self._since, time.thread_time()
        self._spent[mark] += self._since - before

    def end_step(self, step: int, passes: int) -> None:
        if step >= _SETTLING_STEPS:
            self._steps.append({mark: seconds / passes for mark, seconds in self._spent.items()})
        self._spent.clear()

    def timeline(self) -> Timeline | None:
        if not (self._steps and self._samples):
            return None
        samples = round(sum(self._samples) / len(self._samples))
        return Timeline(samples, median_layers(self._steps, self.shapes), self.buffer_bytes)


class Pacer(Marks):
    """Waits a timeline out, for as many samples as each pass has."""

    def __init__(self, models: Sequence[Model], timeline: Timeline, clock: Stopwatch) -> None:
        super().__init__(models)
        self.slowness = 1.0  # of this rank
        self._clock = clock
        self._samples = timeline.samples
        self._seconds = {("forward", layer.name): layer.forward for layer in timeline.layers}
        self._seconds |= {("backward", layer.name): layer.backward for layer in timeline.layers}
        # A module may run several times in a pass, or not in every pass. Its time is shared out accordingly.
        self._reached: Counter[Mark] = Counter()
        self._times_per_pass: dict[Mark, float] = {}
        self._metronome = Metronome()
        self._share = self._since = 0.0
        # For each pass: the seconds a sample that this rank has really needed, without the pace.
        self._own: list[float] = []
        self._pass_samples, self._own_since = 1, 0.0

    def begin_pass(self, samples: int) -> None:
        super().begin_pass(samples)
        self._share = self._clock.time_scale * self.slowness * samples / self._samples
        self._metronome.late = 0.0
        self._pass_samples = samples
        self._own.append(0.0)
        self._restart()

    def reach(self, mark: Mark) -> None:
        self._reached[mark] += 1
        seconds = self._share * self._seconds.get(mark, 0) / self._times_per_pass.get(mark, 1)
        self._own[-1] += (unqueued_seconds() - self._clock.interrupted - self._own_since) / self._pass_samples
        self._metronome.wait(seconds, self._since + self._clock.interrupted)
        self._restart()

    def own_seconds(self) -> float | None:
        """Return the seconds a sample that a usual pass would take unpaced, with a core to itself."""
        return median(self._own) if self._own else None

    def _restart(self) -> None:
        self._since = time.perf_counter() - self._clock.interrupted
        self._own_since = unqueued_seconds() - self._clock.interrupted

    def end_step(self, step: int, passes: int) -> None:
        self._times_per_pass = {mark: count / passes for mark, count in self._reached.items()}
        self._reached.clear()
