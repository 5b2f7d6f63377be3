"""The hooks that the ranks and the twin share. They find the models, optimizers and steps by themselves."""

import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from multiprocessing.util import Finalize
from pathlib import Path
from threading import Event
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.modules.module import register_module_forward_hook
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _pytree as pytree
from torch.utils.data import get_worker_info
from torch.utils.weak import WeakIdKeyDictionary

from bench.errors import format_error
from bench.system.patching import around
from bench.system.tensors.fingerprints import fingerprint
from bench.verify.twin.frames import is_called_by_script
from bench.verify.twin.mailbox import GAVE_UP, RELAUNCH, Mailbox
from bench.verify.twin.messages import ProbeSpec, Sketches, Update
from bench.verify.twin.models import SEPARATOR, Model, Models, is_wrapper
from bench.verify.twin.shards import Shard, shard_of, shards_of
from bench.verify.twin.sketch import real, sketch
from bench.verify.watch.closures import after_closure
from bench.verify.watch.rendezvous import Unwatchable
from bench.verify.watch.unwrap import is_ordinary

LOOSE = f"optimizer{SEPARATOR}"  # begins the name of a parameter that is no module's
# A backward pass may serve an optimizer that steps only after some others have.
_STEPS_A_PASS_IS_KEPT = 4
# Multiplying by a power of two rounds nothing.
_TOO_SMALL_TO_CLIP = 2.0**-24


@dataclass(frozen=True)
class Call:
    """Of a module that no other has called."""

    name: str
    rows: int  # the length of its first tensor
    tensors: dict[str, Tensor]  # those that carry no gradient, by their place among the arguments
    is_training: bool  # gradients are enabled


class Probe:
    """A subclass says what becomes of the weights, the inputs and the gradients."""

    update: Update

    def __init__(self, spec: ProbeSpec) -> None:
        self.spec, self.mailbox = spec, Mailbox(Path(spec.mailbox))
        self.step = 0
        self.notes: dict[str, str] = {}
        self.models = Models()
        self.optimizers: list[weakref.ref[Optimizer]] = []
        self.callers: list[nn.Module] = []  # the modules that are running, without wrappers
        self.has_ended = False
        self._is_busy = False
        self._backwards = self._steps = 0  # how many of each are under way
        self._synced: dict[str, bool] = {}  # the models of this step, and whether in training
        self._known: dict[str, Model] = {}
        self._trained: dict[str, Model] = {}  # those of them that were called with gradients
        self._buffer_hashes: dict[str, int] = {}
        self._passes: deque[list[Sketches]] = deque([[]], _STEPS_A_PASS_IS_KEPT)
        self._hooked, self._parameter_names = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._stepping: Callable[[], dict[str, Shard]] | None = None
        self._evaluations = 0  # of the closure

    # What a subclass provides.

    @property
    def name(self) -> str:
        raise NotImplementedError

    def on_process_group(self, rank: int, world_size: int) -> None:
        raise NotImplementedError

    def sync(self, model: str, shards: dict[str, Shard], is_training: bool) -> None:
        """Before a model's first call in a step, and again before its first with gradients."""
        raise NotImplementedError

    def on_call(self, call: Call) -> dict[str, Tensor]:
        """Returns the tensors that are to be replaced."""
        raise NotImplementedError

    def on_output(self, module: nn.Module, output: Any) -> None:
        raise NotImplementedError

    def on_backward(self, loss: Tensor | None) -> None:
        raise NotImplementedError

    def on_gradients(self, shards: dict[str, Shard], optimizer: Any, is_writable: bool) -> None:
        """When they have reached the optimizer."""
        raise NotImplementedError

    def on_step_end(self) -> None:
        raise NotImplementedError

    def on_end(self) -> None:
        """After the last step, or as the process exits."""
        raise NotImplementedError

    def after_last_step(self) -> None:
        self._end()
        self.halt()

    def on_set_up(self) -> None:
        """The script has done something after which its first step may begin."""

    def inside(self, operation: str) -> AbstractContextManager[None]:
        return nullcontext()

    # The guard.

    @property
    def is_on(self) -> bool:
        return not (self._is_busy or self.has_ended) and get_worker_info() is None

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_busy, self._is_busy = self._is_busy, True
        try:
            yield
        finally:
            self._is_busy = was_busy

    def guarded(self, action: Callable[..., Any], *arguments: Any) -> Any:
        """An error of ours must not pass for the script's."""
        if not self.is_on:
            return None
        try:
            with self.paused(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
                return action(*arguments)
        except Unwatchable as reason:
            self.give_up(str(reason))
        except Exception as error:
            traceback.print_exc()
            self.give_up(f"the check itself failed in {self.name}, with {format_error(error)}")

    def give_up(self, reason: str) -> NoReturn:
        self.mailbox.post(f"{GAVE_UP}.{self.name}", reason)
        self.halt()

    def relaunch(self, **strategy: bool) -> NoReturn:
        self.mailbox.post(RELAUNCH, strategy)
        self.halt()

    def halt(self) -> NoReturn:
        """Until the launcher ends the process. The others may still need its connections."""
        while True:
            Event().wait()

    # The hooks.

    def install(self, modes: Sequence[TorchFunctionMode]) -> None:
        self.models.track()
        for mode in modes:
            mode.__enter__()
        around(nn.Module, "_call_impl")(self._call)
        around(torch.autograd, "_engine_run_backward")(partial(self._backward, modes))
        # torch's own clipping calls the private name, and scripts call the public one.
        around(clip_grad, "_clip_grads_with_norm_")(self._clip)
        around(nn.utils, "clip_grads_with_norm_")(self._clip)
        around(Optimizer, "__init__")(self._make_optimizer)
        around(GradScaler, "step")(self._scaler_step)
        register_module_forward_hook(self._after_forward)
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)

    def on_divisor(self, dividend: Tensor, divisor: float) -> None:
        # Neither a layer's scaling nor a framework's accumulation has a batch size in it.
        if not (dividend.dim() and self.callers) and is_called_by_script():
            self.update.gradients.divisors.add(round(abs(divisor), 6))

    def engine_step(self, original: Callable[..., Any], engine: Any, *arguments: Any, **named: Any) -> Any:
        """DeepSpeed steps on flat partitions of its own, and clips within its step."""
        from deepspeed.utils import safe_get_full_grad

        def gathered() -> dict[str, Shard]:
            scale, shards = engine.optimizer.cur_scale if engine.fp16_enabled() else 1, {}
            for name, shard in shards_of(self.models.model_of(engine)).items():
                if shard.held.requires_grad and (gradient := safe_get_full_grad(shard.held)) is not None:
                    gradient = gradient / scale
                    shards[name] = Shard(
                        shard.weights._replace(start=0, values=gradient), shard.held, gradient
                    )
            return shards

        self._steps += 1
        with self.inside("the optimizer's step"):
            self.guarded(lambda: self._see_gradients(gathered(), engine.optimizer, is_writable=False))
            result = original(engine, *arguments, **named)
        self._steps -= 1
        self._end_step()
        return result

    def _make_optimizer(self, original: Any, optimizer: Optimizer, *arguments: Any, **named: Any) -> None:
        original(optimizer, *arguments, **named)
        if not self.optimizers:  # unlike atexit, this also runs in a rank that multiprocessing has forked
            Finalize(None, self._end, exitpriority=100)
            self.models.close()
        self.optimizers.append(weakref.ref(optimizer))
        self.guarded(self.on_set_up)

    def _call(self, original: Any, module: nn.Module, *arguments: Any, **named: Any) -> Any:
        if not self.is_on:
            return original(module, *arguments, **named)
        with ExitStack() as stack:
            is_outermost = not (self.callers or self._backwards)
            if is_outermost:
                self.guarded(self._sync, module, torch.is_grad_enabled())
                stack.enter_context(self.inside("a forward pass"))
            if is_outermost and is_wrapper(module):
                return original(module, *arguments, **named)
            if is_outermost and self.models.model_of(module).name in self._known:
                arguments, named = self.guarded(
                    self._see_call, module, torch.is_grad_enabled(), arguments, named
                )
            self.callers.append(module)
            stack.callback(self.callers.pop)
            return original(module, *arguments, **named)

    def _sync(self, module: nn.Module, is_training: bool) -> None:
        model = self.models.model_of(module)
        if (was_training := self._synced.get(model.name)) or was_training == is_training:
            return
        shards = shards_of(model)
        # Since its last call FSDP may have kept gathered copies, which are not the weights.
        if not shards or (was_training is not None and any(shard.is_sharded for shard in shards.values())):
            return
        self._known[model.name] = model
        if is_training:
            self._trained[model.name] = model
        self._sync_shards(model.name, shards, is_training)
        for prefix, member in model.modules():
            if member not in self._parameter_names:
                self._parameter_names[member] = _gathered_names(prefix, shards)
        if is_training and LOOSE not in self._synced:
            self._sync_shards(LOOSE, self._loose_shards(), is_training)

    def _sync_shards(self, model: str, shards: dict[str, Shard], is_training: bool) -> None:
        self._synced[model] = is_training
        self.sync(model, shards, is_training)
        for name, shard in shards.items():
            if shard.is_state:
                self._buffer_hashes[name] = fingerprint(shard.held)
            elif not shard.is_sharded:
                self._hook(name, shard.held)

    def _loose_shards(self) -> dict[str, Shard]:
        held = (optimizer() for optimizer in self.optimizers)
        groups = (group for optimizer in held if optimizer for group in optimizer.param_groups)
        parameters = {
            id(p): p for group in groups for p in group["params"] if type(p) in (Tensor, nn.Parameter)
        }
        in_modules = self.models.parameter_ids()
        if any(
            hasattr(shard.held, "ds_id") or hasattr(shard.held, "_hp_mapping")
            for shard in self._shards().values()
        ):
            return {}  # they are DeepSpeed's partitions
        loose = (parameter for key, parameter in parameters.items() if key not in in_modules)
        return {f"{LOOSE}parameter {n}": shard_of(p, "a parameter") for n, p in enumerate(loose)}

    def _shards(self) -> dict[str, Shard]:
        """A tensor that two models share goes by its name in the one that trained first."""
        shards: dict[str, Shard] = {}
        for model in (self._trained | self._known).values():
            taken = {id(shard.held) for shard in shards.values()}
            shards |= {name: shard for name, shard in shards_of(model).items() if id(shard.held) not in taken}
        return shards

    def _see_call(self, module: nn.Module, is_training: bool, *given: Any) -> Any:
        places, structure = pytree.tree_flatten_with_path(given)
        leaves = {pytree.keystr(path): leaf for path, leaf in places}
        tensors = {
            place: leaf
            for place, leaf in leaves.items()
            if isinstance(leaf, Tensor) and is_ordinary(leaf) and leaf.layout == torch.strided and leaf.dim()
            if not leaf.is_nested
        }
        rows = next((len(tensor) for tensor in tensors.values()), 0)
        if is_training:
            self.update.calls += 1
            self.update.rows = self.update.rows or rows
        data = {place: tensor for place, tensor in tensors.items() if not tensor.requires_grad}
        replaced = self.on_call(Call(self.models.name_of(module), rows, data, is_training))
        return pytree.tree_unflatten((leaves | replaced).values(), structure) if replaced else given

    def _after_forward(self, module: nn.Module, inputs: Any, output: Any) -> None:
        """It runs before FSDP's own hook, while the module still has its gathered parameters."""
        if self.is_on and torch.is_grad_enabled():
            for attribute, name in self._parameter_names.get(module, {}).items():
                self._hook(name, getattr(module, attribute))
            self.on_output(module, output)

    def _hook(self, name: str, tensor: Tensor) -> None:
        if tensor.requires_grad and is_ordinary(tensor) and tensor not in self._hooked:
            hook = partial(self.guarded, self._see_local_gradient, name)
            self._hooked[tensor] = None
            tensor.register_hook(torch.utils.hooks.unserializable_hook(hook))

    def _backward(
        self, modes: Sequence[TorchFunctionMode], original: Any, *arguments: Any, **named: Any
    ) -> Any:
        is_pass = self.is_on and named.get("accumulate_grad") and not self._backwards
        with ExitStack() as stack:
            for mode in modes:  # torch has left them, and a checkpointed forward pass will run again
                if mode not in _get_current_function_mode_stack():
                    stack.enter_context(mode)
            if is_pass:
                self._passes[-1].append({})
                stack.enter_context(self.inside("a backward pass"))
            if is_pass and self.spec.strategy.unclipped:
                losses, seeds, *rest = arguments
                arguments = losses, tuple(s if s is None else s * _TOO_SMALL_TO_CLIP for s in seeds), *rest
            self._backwards += 1
            try:
                result = original(*arguments, **named)
            finally:
                self._backwards -= 1
        if is_pass:
            self.update.passes += 1
            self.guarded(self.on_backward, next((t for t in arguments[0] if isinstance(t, Tensor)), None))
        return result

    def _see_local_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and self._passes[-1]:
            of_pass = self._passes[-1][-1]
            of_pass[name] = sketch(gradient) + of_pass.get(name, 0)

    def _clip(self, original: Any, parameters: Any, *arguments: Any, **named: Any) -> None:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)

        def first_norm() -> float:
            gradients = (getattr(p.grad, "_local_tensor", p.grad) for p in parameters if p.grad is not None)
            return next(filter(None, (float(real(gradient).norm()) for gradient in gradients)), 0)

        before = self.guarded(first_norm)
        original(parameters, *arguments, **named)
        if before:
            self.update.gradients.clip = self.guarded(first_norm) / before

    def _scaler_step(
        self, original: Any, scaler: GradScaler, optimizer: Any, *arguments: Any, **named: Any
    ) -> Any:
        """One side may overflow where the other does not, so a step that is skipped still counts."""
        step = self.step
        result = original(scaler, optimizer, *arguments, **named)
        if self.step == step and scaler.is_enabled() and not self._steps:
            self.update.was_skipped = True
            self._end_step()
        return result

    def _before_step(self, optimizer: Optimizer, arguments: tuple[Any, ...], named: dict[str, Any]) -> Any:
        self._steps += 1
        if self._steps > 1:  # as of the optimizer inside ZeroRedundancyOptimizer
            return None
        self._evaluations = 0

        def see() -> None:
            self._evaluations += 1
            if self._evaluations == 1:
                self._stepping = partial(self._optimized, optimizer)
                self.guarded(_unscale, optimizer)
                self.guarded(
                    lambda: self._see_gradients(self._optimized(optimizer), optimizer, is_writable=True)
                )

        return after_closure(see, arguments, named)

    def _optimized(self, optimizer: Optimizer) -> dict[str, Shard]:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        shards = self._shards() | self._loose_shards()
        return {name: shard for name, shard in shards.items() if id(shard.held) in held}

    def _see_gradients(self, shards: dict[str, Shard], optimizer: Any, is_writable: bool) -> None:
        update, groups = self.update, optimizer.param_groups
        # A scaler always calls a fused optimizer, and leaves it to skip the step.
        update.was_skipped = bool(getattr(optimizer, "found_inf", False))
        update.optimizer = min(shards, default="")
        update.is_plain_sgd = type(optimizer) is torch.optim.SGD and not any(
            g["weight_decay"] for g in groups
        )
        update.hyperparameters = [_numbers(group) for group in groups]
        pieces = {name: piece for name, shard in shards.items() if (piece := shard.gradient_piece)}
        update.gradients.delivered = {name: piece.sketch() for name, piece in pieces.items()}
        passes = (of_pass for of_step in self._passes for of_pass in of_step)
        taken = ({name: of_pass.pop(name) for name in shards if name in of_pass} for of_pass in passes)
        update.gradients.local = list(filter(None, taken))
        for name, shard in self._shards().items():
            if shard.is_state and self._buffer_hashes.get(name, key := fingerprint(shard.held)) != key:
                # Sorted, since the twin may fill a queue in another order.
                update.buffers[name] = sketch(real(shard.held).flatten().sort().values)
        if is_writable:
            update.weights_before = {name: shard.weights.sketch() for name, shard in shards.items()}
        self.on_gradients(shards, optimizer, is_writable)

    def _after_step(self, *_: object) -> None:
        self._steps -= 1
        if not self._steps:
            self._end_step()

    def _end_step(self) -> None:
        def end() -> None:
            # L-BFGS evaluates its closure again, so its update comes of more than one gradient.
            if self._stepping and self.update.weights_before and self._evaluations == 1:
                self.update.weights_after = {name: s.weights.sketch() for name, s in self._stepping().items()}
            self.update.notes |= self.notes
            self.on_step_end()
            self.update = type(self.update)()
            self._synced, self._buffer_hashes, self._stepping = {}, {}, None
            self._passes.append([])

        self.guarded(end)
        self.step += 1
        if self.step == self.spec.steps:
            self.after_last_step()

    def _end(self) -> None:
        if self.step:
            self.guarded(self.on_end)
        self.has_ended = True


def _unscale(optimizer: Any) -> None:
    """Does now what a fused optimizer under a gradient scaler would do within its step, out of sight."""
    if getattr(optimizer, "grad_scale", None) is None:
        return
    scale = float(optimizer.grad_scale)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if parameter.grad is not None:
                parameter.grad.div_(scale)
    optimizer.grad_scale = None


def _gathered_names(prefix: str, shards: dict[str, Shard]) -> dict[str, str]:
    """Of a module's own sharded parameters, by attribute."""
    names = {
        name.removeprefix(prefix): name
        for name, s in shards.items()
        if s.is_sharded and name.startswith(prefix)
    }
    return {attribute: name for attribute, name in names.items() if "." not in attribute}


def _numbers(group: dict[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(plain, value))
        return float(value) if isinstance(value, Tensor | float) else value

    def is_numeric(value: Any) -> bool:
        if isinstance(value, tuple | list):
            return bool(value) and all(isinstance(item, int | float) for item in value)
        return isinstance(value, int | float | Tensor) and not isinstance(value, bool)

    return {key: plain(value) for key, value in group.items() if key != "params" and is_numeric(value)}
