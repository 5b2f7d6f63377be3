"""Splits a step's time into its phases."""

from collections import deque
from functools import partial
from time import perf_counter

from torch import nn

from bench.records import PHASES

TRACED_STEPS = 50
Lap = tuple[str, float, float]


class Stopwatch:
    """Backends wait inside the forward and backward calls, so hooks on the model tell where compute ends."""

    def __init__(self, model: nn.Module) -> None:
        self.trace: deque[tuple[int, list[Lap]]] = deque(maxlen=TRACED_STEPS)
        self._laps: list[Lap] = []
        self._since = self._gradient_at = 0.0
        self._last_gradient: int | None = None
        parameters = enumerate(parameter for parameter in model.parameters() if parameter.requires_grad)
        self._hooks = {
            n: parameter.register_hook(partial(self._see_gradient, n)) for n, parameter in parameters
        }
        if any(True for _ in model.buffers()):  # their broadcast comes before the forward pass proper
            model.register_forward_pre_hook(lambda *_: self.lap("exchange"))

    def start(self) -> None:
        self._since = perf_counter()

    def lap(self, phase: str, at: float | None = None) -> None:
        now = at or perf_counter()
        self._laps.append((phase, self._since, now))
        self._since = now

    def lap_backward(self) -> None:
        """The backward pass ended with its last gradient. The rest of the call was spent on the exchange."""
        self.lap("backward", self._gradient_at if self._gradient_at > self._since else None)
        if len(self._hooks) > 1 and self._last_gradient is not None:
            for index in set(self._hooks) - {self._last_gradient}:  # one hook is enough from now on
                self._hooks.pop(index).remove()

    def finish(self, step: int) -> list[float]:
        """The step's seconds in each of `PHASES`."""
        laps, self._laps = self._laps, []
        self.trace.append((step, laps))
        seconds = dict.fromkeys(PHASES, 0.0)
        for phase, start, end in laps:
            seconds[phase] += end - start
        return list(seconds.values())

    def _see_gradient(self, index: int, gradient: object) -> None:
        self._last_gradient, self._gradient_at = index, perf_counter()
