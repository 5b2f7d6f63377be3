"""The one set of hooks into somebody else's training loop.

Subclass `Listener`, override the events that you need, and pass it to `listening`. A hook is in place only
while some listener overrides one of its events, so that torch is left as it was found, and a loop pays only
for what is listened to. All hooks are global, since one on a model would be pickled with it.

`torch.compile` guards on the hooks of modules. If it saw them come and go, it would compile each graph twice,
and might reach its limit and run eagerly, or fail. So they are taken off while compiled or exported code
runs, and no listener hears of the calls in there.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from bench.probe.parallelized import may_put_off_updates
from bench.probe.private.autograd import RUN_ENGINE
from bench.probe.private.compiler import EXPORT, SWITCH_COMPILER, uncompiled
from bench.probe.private.modules import remove_call_hooks, set_call_hooks
from bench.probe.private.optimizers import step_hooks, steps_under_way
from bench.probe.private.tensors import active_modes
from bench.system.patching import once_imported, patched

Hook = Callable[..., Any]
Guard = Callable[[Hook], Hook]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Loader = DataLoader[Any]


class Unwatchable(Exception):
    """The loop cannot be followed any further. The message says why."""


@dataclass
class BackwardPass:
    """One call of `backward`, with any that activation checkpointing makes within it."""

    outputs: Sequence[Any]  # what is differentiated, which is usually one loss
    seeds: Sequence[Tensor | None]  # the outputs' gradients, which a listener may replace beforehand
    scaler: GradScaler | None  # the one that has scaled a loss since the last pass


class Listener:
    """Hears of the events in a training loop whose methods it overrides."""

    # These are in force while it listens, even in the forward passes that checkpointing repeats.
    modes: Sequence[TorchFunctionMode] = ()

    def on_new_module(self, module: nn.Module) -> None:
        """`Module.__init__` has run, or a module has been copied or unpickled."""

    def on_new_optimizer(self, optimizer: Optimizer) -> None:
        """`Optimizer.__init__` has run."""

    def before_call(self, module: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
        """A module at any depth is called. Return other arguments for it, or None."""

    def during_call(self, module: nn.Module) -> AbstractContextManager[object]:
        """Return a context for the module's own pre-hooks and its `forward`."""
        return nullcontext()

    def after_call(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        """`forward` has returned. FSDP's own hook is still to run, so the parameters are still gathered."""

    def before_backward(self, backward: BackwardPass) -> None:
        """A backward pass begins. `torch.autograd.grad` is none, since it accumulates nothing."""

    def during_backward(self) -> AbstractContextManager[object]:
        """Return a context for the backward pass."""
        return nullcontext()

    def after_backward(self, backward: BackwardPass) -> None:
        """The pass has ended, and with it DDP's or FSDP's exchange."""

    def follows(self, optimizer: Optimizer) -> bool:
        """Return whether to hear of this optimizer's step. Steps within that step are then left out."""
        return True

    def before_step(self, optimizer: Optimizer) -> None:
        """`step` is called. Given a closure, as under Lightning, its last backward pass is still to come."""

    def before_update(self, optimizer: Optimizer) -> None:
        """The gradients have reached the optimizer. If it has a closure, this follows each call of that."""

    def before_parents_update(self, optimizer: Optimizer, depth: int) -> None:
        """`step` calls a parent class's, without a closure. torch tells only if that has an instance."""

    def after_step(self, optimizer: Optimizer) -> None:
        """`step` has returned."""

    def on_step_failed(self) -> None:
        """The last `step` raised an error that the script has caught, and the next one is called."""

    def on_step_skipped(self) -> None:
        """A gradient scaler found an overflow, and did not call the optimizer."""

    def on_new_loader(self, loader: Loader) -> None:
        """`DataLoader.__init__` has run."""

    def on_iterate(self, loader: Loader, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
        """Return the iterator that the script gets for a loader. `begin` makes the real one."""
        return begin()

    def on_length(self, loader: Loader, measure: Callable[[], int]) -> int:
        """Return the length that the script gets for a loader. `measure` gives the real one."""
        return measure()


def listening(listener: Listener, guard: Guard = lambda method: method) -> ExitStack:
    """Tell a listener of its events until the returned context is closed, each through `guard`.

    A listener may add a second in `before_call` or `before_backward`. The second hears of that event too.
    """
    events = (event for of_hook in _EVENTS.values() for event in of_hook)
    overridden = (event for event in events if getattr(type(listener), event) is not getattr(Listener, event))
    subscription = _Subscription(listener, {event: guard(getattr(listener, event)) for event in overridden})
    subscription.wants_calls = not subscription.handlers.keys().isdisjoint(_EVENTS[_hook_calls])
    with ExitStack() as stack:
        _subscriptions.append(subscription)
        stack.callback(_keep_needed_hooks)
        stack.callback(_subscriptions.remove, subscription)
        _keep_needed_hooks()
        for mode in listener.modes:
            stack.enter_context(mode)
        return stack.pop_all()


def hear_calls(listener: Listener, is_wanted: bool) -> None:
    """Let a listener do without modules' calls for a while, at less cost than to stop listening.

    It may still hear of some, for as long as another listener wants them.
    """
    for each in _subscriptions:
        if each.listener is listener:
            each.wants_calls = is_wanted
    _show_call_hooks(True)


def is_in_backward() -> bool:
    """Return whether autograd is running, in which case a module's call repeats a checkpoint's."""
    return bool(_engine_runs)


def is_accumulating() -> bool:
    """Return whether a backward pass is running, and not only `torch.autograd.grad`."""
    return any(_engine_runs)


@dataclass(eq=False)
class _Subscription:
    listener: Listener
    handlers: dict[str, Hook]  # by event
    stepping: list[Optimizer] = field(default_factory=list)  # once more for each parent class's `step`
    steps: int = 0
    wants_calls: bool = False

    def tell(self, event: str, *details: Any) -> None:
        if event in self.handlers:
            self.handlers[event](*details)


_subscriptions: list[_Subscription] = []
_installed: dict[Hook, ExitStack] = {}  # what undoes each hook, by the function that installed it
_engine_runs: list[bool] = []  # for each that is under way, whether it accumulates
_scalers: list[GradScaler] = []  # the one that has scaled a loss since the last pass, if any
_call_contexts: dict[int, list[tuple[nn.Module, ExitStack]]] = {}  # of the running calls, by thread


def _handlers(event: str) -> Iterator[Hook]:
    return (each.handlers[event] for each in _subscriptions if event in each.handlers)


def _tell(event: str, *details: Any) -> None:
    for handler in _handlers(event):
        handler(*details)


def _keep_needed_hooks() -> None:
    for install, events in _EVENTS.items():
        is_needed = any(event in each.handlers for each in _subscriptions for event in events)
        if is_needed and install not in _installed:
            _installed[install] = ExitStack()
            install(_installed[install])
        elif not is_needed and install in _installed:
            _installed.pop(install).close()
    if any("before_call" in each.handlers and not each.wants_calls for each in _subscriptions):
        _show_call_hooks(True)  # which that listener may have taken off


def _hook_constructors(undo: ExitStack) -> None:
    def construct(event: str, original: Hook, made: object, /, *args: Any, **kwargs: Any) -> None:
        original(made, *args, **kwargs)
        _tell(event, made)

    undo.enter_context(patched(nn.Module, "__init__", partial(construct, "on_new_module")))
    undo.enter_context(patched(nn.Module, "__setstate__", partial(construct, "on_new_module")))
    undo.enter_context(patched(Optimizer, "__init__", partial(construct, "on_new_optimizer")))
    undo.enter_context(patched(DataLoader, "__init__", partial(construct, "on_new_loader")))


# Calls of modules.


def _hook_calls(undo: ExitStack) -> None:
    undo.callback(_call_contexts.clear)
    undo.callback(remove_call_hooks)
    for module, _ in _HIDING:
        if module in sys.modules:
            _hide_from(sys.modules[module])
        else:
            _hide_once_imported(module)
    _show_call_hooks(True)


@cache
def _hide_once_imported(module: str) -> None:
    once_imported(module, _hide_from)


def _hide_from(imported: ModuleType) -> None:
    for (module, name), wrapper in _HIDING.items():
        if module == imported.__name__ and _hook_calls in _installed:
            _installed[_hook_calls].enter_context(patched(imported, name, wrapper))


def _show_call_hooks(are_shown: bool) -> None:
    if are_shown and _hook_calls in _installed and any(each.wants_calls for each in _subscriptions):
        set_call_hooks(_before_call, _after_call)
    else:
        remove_call_hooks()


def _switch_compiler(original: Hook, callback: Any) -> Any:
    _show_call_hooks(callback is None and not torch.compiler.is_exporting())
    return original(callback)  # last, since any function that is called after it would be compiled


def _export(original: Hook, *args: Any, **kwargs: Any) -> Any:
    _show_call_hooks(False)
    try:
        return original(*args, **kwargs)
    finally:
        _show_call_hooks(True)


_HIDING: dict[tuple[str, str], Hook] = {SWITCH_COMPILER: _switch_compiler, EXPORT: _export}


def _is_traced() -> bool:
    """Return whether a tracer is at work, which must find nothing of a listener's to record."""
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())


def _before_call(module: nn.Module, args: Any, kwargs: Any) -> Arguments | None:
    if _is_traced():
        return None
    for handler in _handlers("before_call"):
        args, kwargs = handler(module, args, kwargs) or (args, kwargs)
    handlers = list(_handlers("during_call"))
    if handlers:
        contexts = ExitStack()
        _call_contexts.setdefault(threading.get_ident(), []).append((module, contexts))
        for handler in handlers:
            contexts.enter_context(handler(module))
    return args, kwargs


def _after_call(module: nn.Module, *given: Any) -> None:
    if _is_traced():
        return
    has_returned = len(given) == 3
    if has_returned:
        _tell("after_call", module, *given)
    running = _call_contexts.get(threading.get_ident())
    if running and running[-1][0] is module:  # or else the call began before the hooks were there
        _, contexts = running.pop()
        contexts.__exit__(*((None, None, None) if has_returned else sys.exc_info()))


# Backward passes.


def _hook_backward(undo: ExitStack) -> None:
    def scale(original: Hook, scaler: GradScaler, *args: Any, **kwargs: Any) -> Any:
        _scalers[:] = [scaler]
        return original(scaler, *args, **kwargs)

    undo.callback(_scalers.clear)
    undo.enter_context(patched(GradScaler, "scale", scale))
    undo.enter_context(patched(*RUN_ENGINE, _run_engine))


def _run_engine(original: Hook, outputs: Any, seeds: Any, *args: Any, **kwargs: Any) -> Any:
    backward = BackwardPass(outputs, seeds, None)
    with _enter_engine(backward, bool(kwargs.get("accumulate_grad"))):
        return original(outputs, backward.seeds, *args, **kwargs)


@uncompiled
def _enter_engine(backward: BackwardPass, accumulates: bool) -> ExitStack:
    """Tell the listeners if a pass begins, and return the context in which the engine is to run."""

    @uncompiled
    def end(error: type[BaseException] | None, *_: object) -> None:
        if not error:
            _tell("after_backward", backward)

    with ExitStack() as stack:
        if accumulates and not _engine_runs:
            backward.scaler = _scalers.pop() if _scalers else None
            _tell("before_backward", backward)
            stack.push(end)
            for handler in _handlers("during_backward"):
                stack.enter_context(handler())
        # `backward` is itself a call that the modes handle, so torch has left them by now.
        for mode in (mode for each in _subscriptions for mode in each.listener.modes):
            if mode not in active_modes():
                stack.enter_context(mode)
        _engine_runs.append(accumulates)
        stack.callback(_engine_runs.pop)
        return stack.pop_all()


# Steps of optimizers.


def _hook_steps(undo: ExitStack) -> None:
    handles = WeakIdKeyDictionary()

    @uncompiled
    def hook_optimizer(optimizer: Optimizer, args: Any, kwargs: Any) -> Arguments | None:
        if may_put_off_updates(optimizer):  # The listeners must look before any update is put off.
            return _before_step(optimizer, args, kwargs)
        # A global pre-hook runs before the script's own, which may still change the gradients.
        # Ask the table itself, since a wrapper may share it and a constructor may have run again.
        if _before_step not in step_hooks(optimizer):
            handles[optimizer] = optimizer.register_step_pre_hook(_before_step)
        return None

    undo.callback(lambda: [handle.remove() for handle in handles.values()])
    undo.enter_context(register_optimizer_step_pre_hook(hook_optimizer))
    undo.enter_context(register_optimizer_step_post_hook(_after_step))


@uncompiled
def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    for each in list(_subscriptions):
        if each.stepping and steps_under_way() == 1:  # torch calls no hook when a step raises
            each.stepping.clear()
            each.tell("on_step_failed")
        if not each.stepping and each.listener.follows(optimizer):
            each.stepping.append(optimizer)
            each.tell("before_step", optimizer)
            if "before_update" in each.handlers:
                args, kwargs = _after_closure(each.handlers["before_update"], args, kwargs)
        elif each.stepping and each.stepping[0] is optimizer:
            each.stepping.append(optimizer)
            if not any(map(callable, (*args[1:2], kwargs.get("closure")))):
                each.tell("before_parents_update", optimizer, len(each.stepping) - 1)
    return args, kwargs


def _after_closure(handler: Hook, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """Call the handler now, or else return a step's arguments with a closure that will."""
    tell = uncompiled(lambda: handler(args[0]))

    def followed(closure: Hook, *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        tell()
        return loss

    if callable(kwargs.get("closure")):
        return args, kwargs | {"closure": partial(followed, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], partial(followed, args[1]), *args[2:]), kwargs
    handler(args[0])
    return args, kwargs


@uncompiled
def _after_step(optimizer: Optimizer, *_: object) -> None:
    for each in list(_subscriptions):
        if each.stepping and each.stepping[0] is optimizer:
            each.stepping.pop()
        # A listener that was added inside a step hears of its end.
        if not each.stepping and each.listener.follows(optimizer):
            each.steps += 1
            each.tell("after_step", optimizer)


def _hook_skipped_steps(undo: ExitStack) -> None:
    def step(original: Hook, scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        before = {each: each.steps for each in _subscriptions if "on_step_skipped" in each.handlers}
        result = original(scaler, optimizer, *args, **kwargs)
        for each, steps in before.items():
            is_skipped = scaler.is_enabled() and each.steps == steps and not each.stepping
            if is_skipped and each.listener.follows(optimizer):
                each.tell("on_step_skipped")
        return result

    undo.enter_context(patched(GradScaler, "step", step))


def _hook_loaders(undo: ExitStack) -> None:
    def ask(event: str, original: Hook, loader: Loader) -> Any:
        answer = partial(original, loader)
        for handler in _handlers(event):
            answer = partial(handler, loader, answer)
        return answer()

    undo.enter_context(patched(DataLoader, "__iter__", partial(ask, "on_iterate")))
    undo.enter_context(patched(DataLoader, "__len__", partial(ask, "on_length")))


# By the function that installs a hook, the events that need it.
_EVENTS: dict[Hook, tuple[str, ...]] = {
    _hook_constructors: ("on_new_module", "on_new_optimizer", "on_new_loader"),
    _hook_calls: ("before_call", "during_call", "after_call"),
    _hook_backward: ("before_backward", "during_backward", "after_backward"),
    _hook_steps: (
        *("before_step", "before_update", "before_parents_update"),
        *("after_step", "on_step_failed", "on_step_skipped"),
    ),
    _hook_skipped_steps: ("on_step_skipped",),
    _hook_loaders: ("on_iterate", "on_length"),
}
