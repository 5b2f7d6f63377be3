"""The backends' own groups of ranks."""

import ctypes
import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist

# The launcher ends a run that makes no progress, and says why. A collective's own limit would be in its way.
COLLECTIVE_TIMEOUT = timedelta(days=20)


def new_group(transport: str, ranks: Sequence[int] | None = None) -> dist.ProcessGroup:
    """These ranks or all, on new connections: the verifier's evidence must not travel with what it checks."""
    group = cast(
        dist.ProcessGroup, dist.new_group(list(ranks) if ranks else None, COLLECTIVE_TIMEOUT, transport)
    )
    calm_event_threads()
    return group


def finalize_mpi() -> None:
    """torch would do so as the process exits, but a worker skips that, and mpirun then fails the job."""
    dist.destroy_process_group()
    library, is_initialized = _mpi_library(), ctypes.c_int()
    library.MPI_Initialized(ctypes.byref(is_initialized))
    if is_initialized:
        library.MPI_Finalize()


def _mpi_library() -> ctypes.CDLL:
    """A name is also looked up in what a library links, and so in the very MPI that torch was built with."""
    return ctypes.CDLL(torch._C.__file__)


def calm_event_threads() -> None:
    """Keep gloo's event threads from preempting others when they wake.

    Such a thread spins while a sender holds its lock. On a busy core it would push that very sender
    aside and spin away its whole time slice, which adds milliseconds to a small all-reduce at random.
    """
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (task / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))
