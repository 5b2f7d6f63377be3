"""Splits a step's time into its phases.

The loop sets a mark where each phase begins. On a GPU a mark is an event in the stream, which is read only
later, so that timing never makes the host wait. Backends wait inside the forward and backward calls, so
hooks on the model tell where the compute really begins and ends.
"""

import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bench.harness.workloads.rows import RowCounter
from bench.parallel.engine import Engine, GradientHook
from bench.records import PHASES
from bench.records.timeline import Layer, Timeline
from bench.system.devices import Cpu
from bench.system.patching import around
from bench.system.tensors.buffers import buffer_bytes, buffer_slots

TRACED_STEPS = 50
WARM_UP_STEPS = 3
Lap = tuple[str, float, float]  # a phase, with its start and its end
Span = tuple[float, float]


class Stopwatch:
    """One rank's clock, which runs `time_scale` times too slowly. It tells `entering` of each new phase."""

    def __init__(self, device: Cpu, entering: Callable[[str], None], time_scale: float = 1.0) -> None:
        self.time_scale = time_scale
        self.interrupted = 0.0  # the host's seconds so far in timed waits, and in blocks of `during`
        self._trace: deque[tuple[int, list[Lap]]] = deque(maxlen=TRACED_STEPS)
        # An exchange is under way, so the clock must not stop: a step then lasts until the next one starts.
        self.runs_on = False
        self._steps = 0
        self._device = device
        self._entering = entering
        # Each mark with the phase that begins there, or None where the clock stops.
        self._phases: list[str | None] = []
        self._marks: list[Any] = []
        self._waits: list[Span] = []
        # The gradients of the backward pass that is under way, by name.
        self._gradients: list[tuple[str, Any]] = []
        # Of the warm-up steps, the latest pass that reached the most tensors: its marks, and then its times.
        self._warm_marks: list[tuple[str, Any]] = []
        self._warm_pass: list[tuple[str, float]] = []
        self._hooks: dict[str, RemovableHandle] = {}
        self._needed: set[str] = set()
        self.follow(nn.Module())

    def follow(self, model: nn.Module) -> None:
        """Take the model whose passes are timed, before a backend shards it."""
        self._shapes = {name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}
        self._rows = RowCounter(model)
        self._model = model

    def hook_gradients(
        self, register: Callable[[str, GradientHook], RemovableHandle], varies: bool = False
    ) -> None:
        """Have `register` hook each of the model's gradients, by its name.

        After the warm-up only those that have ended a pass stay hooked, unless what a pass reaches `varies`.
        """
        self._needed = set(self._shapes) if varies else set()
        for name in self._shapes:
            self._hooks[name] = register(name, partial(self._see_gradient, name))

    def setup(self, engine: Engine) -> None:
        self.hook_gradients(engine.register_gradient_hook)
        if buffer_slots(self._model):
            # Through the class, since TorchScript hides the method.
            nn.Module.register_forward_pre_hook(self._model, self.see_forward, prepend=True)

    def time_waits(self, *kinds: type) -> None:
        """Count every `wait` of these classes as exchange. A sharded backend waits in all phases.

        Only on the CPU: a GPU waits in its own streams.
        """

        own_thread = threading.get_ident()  # A transport's threads wait while this one computes.

        def timed(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            started, before = time.perf_counter(), self.interrupted
            try:
                return original(*arguments, **named)
            finally:
                if threading.get_ident() == own_thread and self.phase:
                    self._waits.append((started, time.perf_counter()))
                    self.interrupted = before + time.perf_counter() - started

        for kind in kinds:
            around(kind, "wait")(timed)

    @property
    def phase(self) -> str | None:
        """The phase that is under way, or None if the clock stands still."""
        return self._phases[-1] if self._phases else None

    def rename(self, phase: str) -> None:
        """Count the time since the last mark as this phase, now that it is known what it went on."""
        self._phases[-1] = phase

    def begin(self, phase: str) -> None:
        self._add(phase, self._device.mark())
        self._gradients = []
        self._entering(phase)

    def stop(self) -> None:
        """Pause the clock, unless it `runs_on`."""
        self._add("optimizer" if self.runs_on else None, self._device.mark())

    @contextmanager
    def during(self, phase: str | None) -> Iterator[None]:
        """Interrupt the present phase with another, or with a pause."""
        present, started, before = self.phase, time.perf_counter(), self.interrupted
        self._add(phase, self._device.mark())
        self._entering(phase or "bookkeeping")
        yield
        self._add(present, self._device.mark())
        self._entering(present or "bookkeeping")
        self.interrupted = before + time.perf_counter() - started

    def see_forward(self, *_: object) -> None:
        """Count what came before the forward pass proper as exchange: it was the broadcast of the buffers."""
        if self.phase == "forward":
            self.rename("exchange")
            self.begin("forward")

    def end_backward(self) -> None:
        """End the backward phase at its last gradient. The rest of that call was spent on the exchange."""
        if self._steps < WARM_UP_STEPS:
            self._rows.end_pass()
        if not self._gradients:
            self.begin("exchange")
            return
        last, mark = self._gradients[-1]
        self._needed.add(last)
        if self._steps < WARM_UP_STEPS:
            if len(self._gradients) + 1 >= max(len(self._warm_marks), len(self._warm_pass)):
                self._warm_marks = [("", self._marks[-1]), *self._gradients]
        elif len(self._hooks) > len(self._needed):
            for name in self._hooks.keys() - self._needed:
                self._hooks.pop(name).remove()
        self._add("exchange", mark)

    def finish(self, step: int) -> Callable[[], list[float]]:
        """End a step, and return what reads its seconds in each of `PHASES`. Only that waits for a GPU."""
        if self._warm_marks:  # now, since a GPU's clock gives long spans only coarsely
            names, marks = zip(*self._warm_marks, strict=True)
            self._warm_pass = list(zip(names, self._device.seconds(marks), strict=True))
        if self.runs_on:
            self._add(None, self._device.mark())
        marks = self._marks
        read = partial(self._read, step, self._phases, marks, self._waits)
        self._phases, self._marks, self._waits, self._warm_marks = [], [], [], []
        if self.runs_on:  # the next step starts at the very mark at which this one ends
            self._add("data", marks[-1])
        self._steps += 1
        return read

    def timeline(self, samples: int) -> Timeline:
        """Return the backward pass, tensor by tensor, as the last steps before the timed ones went."""
        times = [moment for _, moment in self._warm_pass]
        arrivals = zip(self._warm_pass[1:], itertools.pairwise(times), strict=True)
        seen = {
            name: ((end - start) / self.time_scale, turn)
            for turn, ((name, _), (start, end)) in enumerate(arrivals)
        }
        sparse = self._rows.counted(samples)
        layers = (
            Layer(name, shape, 0, *seen.get(name, (0, len(seen))), sparse.get(name))
            for name, shape in self._shapes.items()
        )
        return Timeline(samples, tuple(layers), buffer_bytes(self._model))

    def on_the_wall_clock(self) -> list[tuple[int, list[Lap]]]:
        """Return the last steps' laps, in the one time that hosts roughly agree on."""
        lead, scale = time.time() - time.perf_counter(), self.time_scale
        return [
            (step, [(phase, (start + lead) / scale, (end + lead) / scale) for phase, start, end in laps])
            for step, laps in self._trace
        ]

    def _read(self, step: int, phases: list[str | None], marks: list[Any], waits: list[Span]) -> list[float]:
        times = self._device.seconds(marks)
        laps = [(p, start, end) for p, start, end in zip(phases, times, times[1:], strict=False) if p]
        laps = [part for lap in laps for part in _split_by(waits, *lap)] if waits else laps
        self._trace.append((step, laps))
        seconds = dict.fromkeys(PHASES, 0.0)
        for phase, start, end in laps:
            seconds[phase] += (end - start) / self.time_scale
        return list(seconds.values())

    def _add(self, phase: str | None, mark: Any) -> None:
        self._phases.append(phase)
        self._marks.append(mark)

    def _see_gradient(self, name: str, gradient: Tensor) -> None:
        self._gradients.append((name, self._device.mark()))
        if self._steps < WARM_UP_STEPS:
            self._rows.see(name, gradient)
        self._entering("exchange")


def _split_by(waits: list[Span], phase: str, start: float, end: float) -> Iterator[Lap]:
    """Cut the waits for collectives out of a lap, as laps of the exchange."""
    for begun, ended in waits:
        if phase != "exchange" and start <= begun and ended <= end:
            yield from ((phase, start, begun), ("exchange", begun, ended))
            start = ended
    yield phase, start, end
