"""Paced compute: a model's real tensor shapes, with waiting in place of arithmetic.

Eight ranks that compute on two cores measure the cores. Eight that wait out a recorded timeline leave
the cores to the exchange, and still drive the unmodified backends through autograd.
"""

import itertools
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from torch import Tensor, nn

from bench.records.timeline import Layer, Timeline
from bench.system.devices import Cpu
from bench.system.tensors import named_trainable
from bench.system.tensors.buffers import buffer_bytes

_WARM_UP_PASSES = 2
_TIMED_PASSES = 5
_OFFSETS = 1 << 16  # A gradient is a window onto one vector of noise, at one of so many offsets.
# The seconds up to each mark, in their order. A mark is "forward" or "backward", and a tensor's name.
PassTimes = dict[tuple[str, ...], float]


def record_timeline(model: nn.Module, loss: Callable[[], Tensor], samples: int, device: Cpu) -> Timeline:
    """Time `loss()` and its backward pass, layer by layer. The hooks stay on the model."""
    marks: list[tuple[tuple[str, str], Any]] = []

    def mark(which: str, name: str, *_: object) -> None:
        marks.append(((which, name), device.mark()))

    named = named_trainable(model)
    for path, module in model.named_modules():
        own = [name for name, _ in module.named_parameters(path, recurse=False) if name in named]
        if own:  # Its time goes to its first parameter. TorchScript's modules hide the method.
            nn.Module.register_forward_hook(module, partial(mark, "forward", own[0]))
    for name, parameter in named.items():
        parameter.register_hook(partial(mark, "backward", name))

    passes: list[PassTimes] = []
    for _ in range(_WARM_UP_PASSES + _TIMED_PASSES):
        model.zero_grad()
        marks.clear()
        started = device.mark()
        loss().backward()
        times = device.seconds([started, *(moment for _, moment in marks)])
        passes.append(defaultdict(float))
        for (place, _), (start, end) in zip(marks, itertools.pairwise(times), strict=True):
            passes[-1][place] += end - start  # A module may run several times.
    shapes = {name: tuple(parameter.shape) for name, parameter in named.items()}
    return Timeline(samples, median_layers(passes[_WARM_UP_PASSES:], shapes), buffer_bytes(model))


def median_layers(passes: Sequence[PassTimes], shapes: Mapping[str, tuple[int, ...]]) -> tuple[Layer, ...]:
    """Return a layer for each of the tensors, with its median times in the passes that reached it."""

    def seconds(*place: str) -> float:
        return median([spent[place] for spent in passes if place in spent] or [0])

    # Some passes may skip a branch, so the longest gives the order.
    order = max(([name for which, name in spent if which == "backward"] for spent in passes), key=len)
    turns = {name: turn for turn, name in enumerate(order)}
    return tuple(
        Layer(name, shape, seconds("forward", name), seconds("backward", name), turns.get(name, 0))
        for name, shape in shapes.items()
    )


class Metronome:
    """Waits out one layer after another. It makes up for oversleeping, but not for the time in between."""

    def __init__(self) -> None:
        self.late = 0.0

    def wait(self, seconds: float, since: float) -> None:
        until = since + seconds - self.late
        left = until - time.perf_counter()
        if left > 0:
            time.sleep(left)
        self.late = max(0.0, time.perf_counter() - until)


class PacedModel(nn.Module):
    """A model that has a timeline's parameters, and waits at each for as long as the timeline says.

    It returns a constant, and its gradients are noise that differs by micro-batch and element. With
    `in_blocks`, it has the blocks of the model that it stands for, to be gathered one by one.
    """

    def __init__(self, timeline: Timeline, dtype: torch.dtype, in_blocks: bool = False) -> None:
        super().__init__()
        self.waits = True
        self.slowness = 1.0  # of this rank
        self.time_scale = 1.0  # of the whole run
        self._timeline = timeline
        self._metronome = Metronome()
        self.blocks = nn.ModuleList()
        # A run is the layers that follow each other within one block, or outside all, in the forward pass.
        ordered = sorted(enumerate(timeline.layers), key=lambda entry: -entry[1].turn)
        runs = itertools.groupby(ordered, lambda entry: in_blocks and _block_of(entry[1]))
        self._runs = [(_PacedBlock() if block else None, list(layers)) for block, layers in runs]
        self.blocks.extend(block for block, _ in self._runs if block)
        homes = {place: block or self for block, layers in self._runs for place, _ in layers}
        for place, layer in enumerate(timeline.layers):
            parameter = nn.Parameter(torch.zeros(layer.shape, dtype=dtype))
            homes[place].register_parameter(_name_of(layer), parameter)
        if timeline.buffer_bytes:
            self.register_buffer("buffers_", torch.zeros(timeline.buffer_bytes, dtype=torch.uint8))
        size = max(math.prod(layer.shape) for layer in timeline.layers) + _OFFSETS
        self._noise = torch.rand(size, dtype=dtype, generator=torch.Generator().manual_seed(0)).sub_(0.5)

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Parameter]]:
        """Give the same names in the same order with blocks or without, and so one hash and checkpoint."""
        nested = super().named_parameters("", recurse, remove_duplicate)
        found = {name.rpartition(".")[2]: parameter for name, parameter in nested}
        names = (name for name in map(_name_of, self._timeline.layers) if name in found)
        return ((f"{prefix}.{name}" if prefix else name, found[name]) for name in names)

    def forward(self, inputs: Tensor) -> Tensor:
        share = self.time_scale * self.slowness * len(inputs) / self._timeline.samples
        offsets = torch.randint(_OFFSETS, [len(self._timeline.layers)]).tolist()
        self._noise = self._noise.to(inputs.device)
        self._metronome.late = 0.0

        def compute(layers: list[tuple[int, Layer]], home: nn.Module, output: Tensor) -> Tensor:
            for place, layer in layers:
                parameter = getattr(home, _name_of(layer))
                parameter.detach()  # This is a use, for which a backend may make the layer wait.
                started = time.perf_counter()
                noise = self._noise[offsets[place] : offsets[place] + parameter.numel()].view(layer.shape)
                output = _Wait.apply(output, parameter, noise, partial(self._wait, share * layer.backward))
                self._wait(share * layer.forward, started)
            return output

        output = self._noise.new_ones(())
        for block, layers in self._runs:
            output = block(output, partial(compute, layers)) if block else compute(layers, self, output)
        return output

    def _wait(self, seconds: float, since: float) -> None:
        if self.waits:
            self._metronome.wait(seconds, since)


class _PacedBlock(nn.Module):
    """Holds a block's parameters, and gives a backend a module call to hook into."""

    def forward(self, so_far: Tensor, compute: Callable[[nn.Module, Tensor], Tensor]) -> Tensor:
        return compute(self, so_far)


def _block_of(layer: Layer) -> str | None:
    """Return a layer's name up to its first number, such as layer1.0 of layer1.0.conv1.weight."""
    found = re.match(r"(.*?\.)??\d+\.", layer.name)
    return found[0] if found else None


def _name_of(layer: Layer) -> str:
    return layer.name.replace(".", "/")


class _Wait(torch.autograd.Function):
    """A node of the graph whose backward pass waits, and gives a parameter noise for its gradient."""

    @staticmethod
    def forward(
        ctx: Any, so_far: Tensor, parameter: Tensor, noise: Tensor, wait: Callable[..., None]
    ) -> Tensor:
        ctx.noise = noise
        ctx.wait = wait
        return so_far.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        started = time.perf_counter()
        gradient = ctx.noise * upstream[0]
        ctx.wait(started)
        return upstream[0], gradient, None, None
