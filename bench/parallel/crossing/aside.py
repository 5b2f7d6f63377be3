"""A thread on which late work is done, while the thread that needs its result waits.

A late update must run as it would have between two steps. But the reader who sets it off may be under
autocast, `inference_mode`, `torch.func`, a tracer or any other mode. torch keeps all of those for each
thread, so another thread is free of them. Having only one also keeps two readers from updating at once.
"""

import contextvars
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, partial
from queue import SimpleQueue

import torch

from bench.probe.private.compiler import as_if_not_compiling
from bench.probe.private.tensors import without_subclasses

_NAME = "lockstep-updates"
_Task = tuple[Callable[[], None], Future[None]]


def is_aside() -> bool:
    """Return whether this is that thread, for which no guard stops."""
    return threading.current_thread().name == _NAME


def run_aside(work: Callable[[], object], stream: torch.cuda.Stream | None = None) -> None:
    """Do the work there, and return or raise as it does. On a GPU, the caller's stream waits for `stream`."""

    def plainly() -> None:
        if stream:  # For good: to go back to this thread's first GPU would take memory there.
            torch.cuda.set_stream(stream)
        with without_subclasses(), as_if_not_compiling():
            work()

    if is_aside():
        plainly()
        return
    done: Future[None] = Future()
    _tasks(os.getpid()).put((partial(contextvars.copy_context().run, plainly), done))
    done.result()
    if stream and torch.cuda.current_stream(stream.device) != stream:
        torch.cuda.current_stream(stream.device).wait_stream(stream)


@cache
def _tasks(process: int) -> SimpleQueue[_Task]:
    """Start this process's thread. An executor would not do, since it refuses work from `atexit`."""
    tasks: SimpleQueue[_Task] = SimpleQueue()

    def serve() -> None:
        while True:
            _carry_out(*tasks.get())

    threading.Thread(target=serve, name=_NAME, daemon=True).start()
    return tasks


def _carry_out(work: Callable[[], None], done: Future[None]) -> None:
    try:
        work()
    except BaseException as error:
        done.set_exception(error)
    else:
        done.set_result(None)
