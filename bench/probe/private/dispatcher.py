"""The dispatcher's table of kernels. Operations go by names such as `aten::add.Tensor`."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

_C: Any = torch._C


@cache
def operation(name: str) -> Any:
    """Return the one overload that has this name. Without a namespace it is aten's."""
    namespace, _, rest = name.rpartition("::")
    base, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace or "aten"), base), overload or "default")


def operations_with_kernel(key: str) -> list[str]:
    """Return the operations that have a kernel of their own for a dispatch key, such as `SparseCUDA`."""
    return list(_C._dispatch_get_registrations_for_dispatch_key(key))


def can_run(name: str, key: str) -> bool:
    """Return whether a kernel serves the key: its own, or one that is composed of other operations."""
    composites = ("ExplicitAutograd", "ExplicitAutogradNonFunctional", "ImplicitAutograd")
    keys = (key, *(f"Composite{kind}" for kind in composites))
    return any(_C._dispatch_has_kernel_for_dispatch_key(name, key) for key in keys)


def is_written_in_python(name: str, key: str) -> bool:
    """Return whether the kernel for a key was registered by `torch.library`, which leaves its file's name."""
    line = next(line for line in _C._dispatch_dump(name).splitlines() if line.startswith(f"{key}: "))
    return ".py:" in line or "/dev/null" in line


def composite_kernel(name: str) -> Callable[..., Any]:
    """Return the kernel that makes an operation of others, through which autograd then differentiates."""
    kernel: Callable[..., Any] = operation(name)._op_dk
    return lambda *args, **kwargs: kernel(_C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def replace_kernel(library: torch.library.Library, name: str, key: str, kernel: Callable[..., Any]) -> None:
    """Register a kernel over the one that there is. torch would warn of that once, in a script's output."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        library.impl(name, kernel, key)


def present_kernel(name: str, key: str) -> Callable[..., Any]:
    """Return the kernel that now serves a key. It can still be called after it has been replaced."""
    kernel = torch.library.get_kernel(name, key)
    keys = _C.DispatchKeySet(getattr(_C.DispatchKey, key))
    return lambda *args, **kwargs: kernel.call_boxed(keys, *args, **kwargs)


@contextmanager
def cudnn_disabled() -> Iterator[None]:
    """Keep composite kernels from choosing cuDNN. `cudnn.flags` would reset its other flags too."""
    was_enabled = _C._get_cudnn_enabled()
    _C._set_cudnn_enabled(False)
    try:
        yield
    finally:
        _C._set_cudnn_enabled(was_enabled)
