"""A listener that notes a script's `Habits`: its collectives, how it scales its loss, and the like.

It runs in the ranks and in the twin, and changes nothing in either.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import distributed_c10d
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import LRScheduler

from bench.probe import frames, generators
from bench.probe.hooks import BackwardPass, Hook, Listener, Loader, is_in_backward
from bench.probe.models import Models
from bench.probe.private import functional_collectives
from bench.probe.shards import is_ordinary
from bench.system.patching import around, once_imported
from bench.system.tensors import is_dense, tensors_in
from bench.verify.evidence.habits import (
    FEW_ELEMENTS,
    Habits,
    LayerOutput,
    Moment,
    SeenCollective,
    TrainerSettings,
)
from bench.verify.losses import describe_loss
from bench.verify.sketch import real

_KINDS = {
    **dict.fromkeys(["all_reduce", "all_reduce_coalesced"], "all_reduce"),
    **dict.fromkeys(["all_gather", "all_gather_into_tensor", "all_gather_single"], "all_gather"),
    "all_gather_object": "all_gather",
    **dict.fromkeys(["reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"], "reduce_scatter"),
    **dict.fromkeys(["all_to_all", "all_to_all_single", "scatter"], "reduce_scatter"),  # gloo's way to it
    **dict.fromkeys(["broadcast", "broadcast_object_list"], "broadcast"),
}
# Modules that only pass a collective on, and those whose collectives are a strategy's own.
_GO_BETWEENS = (
    *("bench.probe.", "bench.verify.", "bench.system.", "deepspeed.comm."),
    *("torch.autograd", "torch.utils.", "torch.amp.autocast", "torch.overrides"),
)
_STRATEGIES = ("torch.", "deepspeed.", "fairscale.", "bench.")
_DIFFERENTIABLE = "torch.distributed.nn."  # which is torch's, but only scripts call it
_TRAINER = "transformers.trainer"
_MOST_COLLECTIVES = 64


class HabitListener(Listener):
    """Notes the habits of the step that is under way. Making one patches torch for good.

    `guarded` runs our own code, unless the event is not the script's. Layers are measured only on request,
    since that reads every activation once more.
    """

    def __init__(self, guarded: Callable[..., Any], models: Models, measures_layers: bool) -> None:
        self._guarded = guarded
        self._models = models
        self._measures_layers = measures_layers
        self._habits = Habits()
        self._moment = Moment.BEFORE
        self._collecting: set[int] = set()  # the threads that are inside a collective
        self._random_state: int | None = None  # as the last layer left it
        # These outlast a step.
        self._schedulers = weakref.WeakSet[LRScheduler]()
        self._gradient_hook: str | None = None
        self._length_read_at: str | None = None

        for name, kind in _KINDS.items():
            if hasattr(dist, name):
                around(distributed_c10d, name, dist)(partial(self._collective, kind, False))
        once_imported(functional_collectives.MODULE, self._follow_functional)
        around(Tensor, "register_hook")(self._register_hook)
        around(LRScheduler, "__init__")(self._new_scheduler)

    def take(self) -> Habits:
        """Return the habits of the step that has just ended, and begin the next."""
        habits, self._habits = self._habits, Habits()
        # A model may first train on a later step than that before which it was broadcast.
        self._habits.collectives = [seen for seen in habits.collectives if seen.kind == "broadcast"][:1]
        self._moment = Moment.BEFORE
        self._random_state = None
        habits.gradient_hook = self._gradient_hook
        habits.schedule_steps = max((getattr(s, "last_epoch", 0) for s in self._schedulers), default=0)
        habits.length_read_at = self._length_read_at
        return habits

    # Passes.

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        is_news = self._moment != Moment.FORWARD or isinstance(module, DistributedDataParallel)
        if is_news and torch.is_grad_enabled() and not is_in_backward():
            self._guarded(self._see_call, module)  # which a loader's transform does not reach

    def after_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        # A model may call itself while it is built, to find a shape.
        is_training = self._measures_layers and torch.is_grad_enabled() and self._models.are_built
        if is_training and next(module.children(), None) is None:
            self._guarded(self._measure, module, output)

    def before_backward(self, backward: BackwardPass) -> None:
        self._moment = Moment.BACKWARD
        self._guarded(self._see_loss, backward)

    def after_backward(self, backward: BackwardPass) -> None:
        self._moment = Moment.AFTER

    def _see_call(self, module: nn.Module) -> None:
        self._moment = Moment.FORWARD
        if isinstance(module, DistributedDataParallel):
            self._habits.ddp_calls.append(module.require_backward_grad_sync)

    def _measure(self, layer: nn.Module, output: Any) -> None:
        values = next((t for t in tensors_in(output) if t.is_floating_point() and t.dim()), None)
        # A module without a place in a model is a loss, or is made anew for each call.
        name = self._models.name_of(layer)
        is_stray = name == type(layer).__name__ and next(layer.parameters(), None) is None
        if values is None or is_stray or not _is_readable(values):
            return
        state, self._random_state = self._random_state, generators.state_of(values.device)
        earlier = self._habits.layers.get(name, LayerOutput(0, 0))
        self._habits.layers[name] = LayerOutput(
            earlier.elements + values.numel(),
            earlier.squares + float(real(values).double().square().sum()),
            earlier.follows_draw or state not in (None, self._random_state),
        )

    def _see_loss(self, backward: BackwardPass) -> None:
        if backward.outputs and backward.seeds:
            self._habits.loss = describe_loss(backward)
        if backward.scaler and backward.scaler.is_enabled():
            self._habits.scaler = type(backward.scaler).__name__
        self._habits.trainer = _calling_trainer()

    # Collectives.

    def _follow_functional(self, module: ModuleType) -> None:
        for name, kind in functional_collectives.KINDS.items():
            if hasattr(module, name):
                around(module, name)(partial(self._collective, kind, True))

    def _collective(
        self, kind: str, is_functional: bool, original: Hook, /, *args: Any, **kwargs: Any
    ) -> Any:
        thread = threading.get_ident()
        if thread in self._collecting:  # one collective is made of others
            return original(*args, **kwargs)
        given = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        self._guarded(self._see_collective, kind, given[-1] if given else None, is_functional)
        self._collecting.add(thread)
        try:
            return original(*args, **kwargs)
        finally:
            self._collecting.discard(thread)

    def _see_collective(self, kind: str, given: Tensor | None, is_functional: bool) -> None:
        modules = [str(frame.f_globals.get("__name__")) for frame in frames.stack()]
        owner = next((name for name in modules if not name.startswith(_GO_BETWEENS)), "")
        known = self._habits.collectives
        is_a_strategys = owner.startswith(_STRATEGIES) and not owner.startswith(_DIFFERENTIABLE)
        if is_a_strategys or len(known) >= _MOST_COLLECTIVES:
            return
        # In a backward pass, an autograd function's collective returns the gradient of its forward one.
        returns_gradient = self._moment == Moment.BACKWARD and torch.autograd.function.__name__ in modules
        seen = SeenCollective(kind, self._moment, frames.script_line(), carries_gradient=returns_gradient)
        if given is not None:
            is_small = given.numel() <= FEW_ELEMENTS and _is_readable(given)
            seen = seen._replace(
                elements=given.numel(),
                is_floating=given.is_floating_point(),
                numbers=tuple(real(given).flatten().tolist()) if is_small else (),
                carries_gradient=returns_gradient or (is_functional and given.requires_grad),
            )
        if _place_of(seen) not in map(_place_of, known):
            known.append(seen)

    # What the script sets up.

    def _register_hook(self, original: Hook, /, *args: Any, **kwargs: Any) -> Any:
        self._gradient_hook = self._guarded(_line_if_scripts) or self._gradient_hook
        return original(*args, **kwargs)

    def _new_scheduler(self, original: Hook, scheduler: LRScheduler, /, *args: Any, **kwargs: Any) -> None:
        original(scheduler, *args, **kwargs)
        if type(scheduler).__hash__ is not None:
            self._schedulers.add(scheduler)

    def on_length(self, loader: Loader, measure: Callable[[], int]) -> int:
        if not self._schedulers:
            self._length_read_at = self._length_read_at or _line_if_scripts()
        return measure()


def _place_of(collective: SeenCollective) -> tuple[object, ...]:
    """Return what tells one collective from the next. A helper may gather counts and features at one line."""
    return collective.kind, collective.moment, collective.line, collective.is_floating, not collective.numbers


def _is_readable(tensor: Tensor) -> bool:
    """Return whether a tensor has values of its own, unlike one that is sharded, meta or under vmap."""
    if not (is_ordinary(tensor) and is_dense(tensor)) or tensor.is_nested or tensor.is_meta:
        return False
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def _line_if_scripts() -> str | None:
    """Return the line that has called us, if it is the script's own."""
    frame = frames.caller()
    return frames.file_and_line(frame) if frames.is_script(frame.f_code.co_filename) else None


def _calling_trainer() -> TrainerSettings | None:
    """Return the settings of the `Trainer` that is making the present backward pass, if one is."""
    kind = getattr(sys.modules.get(_TRAINER), "Trainer", None)
    if kind is None:
        return None
    for frame in frames.stack():
        trainer: Any = frame.f_locals.get("self") if frame.f_globals.get("__name__") == _TRAINER else None
        if isinstance(trainer, kind):
            takers = ("model_accepts_loss_kwargs", "compute_loss_func")
            return TrainerSettings(
                averages_tokens=bool(getattr(trainer.args, "average_tokens_across_devices", False)),
                passes_count=any(getattr(trainer, name, None) for name in takers),
                has_own_loss=type(trainer).compute_loss is not kind.compute_loss,
            )
    return None
