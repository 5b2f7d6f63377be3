"""Wrapping a library's function, in a worker or a checked script."""

import importlib
import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, wraps
from typing import Any

Wrapper = Callable[..., Any]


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
