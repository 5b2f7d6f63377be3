"""Each rank keeps its position in a file, so that the launcher can say where they are if they hang or die."""

import faulthandler
import itertools
import json
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from bench.probe.frames import script_line
from bench.probe.mailbox import POSITION, STACK, Mailbox, wait_until
from bench.system.patching import around

DUMP_STACK = signal.SIGRTMIN + 7  # scripts have their own uses for SIGUSR1 and SIGUSR2
COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather", "scatter"),
    *("reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single", "send", "recv"),
    *("barrier", "monitored_barrier", "all_gather_object", "gather_object", "broadcast_object_list"),
    *("all_gather_single", "reduce_scatter_single", "new_group"),
)
_BYTES = 512


class Position(NamedTuple):
    """Where a rank last was."""

    pid: int
    world_size: int
    step: int
    operation: str
    line: str  # of the script
    is_inside: bool  # and so it may be waiting for the others
    serial: int  # so that coming back to one place counts as progress


class Positions:
    """Writes this rank's position as it enters and leaves each operation in which it may wait."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.updates = 0
        self._mailbox = mailbox
        self._serials = itertools.count()
        self._operations: list[str] = []
        self._descriptor = self._pid = self._world_size = 0

    def track_collectives(self) -> None:
        """Make each of torch's collectives an operation, for the rest of the process's life."""

        def collective(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # The threads of `bench.parallelize` wait beside the script, which is then somewhere else.
            if threading.current_thread().name.startswith("lockstep"):
                return original(*args, **kwargs)
            if self._operations and self._operations[-1] in COLLECTIVES:  # which is made of others
                return original(*args, **kwargs)
            with self.inside(name):
                return original(*args, **kwargs)

        for name in filter(partial(hasattr, dist), COLLECTIVES):
            around(distributed_c10d, name, dist)(partial(collective, name))
        around(dist.Work, "wait")(partial(collective, "the wait for a collective"))

    def open(self, rank: int, world_size: int) -> None:
        """Begin to write, in this process alone. From now on `DUMP_STACK` makes it write its stack too."""

        def create(kind: str) -> int:
            return os.open(self._mailbox.folder / f"{kind}.{rank}", os.O_WRONLY | os.O_CREAT)

        self._pid = os.getpid()
        self._world_size = world_size
        self._descriptor = create(POSITION)
        faulthandler.register(DUMP_STACK, create(STACK), all_threads=False)

    @contextmanager
    def inside(self, operation: str, uses_gpu: bool = True) -> Iterator[None]:
        """Mark a block as an operation. After an error, the position stays inside it."""
        if not self._operations and operation in COLLECTIVES:  # what the GPU still computes is no part of it
            self._wait_for_gpu()
        self._operations.append(operation)
        self._write(operation, is_inside=True)
        try:
            yield
            if len(self._operations) == 1 and uses_gpu:
                self._wait_for_gpu()
        finally:
            self._operations.pop()
        self._write(self._operations[-1] if self._operations else operation, bool(self._operations))

    def _wait_for_gpu(self) -> None:
        """Wait here, since NCCL's calls return once they are queued, and a rank would hang somewhere later.

        Only the current stream is awaited, which leaves an asynchronous collective to its own `wait`. It is
        polled, because CUDA's own wait spins, and the launcher would take that for work.
        """
        is_in_use = self._pid == os.getpid() and torch.cuda.is_initialized()
        if is_in_use and not torch.cuda.is_current_stream_capturing():
            wait_until(torch.cuda.current_stream().query)

    def _write(self, operation: str, is_inside: bool) -> None:
        if self._pid == os.getpid():
            place = self.updates, operation, script_line(), is_inside, next(self._serials)
            text = json.dumps(Position(self._pid, self._world_size, *place))
            os.pwrite(self._descriptor, text.encode().ljust(_BYTES), 0)


def read_position(mailbox: Mailbox, rank: int) -> Position | None:
    """Return a rank's position, or None if it has not begun to join its process group, or is just writing."""
    with suppress(OSError, ValueError, TypeError):
        return Position(*json.loads((mailbox.folder / f"{POSITION}.{rank}").read_bytes()))
    return None
