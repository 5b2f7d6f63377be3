"""What the ranks and the twin both make of the probe's events: one `Update` for each step of any optimizer.

A step runs like this. Before a model's first call, `sync` lets a rank post its weights and the twin take
them. `data` does the same for the inputs of each call. Each backward pass adds a sketch of the local
gradients. Before the update, `on_gradients` gets what has reached the optimizer, and `on_step_end` posts all.

Until the script has an optimizer it is setting up, and none of its passes counts. Nor does a pass on the meta
device, or a step that comes before any gradient. Optimizers that step within one backward pass, each for a
few tensors, make one update together.
"""

import math
import threading
from abc import ABC, abstractmethod
from collections import deque
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from bench.probe import frameworks
from bench.probe.hooks import Arguments, BackwardPass, Hook, Listener, is_in_backward, listening
from bench.probe.mailbox import QUIT, Mailbox
from bench.probe.models import Models, has_only_shapes, has_parameters, is_wrapper
from bench.probe.positions import Positions
from bench.probe.private.autograd import SCALE_GRADIENTS
from bench.probe.private.optimizers import steps_under_way
from bench.probe.private.tensors import has_only_shape, local_part
from bench.probe.shards import GradientHooks, Piece, Shard, shards_of
from bench.system.patching import around
from bench.verify.evidence.twin import Sketches, Update
from bench.verify.sketch import precise_sketch, real, sketch
from bench.verify.twin import optimizers
from bench.verify.twin.data_side import DataSide
from bench.verify.twin.findings import LAST_STEP
from bench.verify.twin.guard import Guard
from bench.verify.twin.habits import HabitListener
from bench.verify.twin.protocol import ListenerSpec
from bench.verify.twin.weights import Shards, StepWeights, Use

# A backward pass may serve an optimizer that steps only after some others have.
_STEPS_A_PASS_IS_KEPT = 4
# Multiplying by a power of two rounds nothing.
_TOO_SMALL_TO_CLIP = 2.0**-24


class _Calls(threading.local):
    """The modules that are running on one thread."""

    def __init__(self) -> None:
        self.trains = threading.current_thread() is threading.main_thread()
        self.modules: list[nn.Module] = []  # without the outermost wrappers
        self.models: list[nn.Module] = []  # the outermost of them that has parameters, if any


class UpdateListener(Guard, Listener, ABC):
    """Follows a script's updates. A subclass says what becomes of the weights, inputs and gradients.

    Making one patches torch for the rest of the process's life.
    """

    data: DataSide

    def __init__(self, spec: ListenerSpec, name: str, update: Update) -> None:
        super().__init__(Mailbox(Path(spec.mailbox)), name)
        self.spec = spec
        self.update = update  # of the step that is under way
        self.positions = Positions(self.mailbox)  # only a rank opens them
        self.models = Models()
        self.step = 0
        self.notes: dict[str, str] = {}  # by topic
        self._has_ended = self._is_in_deepspeed_step = self._is_idle_step = False
        self._calls = _Calls()
        hooks = GradientHooks(lambda *seen: self.guarded(self._see_local_gradient, *seen))
        self._weights = StepWeights(self.models, hooks, self.sync)
        self._passes: deque[list[Sketches]] = deque([[]], _STEPS_A_PASS_IS_KEPT)  # for each recent step
        self._stepped = WeakIdKeyDictionary()  # the optimizers that have, each with None
        # Of this step:
        self._reached: set[str] = set()  # by a backward pass
        self._evaluations = 0  # of the gradient by the present optimizer, of which L-BFGS makes several
        self._depth = 0  # of the innermost parent class's `step` that it has called
        self._has_stepped_in_pass = False

        listening(self.models, self.as_ours())
        listening(hooks, self.as_ours())
        self._habits = HabitListener(self.guarded, self.models, measures_layers=spec.strategy.with_control)
        listening(self._habits)
        around(*SCALE_GRADIENTS)(self._clip)
        around(nn.utils, "clip_grads_with_norm_")(self._clip)
        frameworks.patch_once_imported(*frameworks.DEEPSPEED_STEP, self._deepspeed_step)

    # What a subclass provides.

    @abstractmethod
    def sync(self, model: str, shards: Shards, use: Use) -> None:
        """Post or take a model's weights."""

    @abstractmethod
    def before_training_call(self) -> None:
        """A model is about to be called with gradients, and its weights are still to be synced."""

    @abstractmethod
    def on_pass_end(self, backward: BackwardPass) -> None:
        """A backward pass has ended."""

    @abstractmethod
    def reads_gradients(self, optimizer: Optimizer, depth: int) -> bool:
        """Return whether to read the gradients now, so many parent classes deep in the optimizer's step."""

    @abstractmethod
    def on_gradients(self, shards: Shards, optimizer: Any, is_writable: bool) -> None:
        """The gradients have reached the optimizer. DeepSpeed's are copies, and so cannot be written."""

    def on_updated(self, shards: Shards, optimizer: Optimizer) -> None:
        """The optimizer has updated these tensors, from the gradients that were read."""

    @abstractmethod
    def on_step_end(self) -> None:
        """Post `update`."""

    @abstractmethod
    def after_last_step(self) -> None:
        """The process has made as many steps as the launch asked for."""

    @abstractmethod
    def on_end(self) -> None:
        """The process has trained, and will make no further step."""

    def end(self, how_it_quit: str | None = None) -> None:
        """Stop listening, after `on_end` if the script has trained."""
        if how_it_quit and not self._has_ended:
            self.mailbox.post(f"{QUIT}.{self.name}", how_it_quit)
        with self.paused(False):  # the twin may learn within our own code that the ranks have ended
            if self.step:
                self.guarded(self.on_end)
        self._has_ended = True
        self._is_listening = False

    # Forward passes.

    @property
    def callers(self) -> list[nn.Module]:
        """The modules that are running on this thread, without the outermost wrappers."""
        return self._calls.modules

    @property
    def is_in_model(self) -> bool:
        """Whether a module that has parameters is running on this thread. A loss with buffers is no model."""
        return bool(self._calls.models)

    def on_new_module(self, module: nn.Module) -> None:
        if self.callers:  # a forward pass makes it for its own batch
            self._weights.leave_out(module)

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        self._calls.trains = True
        self._weights.is_setting_up = True
        if not self.update.passes:
            self._weights.forget()

    def use_weights(self) -> None:
        """Sync the weights before the script computes with them outside any module."""
        if self.models.are_built and not self._weights.has_trained:
            self.guarded(self._weights.sync_held)

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        if not (self.is_on and self._calls.trains and self.models.are_built) or is_in_backward():
            return None
        use = Use.TRAINING if torch.is_grad_enabled() else Use.EVALUATION
        if not self.is_in_model:
            return self.guarded(self._before_outer_call, module, use, (args, kwargs))
        if not self._weights.covers(module, use):  # one model may call another that it does not hold
            self.guarded(self._weights.sync_for_call, module, use)
        return None

    def _before_outer_call(self, module: nn.Module, use: Use, given: Arguments) -> Arguments | None:
        if has_only_shapes(module):
            return None
        is_model = has_parameters(module)
        if is_model and use == Use.TRAINING:
            if not self.update.passes and self._weights.have_changed():
                self._weights.forget()
            self.before_training_call()
        if not self._weights.covers(module, use):
            self._weights.sync_for_call(module, use)
        if not (is_model and self._is_listening) or is_wrapper(module):
            return None
        return self.data.on_call(self.models.name_of(module), use == Use.TRAINING, given)

    def during_call(self, module: nn.Module) -> AbstractContextManager[object]:
        during = ExitStack()
        if not self.is_on:
            return during
        with self.as_ours():
            calls = self._calls
            if not calls.models and has_only_shapes(module):
                during.enter_context(self.paused())
                return during
            is_forward = not is_in_backward()
            if is_forward and calls.trains and not calls.modules:
                during.enter_context(self.positions.inside("a forward pass"))
            if is_forward and not calls.models and is_wrapper(module):
                return during
            calls.modules.append(module)
            during.callback(calls.modules.pop)
            if not calls.models and has_parameters(module):
                calls.models.append(module)
                during.callback(calls.models.pop)
        return during

    # Backward passes.

    def before_backward(self, backward: BackwardPass) -> None:
        if self._counts(backward):
            self.guarded(self._begin_pass, backward)

    def _counts(self, backward: BackwardPass) -> bool:
        outputs = filter(torch.is_tensor, backward.outputs)
        return self.is_on and self.models.are_built and not any(map(has_only_shape, outputs))

    def _begin_pass(self, backward: BackwardPass) -> None:
        self._passes[-1].append({})
        if self.spec.strategy.unclipped:
            backward.seeds = tuple(s if s is None else s * _TOO_SMALL_TO_CLIP for s in backward.seeds)

    def during_backward(self) -> AbstractContextManager[None]:
        return self.positions.inside("a backward pass") if self.is_on else nullcontext()

    def after_backward(self, backward: BackwardPass) -> None:
        if self._counts(backward):
            self.update.passes += 1
            self.guarded(self.on_pass_end, backward)
            if self._has_stepped_in_pass:
                self._end_step()

    def _see_local_gradient(self, name: str, gradient: Tensor) -> None:
        self._reached.add(name)
        name = self._weights.masters.get(name, name)
        for of_pass in self._passes[-1][-1:]:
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
        # Outside any step it is a gradient scaler that asks, whose skip of a container counts.
        is_container = steps_under_way() and self.guarded(optimizers.only_delegates, optimizer)
        return not (self._is_in_deepspeed_step or self._pause.is_paused or is_container)

    def before_update(self, optimizer: Optimizer) -> None:
        # torch's distributed checkpoints step on zeros before they load, to make the optimizer's state.
        may_be_idle = self._weights.is_setting_up and not (self.update.passes or is_in_backward())
        self._is_idle_step = may_be_idle and bool(self.guarded(optimizers.has_no_gradient, optimizer))
        if self._is_idle_step:
            return
        self._evaluations += 1
        if self._evaluations == 1:
            self.guarded(self._read_optimizer, optimizer)

    def before_parents_update(self, optimizer: Optimizer, depth: int) -> None:
        # Horovod's and BytePS's optimizers wait for their exchange, and then call their parent's `step`.
        if depth > self._depth and self._evaluations == 1 and not is_in_backward():
            self._depth = depth
            self.guarded(self._read_optimizer, optimizer)

    def after_step(self, optimizer: Optimizer) -> None:
        if self._is_idle_step:
            self._is_idle_step = False
            return
        if self.update.weights_before and self._evaluations == 1:  # or the update comes of several gradients
            self.guarded(self._see_update, optimizer)
        self._stepped[optimizer] = None
        self._evaluations = self._depth = 0
        if is_in_backward():
            self._has_stepped_in_pass = True
        else:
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

    def _read_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self.models.optimizers():  # it was copied or unpickled
            self.models.on_new_optimizer(optimizer)
        if not self.reads_gradients(optimizer, self._depth):
            return
        optimizers.unscale(optimizer)
        shards = self._weights.optimized(optimizer)
        self.update.weights_before |= _weights(shards)
        if optimizer not in self._stepped:
            self.update.optimizer_state |= optimizers.state_hashes(optimizer, shards)
        self._see_gradients(shards, optimizer, is_writable=True)

    def _see_gradients(self, shards: Shards, optimizer: Any, is_writable: bool) -> None:
        update = self.update
        if not self._has_stepped_in_pass:  # what an outer `step` has read gives way to this
            update.hyperparameters, update.optimized, update.gradients.delivered = [], [], {}
            update.optimizer = min(shards, default="")
            update.is_plain_sgd = optimizers.is_plain_sgd(optimizer)
            # A scaler always calls a fused optimizer, and leaves it to skip the step.
            update.was_skipped = bool(getattr(optimizer, "found_inf", False))
            update.tied = self._weights.ties()
            for name, shard in self._weights.changed_state().items():
                # It is sorted, since the twin may fill a queue in another order.
                update.buffers[name] = sketch(real(shard.held).flatten().sort().values)
        groups = optimizers.group_numbers(optimizer, first=len(update.hyperparameters))
        update.hyperparameters += map(optimizers.settings_of, optimizer.param_groups)
        update.optimized += [name for name, shard in shards.items() if shard.held.requires_grad]
        update.groups |= {name: groups[id(s.held)] for name, s in shards.items() if id(s.held) in groups}
        update.gradients.delivered |= _sketches({name: s.gradient_piece for name, s in shards.items()})
        self.on_gradients(shards, optimizer, is_writable)

    def _see_update(self, optimizer: Optimizer) -> None:
        shards = self._weights.optimized(optimizer)
        self.update.weights_after |= _weights(shards)
        self.on_updated(shards, optimizer)

    def _end_step(self) -> None:
        self.guarded(self._post_step)
        self._begin_step()
        self._weights.end_step()
        self._passes.append([])
        self.step += 1
        if self.mailbox.has(LAST_STEP):  # the launcher has nothing to learn from later ones
            self.spec = replace(self.spec, steps=self.mailbox.read(LAST_STEP))
        if self.step == self.spec.steps:
            self.after_last_step()

    def _post_step(self) -> None:
        update = self.update
        passes = (of_pass for of_step in self._passes for of_pass in of_step)
        taken = ({n: of_pass.pop(n) for n in update.optimized if n in of_pass} for of_pass in passes)
        update.gradients.local = list(filter(None, taken))
        update.notes |= self.notes
        update.habits = self._habits.take()
        self.on_step_end()

    def _begin_step(self) -> None:
        self.update = type(self.update)()
        self._reached.clear()
        self._has_stepped_in_pass = False


def _sketches(pieces: dict[str, Piece | None]) -> Sketches:
    """Return each piece's part of the sketch of its whole tensor. In float32 the parts would not add up."""
    return {name: precise_sketch(p.values, p.start, math.prod(p.shape)) for name, p in pieces.items() if p}


def _weights(shards: Shards) -> Sketches:
    return _sketches({name: shard.weights for name, shard in shards.items()})
