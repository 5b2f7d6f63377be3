"""Tells of each call of a module, through hooks for all modules: one on a model would be pickled with it.

`torch.compile` guards on those hooks. If it saw them come and go, it would compile each graph twice, and
might reach its limit and run eagerly, or fail. So they are taken off while compiled or exported code runs.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pkgutil import resolve_name
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.nn.modules import module as torch_module

_KEY = -1  # torch counts its own from 0

# The second takes the call's arguments too.
_listeners: list[tuple[Callable[[nn.Module], None], Callable[[nn.Module, Any], None] | None]] = []
_patches = ExitStack()


@contextmanager
def listening_to_calls(
    before: Callable[[nn.Module], None], after: Callable[[nn.Module, Any], None] | None = None
) -> Iterator[None]:
    """One that another adds just before a call hears of that call too."""
    _listeners.append((before, after))
    try:
        if len(_listeners) == 1:
            _patch("torch._dynamo.eval_frame._maybe_set_eval_frame", _switch_compiler)
            _patch("torch.export._trace._export", _export)
            _set_hooks(is_on=True)
        yield
    finally:
        _listeners.remove((before, after))
        if not _listeners:
            _patches.close()
            _set_hooks(is_on=False)


def _patch(target: str, wrapper: Callable[..., Any]) -> None:
    _patches.enter_context(mock.patch(target, partial(wrapper, resolve_name(target))))


def _set_hooks(is_on: bool) -> None:
    for hooks, value in (
        (torch_module._global_forward_pre_hooks, _before),
        (torch_module._global_forward_hooks, _after),
        (torch_module._global_forward_hooks_with_kwargs, True),
    ):
        if is_on and _listeners:
            hooks[_KEY] = value  # type: ignore[assignment]
        else:
            hooks.pop(_KEY, None)


def _switch_compiler(original: Callable[[Any], Any], callback: Any) -> Any:
    """Dynamo calls this on the way into compiled code, and with None on the way out."""
    _set_hooks(is_on=callback is None and not torch.compiler.is_exporting())
    return original(callback)  # last, since any function that is called after it would be compiled


def _export(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    _set_hooks(is_on=False)
    try:
        return original(*arguments, **named)
    finally:
        _set_hooks(is_on=True)


def _is_traced() -> bool:
    """A tracer must find nothing here to record."""
    return bool(torch.compiler.is_compiling() or torch.jit.is_tracing())


def _before(module: nn.Module, inputs: Any) -> None:
    if not _is_traced():
        for before, _ in _listeners:
            before(module)


def _after(module: nn.Module, *given: Any) -> None:
    if not _is_traced():
        for _, after in _listeners:
            if after:
                after(module, given[:-1])  # the last is the output
