"""What the ranks and the twin both make of the probe's events: one `Update` for each step of any optimizer.

A step runs like this. Before a model's first call, `sync` lets a rank post its weights and the twin take
them. `data` does the same for the inputs of each call. Each backward pass adds a sketch of the local
gradients. Before the update, `on_gradients` gets what has reached the optimizer, and `on_step_end` posts all.
"""

import math
import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from enum import IntEnum
from pathlib import Path
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import get_worker_info

from bench.errors import format_error
from bench.probe import frameworks
from bench.probe.hooks import Arguments, BackwardPass, Hook, Listener, Unwatchable, is_in_backward, listening
from bench.probe.mailbox import GAVE_UP, QUIT, RELAUNCH, Mailbox
from bench.probe.models import SEPARATOR, Model, Models, is_wrapper, parameter_places, parameters_of
from bench.probe.positions import Positions
from bench.probe.private.autograd import SCALE_GRADIENTS
from bench.probe.private.tensors import local_part, plain_operations
from bench.probe.shards import GradientHooks, Piece, Shard, shard_of, shards_of
from bench.system.patching import around
from bench.system.tensors import fingerprint
from bench.verify.evidence.twin import Sketches, Update
from bench.verify.sketch import real, sketch
from bench.verify.twin.data_side import DataSide
from bench.verify.twin.protocol import ListenerSpec

T = TypeVar("T")

LOOSE = f"optimizer{SEPARATOR}"  # stands for a model, in the name of a parameter that is no module's
# A backward pass may serve an optimizer that steps only after some others have.
_STEPS_A_PASS_IS_KEPT = 4
# Multiplying by a power of two rounds nothing.
_TOO_SMALL_TO_CLIP = 2.0**-24


class _Synced(IntEnum):
    """For which calls a model's weights have been synced in this step."""

    NOT_YET = 0
    FOR_EVALUATION = 1
    FOR_TRAINING = 2


class UpdateListener(Listener, ABC):
    """Follows a script's updates. A subclass says what becomes of the weights, inputs and gradients.

    Making one patches torch for the rest of the process's life.
    """

    data: DataSide

    def __init__(self, spec: ListenerSpec, name: str, update: Update) -> None:
        self.spec = spec
        self.name = name  # of the process, in the mailbox
        self.update = update  # of the step that is under way
        self.mailbox = Mailbox(Path(spec.mailbox))
        self.positions = Positions(self.mailbox)  # only a rank opens them
        self.models = Models()
        self.step = 0
        self.notes: dict[str, str] = {}  # by topic
        self.callers: list[nn.Module] = []  # the modules that are running, without the outermost wrappers
        self._is_paused = self._has_ended = self._is_in_deepspeed_step = False
        self._known: dict[str, Model] = {}
        self._trained: dict[str, Model] = {}  # those of them that were called with gradients
        self._gradient_hooks = GradientHooks(lambda *seen: self.guarded(self._see_local_gradient, *seen))
        self._passes: deque[list[Sketches]] = deque([[]], _STEPS_A_PASS_IS_KEPT)  # for each recent step
        # Of this step:
        self._synced: dict[str, _Synced] = {}
        self._state_hashes: dict[str, int] = {}
        self._evaluations = 0  # of the gradient, of which L-BFGS makes several

        listening(self.models)
        listening(self._gradient_hooks)
        around(*SCALE_GRADIENTS)(self._clip)
        around(nn.utils, "clip_grads_with_norm_")(self._clip)
        frameworks.patch_once_imported(*frameworks.DEEPSPEED_STEP, self._deepspeed_step)

    # What a subclass provides.

    @abstractmethod
    def sync(self, model: str, shards: dict[str, Shard], is_training: bool) -> None:
        """Post or take a model's weights, before its first call in a step and its first with gradients."""

    @abstractmethod
    def on_pass_end(self, loss: Tensor | None) -> None:
        """A backward pass has ended."""

    @abstractmethod
    def on_gradients(self, shards: dict[str, Shard], optimizer: Any, is_writable: bool) -> None:
        """The gradients have reached the optimizer. DeepSpeed's are copies, and so cannot be written."""

    @abstractmethod
    def on_step_end(self) -> None:
        """Post `update`."""

    @abstractmethod
    def after_last_step(self) -> None:
        """The process has made as many steps as the launch asked for."""

    @abstractmethod
    def on_end(self) -> None:
        """The process has trained, and will make no further step."""

    # The guard.

    @property
    def is_on(self) -> bool:
        """Whether an event is the script's, and not of our own code or a loader's worker."""
        return not (self._is_paused or self._has_ended) and get_worker_info() is None

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused

    def guarded(self, action: Callable[..., T], *args: Any) -> T | Any:
        """Run our own code if the listener is on, so that an error in it does not pass for the script's."""
        if not self.is_on:
            return None
        try:
            with self.paused(), plain_operations(), torch.no_grad():
                return action(*args)
        except Unwatchable as reason:
            self.give_up(str(reason))
        except Exception as error:
            traceback.print_exc()
            self.give_up(f"the check itself failed in {self.name}, with {format_error(error)}")

    def give_up(self, reason: str) -> NoReturn:
        self.mailbox.post(f"{GAVE_UP}.{self.name}", reason)
        self.halt()

    def relaunch(self, **strategy: bool | str) -> NoReturn:
        """Ask for a new launch, with these changes to its `LaunchStrategy`."""
        self.mailbox.post(RELAUNCH, strategy)
        self.halt()

    def halt(self) -> NoReturn:
        """Wait until the launcher ends the process. The others may still need its connections."""
        while True:
            threading.Event().wait()

    def end(self, how_it_quit: str | None = None) -> None:
        """Stop listening, after `on_end` if the script has trained."""
        if how_it_quit and not self._has_ended:
            self.mailbox.post(f"{QUIT}.{self.name}", how_it_quit)
        self._is_paused = False  # the twin may learn within our own code that the ranks have ended
        if self.step:
            self.guarded(self.on_end)
        self._has_ended = True

    # Forward passes.

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        if not self.is_on or self.callers or is_in_backward():
            return None
        is_training = torch.is_grad_enabled()
        self.guarded(self._sync_model, module, is_training)
        if is_wrapper(module) or self.models.model_of(module).name not in self._known:
            return None
        return self.guarded(self.data.on_call, self.models.name_of(module), is_training, (args, kwargs))

    def during_call(self, module: nn.Module) -> AbstractContextManager[object]:
        during = ExitStack()
        is_outermost = not (self.callers or is_in_backward())
        if self.is_on and is_outermost:
            during.enter_context(self.positions.inside("a forward pass"))
        if self.is_on and not (is_outermost and is_wrapper(module)):
            self.callers.append(module)
            during.callback(self.callers.pop)
        return during

    def _sync_model(self, module: nn.Module, is_training: bool) -> None:
        model = self.models.model_of(module)
        synced = self._synced.get(model.name, _Synced.NOT_YET)
        needed = _Synced.FOR_TRAINING if is_training else _Synced.FOR_EVALUATION
        if synced >= needed:
            return
        shards = shards_of(model)
        # Since its last call FSDP may have kept gathered copies, which are not the weights.
        may_be_gathered = synced > _Synced.NOT_YET and any(shard.is_sharded for shard in shards.values())
        if not shards or may_be_gathered:
            return
        self._known[model.name] = model
        self._sync_shards(model.name, shards, needed, model.modules())
        if is_training:
            self._trained[model.name] = model
            if LOOSE not in self._synced:
                self._sync_shards(LOOSE, self._loose_shards(), needed, modules=())

    def _sync_shards(self, model: str, shards: dict[str, Shard], needed: _Synced, modules: Any) -> None:
        self._synced[model] = needed
        self.sync(model, shards, needed == _Synced.FOR_TRAINING)
        self._state_hashes |= {name: fingerprint(s.held) for name, s in shards.items() if s.is_state}
        self._gradient_hooks.add(shards, modules)

    def _model_shards(self) -> dict[str, Shard]:
        """Return all known models' tensors. One that two share has its name in the one that trained first."""
        return shards_of(*(self._trained | self._known).values())

    def _loose_shards(self) -> dict[str, Shard]:
        """Return the optimizers' parameters that are no module's, such as a learned temperature."""
        if any(shard.has_master_copy for shard in self._model_shards().values()):
            return {}  # they are DeepSpeed's partitions
        in_modules = self.models.parameter_ids()
        held = {id(p): p for optimizer in self.models.optimizers() for p in parameters_of(optimizer)}
        loose = [p for key, p in held.items() if key not in in_modules and type(p) in (Tensor, nn.Parameter)]
        return {f"{LOOSE}parameter {number}": shard_of(p, "a parameter") for number, p in enumerate(loose)}

    # Backward passes.

    def before_backward(self, backward: BackwardPass) -> None:
        if self.is_on:
            self._passes[-1].append({})
            if self.spec.strategy.unclipped:
                backward.seeds = tuple(s if s is None else s * _TOO_SMALL_TO_CLIP for s in backward.seeds)

    def during_backward(self) -> AbstractContextManager[None]:
        return self.positions.inside("a backward pass") if self.is_on else nullcontext()

    def after_backward(self, backward: BackwardPass) -> None:
        if self.is_on:
            self.update.passes += 1
            self.guarded(self.on_pass_end, next(filter(torch.is_tensor, backward.outputs), None))

    def _see_local_gradient(self, name: str, gradient: Tensor) -> None:
        if self._passes[-1]:  # or else an optimizer has stepped within this pass
            of_pass = self._passes[-1][-1]
            of_pass[name] = sketch(gradient) + of_pass.get(name, 0)

    def _clip(self, original: Hook, parameters: Any, *args: Any, **kwargs: Any) -> None:
        """Find the factor by which torch clips, from the first gradient that is not zero."""
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)

        def first_norm() -> float:
            gradients = (local_part(parameter.grad) for parameter in parameters if parameter.grad is not None)
            return next(filter(None, (float(real(gradient).norm()) for gradient in gradients)), 0)

        before = self.guarded(first_norm)
        original(parameters, *args, **kwargs)
        if before:
            self.update.gradients.clip = self.guarded(first_norm) / before

    # Steps.

    def follows(self, optimizer: Optimizer) -> bool:
        return not self._is_in_deepspeed_step

    def before_update(self, optimizer: Optimizer) -> None:
        self._evaluations += 1
        if self._evaluations == 1:
            self.guarded(_unscale, optimizer)
            self.guarded(lambda: self._see_gradients(self._optimized(optimizer), optimizer, is_writable=True))

    def after_step(self, optimizer: Optimizer) -> None:
        if self.update.weights_before and self._evaluations == 1:  # or the update comes of several gradients
            self.update.weights_after = self.guarded(lambda: _weights(self._optimized(optimizer)))
        self._end_step()

    def on_step_failed(self) -> None:
        # The two sides may have got differently far, and would be out of step from here on.
        self.guarded(
            self.give_up, f"an optimizer step did not return in {self.name}: the script caught an error"
        )

    def on_step_skipped(self) -> None:
        # One side may overflow where the other does not, so the step still counts.
        self.update.was_skipped = True
        self._end_step()

    def _deepspeed_step(self, original: Hook, engine: Any, *args: Any, **kwargs: Any) -> Any:
        def see_gradients() -> None:
            shards = {}
            for name, shard in shards_of(self.models.model_of(engine)).items():
                whole = frameworks.deepspeed_gradient(engine, shard.held)
                if whole is not None:
                    shards[name] = Shard(Piece(shard.weights.shape, 0, whole), shard.held, whole)
            self._see_gradients(shards, engine.optimizer, is_writable=False)

        self._is_in_deepspeed_step = True
        with self.positions.inside("the optimizer's step"):
            self.guarded(see_gradients)
            result = original(engine, *args, **kwargs)
        self._is_in_deepspeed_step = False
        self._end_step()
        return result

    def _optimized(self, optimizer: Optimizer) -> dict[str, Shard]:
        held = parameter_places(optimizer)
        shards = self._model_shards() | self._loose_shards()
        return {name: shard for name, shard in shards.items() if id(shard.held) in held}

    def _see_gradients(self, shards: dict[str, Shard], optimizer: Any, is_writable: bool) -> None:
        update, groups = self.update, optimizer.param_groups
        # A scaler always calls a fused optimizer, and leaves it to skip the step.
        update.was_skipped = bool(getattr(optimizer, "found_inf", False))
        update.optimizer = min(shards, default="")
        if type(optimizer) is torch.optim.SGD:
            update.is_plain_sgd = not any(group["weight_decay"] for group in groups)
        update.hyperparameters = [_numbers(group) for group in groups]
        update.gradients.delivered = _sketches({name: shard.gradient_piece for name, shard in shards.items()})
        passes = (of_pass for of_step in self._passes for of_pass in of_step)
        taken = ({name: of_pass.pop(name) for name in shards if name in of_pass} for of_pass in passes)
        update.gradients.local = list(filter(None, taken))
        for name, shard in self._model_shards().items():
            if shard.is_state and self._state_hashes.get(name) not in (None, fingerprint(shard.held)):
                # It is sorted, since the twin may fill a queue in another order.
                update.buffers[name] = sketch(real(shard.held).flatten().sort().values)
        if is_writable:
            update.weights_before = _weights(shards)
        self.on_gradients(shards, optimizer, is_writable)

    def _end_step(self) -> None:
        self.update.notes |= self.notes
        self.guarded(self.on_step_end)
        self.update = type(self.update)()
        self._synced.clear()
        self._state_hashes.clear()
        self._evaluations = 0
        self._passes.append([])
        self.step += 1
        if self.step == self.spec.steps:
            self.after_last_step()


def _sketches(pieces: dict[str, Piece | None]) -> Sketches:
    """Return each piece's part of the sketch of its whole tensor."""
    return {name: sketch(p.values, p.start, math.prod(p.shape)) for name, p in pieces.items() if p}


def _weights(shards: dict[str, Shard]) -> Sketches:
    return _sketches({name: shard.weights for name, shard in shards.items()})


def _unscale(optimizer: Any) -> None:
    """Do now what a fused optimizer under a gradient scaler would do within its step, out of sight."""
    if getattr(optimizer, "grad_scale", None) is None:
        return
    scale = float(optimizer.grad_scale)
    for parameter in parameters_of(optimizer):
        if parameter.grad is not None:
            parameter.grad.div_(scale)
    optimizer.grad_scale = None


def _numbers(group: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of a parameter group that are numbers or tuples of them, as plain values."""
    numbers: dict[str, Any] = {}
    for key, value in group.items():
        if isinstance(value, tuple | list) and value and all(isinstance(item, int | float) for item in value):
            numbers[key] = tuple(float(item) if isinstance(item, float) else item for item in value)
        elif isinstance(value, Tensor | float):
            numbers[key] = float(value)
        elif isinstance(value, int) and not isinstance(value, bool):
            numbers[key] = value
    return numbers
