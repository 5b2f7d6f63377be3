"""Splits each step of somebody else's loop into its phases, by the probe's events.

The clock never stops. What a loop does between its passes, such as loading and logging, is `data`, unless it
leads up to an update, as clipping does. Modules' calls are listened to only until a forward pass has begun,
so a step costs the same few events however large its model is.
"""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, NamedTuple, Self, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.harness.journal import Queueing, RankStep
from bench.harness.stopwatch import Stopwatch
from bench.parallel.barrier import BarrierListener
from bench.probe.batches import values_by_place
from bench.probe.hooks import BackwardPass, Listener, hear_calls, is_in_backward
from bench.probe.models import has_parameters, is_redirected, is_wrapper
from bench.probe.private.scaler import scale_of
from bench.system.devices import Cpu, Cuda


@dataclass
class TimedStep:
    """What one step was seen to do."""

    index: int
    losses: list[Tensor] = field(default_factory=list)  # of each backward pass, still on their device
    passes: int = 0
    samples: int = 0
    rates: list[Any] = field(default_factory=list)  # which may be tensors
    has_evaluated: bool = False
    was_skipped: bool = False  # by a gradient scaler, and so has had two tries
    laps: Callable[[], list[float]] = list
    cpu_wait: float | None = None

    def measured(self) -> RankStep:
        """Return its figures. Only this waits for a GPU."""
        loss = sum(map(float, self.losses))
        return RankStep([(loss, 1)] if self.losses else [], self.laps(), self.cpu_wait)

    @property
    def rate(self) -> float:
        return fmean(map(float, self.rates or [0]))


class Observer:
    """Is told what the timer sees."""

    def on_start(self, clock: Stopwatch, module: nn.Module | None) -> None:
        """Training begins, with a call of this module if one was heard."""

    def on_loaded(self, clock: Stopwatch) -> None:
        """The phase `data` is about to end, since a model is called."""

    def on_forward(self, samples: int) -> None:
        """A forward pass that trains begins, after any wrapper has done its part."""

    def is_trained(self, module: nn.Module) -> bool:
        return False

    def ends_step(self, optimizer: Optimizer) -> bool:
        """Return whether this optimizer's update is the last of a step."""
        return True

    def on_step(self, step: TimedStep) -> None:
        """A step has ended, and the next is on the clock."""


class StepTimer(Listener, BarrierListener):
    """One rank's timer. It is also the listener of any barrier, and so times the late updates."""

    def __init__(self, time_scale: float, observer: Observer) -> None:
        self.clock: Stopwatch | None = None  # from the first pass on, since only that shows the device
        self.device = Cpu()
        self.step = TimedStep(0)
        self.has_counted_samples = True
        self._time_scale = time_scale
        self._observer = observer
        self._queueing = Queueing(time_scale)
        self._trainer: tuple[int, int] | None = None  # the process and the thread
        self._kinds = weakref.WeakKeyDictionary[nn.Module, _Kind]()
        self._awaits_forward = True
        self._samples: int | None = None  # of the pass that is under way
        self._is_in_wrapper = False

    # The passes.

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not self._awaits_forward or is_in_backward() or not self._is_trainer():
            return
        kind = self._kinds.get(module) or self._kinds.setdefault(module, _Kind.of(module))
        if not kind.has_parameters:
            return
        if torch.is_grad_enabled() and not kind.trained:  # it may have been unfrozen since
            kind = self._kinds[module] = _Kind.of(module)
        device = kind.trained if torch.is_grad_enabled() else None
        if self.clock and self.clock.phase == "data":
            self._observer.on_loaded(self.clock)
        if device is None:  # It is a frozen model, or an evaluation.
            self.step.has_evaluated |= not module.training and self._observer.is_trained(module)
            if self.clock and self.clock.phase != "forward":
                self.clock.begin("forward")
            return
        clock = self._started(device, module)
        if self._samples is None:
            self._samples = _first_axis(args, kwargs)
        if not self._is_in_wrapper:
            clock.begin("forward")
        if kind.is_wrapper or is_redirected(module):
            self._is_in_wrapper = True
            return
        if self._is_in_wrapper:
            clock.see_forward()
        self._await_forward(False)
        self._observer.on_forward(self._samples or 1)

    def before_backward(self, backward: BackwardPass) -> None:
        loss = backward.outputs[0]
        if not (isinstance(loss, Tensor) and self._is_trainer()):
            return
        clock = self._started(loss.device, None)
        self._await_forward(False)
        if clock.phase == "data":  # the forward pass was compiled, or went through no module
            clock.rename("forward")
        clock.begin("backward")
        self.has_counted_samples &= bool(self.step.passes or self._samples)
        self.step.samples += self._samples or (0 if self.step.passes else 1)
        self.step.passes += 1
        if len(backward.outputs) == 1 and loss.numel() == 1:
            scale = scale_of(backward.scaler) if backward.scaler else None
            self.step.losses.append(loss.detach().clone() if scale is None else loss.detach() / scale)

    def after_backward(self, backward: BackwardPass) -> None:
        if self.clock and self.clock.phase == "backward":
            self.clock.end_backward()
            self.clock.begin("data")
            self._samples, self._is_in_wrapper = None, False
            self._await_forward(True)

    # The updates.

    def follows(self, optimizer: Optimizer) -> bool:
        return self._is_trainer()

    def before_update(self, optimizer: Optimizer) -> None:
        if self.clock and self.clock.phase == "data":
            self.clock.rename("optimizer")

    def on_step_skipped(self) -> None:
        self.step.was_skipped = True
        self.step.losses.clear()

    def after_step(self, optimizer: Optimizer) -> None:
        clock, step = self.clock, self.step
        if not clock:  # the step has only set the optimizer up
            return
        if not (step.passes and self._observer.ends_step(optimizer)):
            clock.begin("data")
            return
        step.rates = [group.get("lr") or 0 for group in optimizer.param_groups]
        step.laps, step.cpu_wait = clock.finish(step.index), self._queueing.take()
        self.step = TimedStep(step.index + 1)
        self._observer.on_step(step)

    def waiting(self) -> AbstractContextManager[object]:
        return self.clock.during("exchange") if self.clock else nullcontext()

    def updating(self, gradients: Mapping[str, Tensor | None]) -> AbstractContextManager[object]:
        return self.clock.during("optimizer") if self.clock else nullcontext()

    def _is_trainer(self) -> bool:
        """Return whether this is the thread that trains, and not a loader's or one that prefetches."""
        return self._trainer in (None, (os.getpid(), threading.get_ident()))

    def _started(self, device: torch.device, module: nn.Module | None) -> Stopwatch:
        if not self.clock:
            self._trainer = os.getpid(), threading.get_ident()
            self.device = Cuda() if device.type == "cuda" else Cpu()
            self.clock = Stopwatch(self.device, lambda phase: None, self._time_scale)
            self.clock.runs_on = True
            if device.type == "cpu":  # as under FSDP, or in the script's own collectives
                self.clock.time_waits(cast(type, dist.Work))
            self._queueing.take()
            self._observer.on_start(self.clock, module)
            self.clock.begin("data")
        return self.clock

    def _await_forward(self, is_awaited: bool) -> None:
        if is_awaited != self._awaits_forward:
            self._awaits_forward = is_awaited
            hear_calls(self, is_awaited)


class _Kind(NamedTuple):
    """What a module is, which is looked up only once."""

    has_parameters: bool
    is_wrapper: bool
    trained: torch.device | None  # where its parameters that train are, if it has any

    @classmethod
    def of(cls, module: nn.Module) -> Self:
        trained = next((p.device for p in module.parameters() if p.requires_grad), None)
        return cls(has_parameters(module), is_wrapper(module) and not is_redirected(module), trained)


def _first_axis(args: Any, kwargs: Any) -> int | None:
    """Return the length of the first tensor that a model is given, which counts as its samples."""
    values = (
        args[:1]
        if args and isinstance(args[0], Tensor) and args[0].dim()
        else values_by_place((args, kwargs)).values()
    )
    tensors = (value for value in values if isinstance(value, Tensor))
    return next((tensor.size(0) for tensor in tensors if tensor.dim()), None)
