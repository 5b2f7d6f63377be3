"""Tells of each call of a module, through hooks for all modules: one on a model would be pickled with it.

`torch.compile` guards on the hooks' keys. A new key for each checked step would make it compile again, and at
last give up. So all listeners share one pair of hooks, under one key.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules import module as torch_module

_KEY = -1  # torch counts its own from 0

# The second takes the call's arguments too.
_listeners: list[tuple[Callable[[nn.Module], None], Callable[[nn.Module, Any], None] | None]] = []


@contextmanager
def listening_to_calls(
    before: Callable[[nn.Module], None], after: Callable[[nn.Module, Any], None] | None = None
) -> Iterator[None]:
    """One that another adds just before a call hears of that call too."""
    _listeners.append((before, after))
    torch_module._global_forward_pre_hooks[_KEY] = _before
    torch_module._global_forward_hooks[_KEY] = _after
    torch_module._global_forward_hooks_with_kwargs[_KEY] = True
    try:
        yield
    finally:
        _listeners.remove((before, after))
        if not _listeners:
            del torch_module._global_forward_pre_hooks[_KEY]
            del torch_module._global_forward_hooks[_KEY]
            del torch_module._global_forward_hooks_with_kwargs[_KEY]


def _is_traced() -> bool:
    """A compiler or a tracer must find nothing here to record."""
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
