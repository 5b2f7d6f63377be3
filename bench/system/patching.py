"""Wrapping a library's function, in a worker or a checked script."""

import importlib
import inspect
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial, wraps
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook

Wrapper = Callable[..., Any]
_IS_BEING_IMPORTED = "_initializing"  # the attribute of a spec that importlib keeps


def patched(owner: object, name: str, wrapper: Wrapper, *aliases: object) -> ExitStack:
    """Have `wrapper` called in place of `owner.name`, from now until the returned context is closed.

    It gets the original as its first argument. `aliases` are modules that have imported the name.
    """
    original = getattr(owner, name)
    is_on = True

    @wraps(original)
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_on else original(*args, **kwargs)

    def undo() -> None:
        nonlocal is_on
        is_on = False
        for holder in (owner, *aliases):
            if getattr(holder, name) is wrapped:  # Or else somebody has wrapped it again, and that must stay.
                setattr(holder, name, original)

    for holder in (owner, *aliases):
        setattr(holder, name, wrapped)
    patch = ExitStack()
    patch.callback(undo)
    return patch


def around(owner: object, name: str, *aliases: object) -> Callable[[Wrapper], object]:
    """Return a decorator that patches its function in, for the rest of the process's life."""
    return lambda wrapper: patched(owner, name, wrapper, *aliases)


def change_arguments(owner: object, name: str, *aliases: object, **changes: Callable[[Any], Any]) -> None:
    """Pass each named argument of a function, or its default, through a function of ours."""
    signature = inspect.signature(getattr(owner, name))

    @around(owner, name, *aliases)
    def _(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        given = signature.bind(*arguments, **named)
        given.apply_defaults()
        for key in changes.keys() & given.arguments.keys():
            given.arguments[key] = changes[key](given.arguments[key])
        return original(*given.args, **given.kwargs)


def once_imported(name: str, action: Callable[[ModuleType], object]) -> None:
    """Call `action` with a module as soon as it is whole, which may be now or never.

    The module may be half-way through its own import, as one is that was the first to import torch. wrapt
    would then call at once, before the module has defined anything.
    """
    module = sys.modules.get(name)
    spec: Any = module and module.__spec__
    if module and getattr(spec, _IS_BEING_IMPORTED, False):
        vars(spec).setdefault("actions", []).append(partial(action, module))
        spec.__class__ = _AwaitedSpec
    else:
        register_post_import_hook(action, name)


class _AwaitedSpec(ModuleSpec):
    """The spec of a module that is being imported. It runs its `actions` when Python marks the end."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == _IS_BEING_IMPORTED and not value:
            actions = vars(self).pop("actions", [])
            if self.name in sys.modules:  # or else the import has failed
                for action in actions:
                    action()


@cache
def mend_staged_reduce_scatter() -> None:
    """Mend DeepSpeed's reduce-scatter of GPU tensors over gloo. Call it after DeepSpeed has been imported.

    DeepSpeed 0.20 runs such a collective on CPU copies, and then copies every argument back, the input last.
    ZeRO stage 3 makes the output a view of the input, so the rank's own gradient would overwrite the reduced
    one. This gives DeepSpeed a spare input to copy back to.
    """
    comm = importlib.import_module("deepspeed.comm.torch")  # The attribute of that name is torch itself.
    if not hasattr(comm, "stage_on_cpu"):  # This release makes no such copies.
        return

    @around(comm.TorchBackend, "reduce_scatter_tensor")
    def _(
        original: Callable[..., Any],
        backend: object,
        output_tensor: Any,
        input_tensor: Any,
        op: Any = comm.ReduceOp.SUM,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        if comm._needs_cpu_staging(input_tensor, group):
            input_tensor = input_tensor.clone()
        return original(backend, output_tensor, input_tensor, op, group, async_op)
