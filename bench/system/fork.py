"""Child processes that cannot outlive their parent."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable
from typing import TypeVar

from bench.errors import RunFailure

T = TypeVar("T")
_PR_SET_PDEATHSIG, _PR_SET_NAME = 1, 15


def signal_on_parent_death() -> None:
    """Have the kernel kill this process when its parent dies, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def name_process(name: str) -> None:
    """Give this process the name by which `ps` and `top` show it, until it starts another program."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def die_with_parent() -> None:
    """In a forked `multiprocessing` child."""
    signal_on_parent_death()
    parent = multiprocessing.parent_process()
    if parent and os.getppid() != parent.pid:  # too late: it has died already
        os._exit(1)


def in_child(function: Callable[[], T]) -> T:
    """Call `function` in a forked process, for work that would change this one."""
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)

    def call() -> None:
        die_with_parent()
        os.setsid()
        try:
            writer.send((function(), None))
        except Exception as error:
            writer.send((None, error))

    child = context.Process(target=call)
    child.start()
    try:
        writer.close()
        result: T
        result, error = reader.recv()
    except EOFError:
        raise RunFailure("a helper process was killed, perhaps because memory ran out") from None
    finally:
        reader.close()
        child.kill()
        child.join()
    if error:
        raise error
    return result
