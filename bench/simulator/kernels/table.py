"""The kernels that are written in Python, for operations of which the CPU has no kernel, or another.

Each is made of other CUDA operations, which the bridge runs. Its parameters are those of the operation's
schema, with the same defaults, since torch leaves out an argument that equals its default.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from bench.probe.private import dispatcher
from bench.probe.private.tensors import plain_operations

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

library = torch.library.Library("aten", "IMPL")


def kernel(*names: str) -> Callable[[Kernel], Kernel]:
    """Return a decorator that makes a function the CUDA kernel of some of aten's operations."""

    def register(function: Kernel) -> Kernel:
        def run(*args: Any, **kwargs: Any) -> Any:
            with plain_operations():
                return function(*args, **kwargs)

        for name in names:
            dispatcher.replace_kernel(library, name, "CUDA", run)
        return function

    return register


def around_bridge(*names: str) -> Callable[[Kernel], Kernel]:
    """Do as `kernel` does, for a function that gets the bridge to the CPU's kernel as its first argument."""

    def register(function: Kernel) -> Kernel:
        for name in names:
            kernel(name)(partial(function, dispatcher.present_kernel(f"aten::{name}", "CUDA")))
        return function

    return register


def wide(tensor: Tensor) -> Tensor:
    """Return a tensor in the type in which a GPU would compute with it: float32 at least."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()
