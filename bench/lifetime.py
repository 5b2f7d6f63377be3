"""Tie a process to the one that started it."""

import ctypes
import multiprocessing
import os
import signal

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """In a `multiprocessing` child: have the kernel kill it when its parent dies, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    parent = multiprocessing.parent_process()
    if parent and os.getppid() != parent.pid:  # too late: it has died already
        os._exit(1)
