"""Child processes that cannot outlive their parent, and the deadlines and ports by which others meet them."""

import ctypes
import multiprocessing
import multiprocessing.util
import os
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from bench.errors import RunFailure

T = TypeVar("T")
LOOPBACK = "127.0.0.1"
_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
# Whoever waits on a deadline looks at it at least this often.
LONGEST_SLEEP = 0.2


def signal_on_parent_death() -> None:
    """Have the kernel kill this process when its parent dies, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))


def name_process(name: str) -> None:
    """Give this process the name by which `ps` and `top` show it, until it starts another program."""
    ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())


def die_with_parent() -> None:
    """Tie a forked `multiprocessing` child to its parent, and exit if the parent has died already."""
    signal_on_parent_death()
    parent = multiprocessing.parent_process()
    if parent and os.getppid() != parent.pid:
        os._exit(1)


def at_exit(function: Callable[[], object]) -> None:
    """Call `function` when this process ends, the latest first, but not when a fork of it does.

    Unlike `atexit`, this also works in a process that `multiprocessing` has forked, which ends by `os._exit`.
    """
    multiprocessing.util.Finalize(None, function, exitpriority=0)


def is_ending_with_error() -> bool:
    """Return, in a function of `at_exit`, whether an exception that nobody caught is ending the process."""
    # In Python 3.11, `multiprocessing` calls such functions while the exception is still on its way.
    error = sys.exception() or getattr(sys, "last_value", None)
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return error is not None


def in_child(function: Callable[[], T]) -> T:
    """Call `function` in a forked process, so that it cannot change this one. Return or raise as it did."""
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


class Deadline:
    """A timeout that leaves out the time in which this process was suspended, by Ctrl-Z, Slurm or its VM.

    No signal tells of a frozen cgroup, so a suspension is known by the gap that it leaves between two looks.
    A caller that must block for longer than `LONGEST_SLEEP` passes its own `longest_gap`.
    """

    def __init__(self, seconds: float, longest_gap: float = 1.25 * LONGEST_SLEEP) -> None:
        self._left = seconds
        self._longest_gap = longest_gap
        self._polled_at = time.monotonic()

    def seconds_left(self) -> float:
        now = time.monotonic()
        self._left -= min(now - self._polled_at, self._longest_gap)
        self._polled_at = now
        return max(0.0, self._left)

    def has_passed(self) -> bool:
        return not self.seconds_left()


@contextmanager
def reserved_port(address: str) -> Iterator[int]:
    """Hold a free TCP port without listening on it: BytePS's scheduler may bind it, but no other run."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        yield holder.getsockname()[1]
