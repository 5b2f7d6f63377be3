"""The compiler's and the exporter's entry points and settings. Importing those is slow, so it is put off."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch.nn.parallel import DistributedDataParallel

P = ParamSpec("P")
T = TypeVar("T")

# Dynamo calls it with a callback on the way into compiled code, and with None on the way out.
SWITCH_COMPILER = ("torch._dynamo.eval_frame", "_maybe_set_eval_frame")
EXPORT = ("torch.export._trace", "_export")


def uncompiled(function: Callable[P, T]) -> Callable[P, T]:
    """Do as `torch.compiler.disable` does, but import the compiler only at the first call."""
    return torch._disable_dynamo(function)


def never_compile(hook: Callable[..., Any]) -> None:
    """Keep the compiler out of a function's code and of all that it calls, at no cost to each call.

    It holds only where C++ or uncompiled code calls it, as autograd calls a hook.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))


def uncompiled_itself(function: Callable[P, T]) -> Callable[P, T]:
    """Keep the compiler out of a function's own lines, but not out of what it calls."""
    return torch._disable_dynamo(function, recursive=False)


def cutting_graphs(wrapper: DistributedDataParallel) -> AbstractContextManager[None]:
    """Return a context in which graphs are cut at the wrapper's `bucket_bytes_cap` as they are compiled."""
    return cast(AbstractContextManager[None], wrapper._inside_ddp_forward())


def set_up_reproducibly(most_compilations: int) -> None:
    """Make compiled code give the same bits under every backend, and compile on one thread."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    dynamo.recompile_limit = most_compilations
    dynamo.optimize_ddp = False  # Cutting the graph at DDP's buckets would change the bits.
    inductor.fallback_random = True  # Dropout must draw the masks that it draws in eager mode.
    inductor.compile_threads = 1


def frames_compiled() -> int:
    """Return the number of times that this process has handed a function to the compiler."""
    from torch._dynamo.utils import counters

    return counters["frames"]["total"]


def has_compiled() -> bool:
    """Return whether the process may hold compiled code, whole graphs included."""
    converter = sys.modules.get("torch._dynamo.convert_frame")
    return converter is not None and converter.FRAME_COUNTER > 0


@contextmanager
def as_if_not_compiling() -> Iterator[None]:
    """Hide that another thread is in the compiler or the exporter. Optimizers would then round otherwise."""
    before = torch.compiler._is_compiling_flag
    torch.compiler._is_compiling_flag = False
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def before_compiling(callback: Callable[[Any], None]) -> None:
    """Have the compiler call this before it looks at a function, until `torch.compiler.reset` is called."""
    from torch._dynamo.callback import callback_handler

    if callback not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(callback)
