"""Each rank keeps its position in a file, so that the launcher can say where they are if they hang or die."""

import faulthandler
import itertools
import json
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from bench.system.patching import around
from bench.verify.twin.frames import script_line
from bench.verify.twin.mailbox import POSITION, STACK, Mailbox, wait_until
from bench.verify.twin.messages import FOR_TWIN, Position

DUMP_STACK = signal.SIGRTMIN + 7  # scripts have their own uses for SIGUSR1 and SIGUSR2
_BYTES = 512
COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "all_gather", "all_gather_into_tensor", "gather", "scatter"),
    *("reduce_scatter", "reduce_scatter_tensor", "all_to_all", "all_to_all_single", "send", "recv"),
    *("barrier", "monitored_barrier", "all_gather_object", "gather_object", "broadcast_object_list"),
    *("all_gather_single", "reduce_scatter_single", "new_group"),
)


class Positions:
    def __init__(self, mailbox: Mailbox) -> None:
        self.updates = 0
        self._mailbox = mailbox
        self._serials = itertools.count()
        self._operations: list[str] = []
        self._descriptor = self._pid = self._world_size = 0

    def track_collectives(self) -> None:
        def collective(name: str, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
            if self._operations and self._operations[-1] in COLLECTIVES:  # which is made of others
                return original(*arguments, **named)
            with self.inside(name):
                return original(*arguments, **named)

        for name in filter(partial(hasattr, dist), COLLECTIVES):
            around(distributed_c10d, name, dist)(partial(collective, name))
        around(dist.Work, "wait")(partial(collective, "the wait for a collective"))

    def open(self, rank: int, world_size: int) -> None:
        def create(kind: str) -> int:
            return os.open(self._mailbox.folder / f"{kind}.{rank}", os.O_WRONLY | os.O_CREAT)

        self._pid, self._world_size, self._descriptor = os.getpid(), world_size, create(POSITION)
        faulthandler.register(DUMP_STACK, create(STACK), all_threads=False)

    @contextmanager
    def inside(self, operation: str) -> Iterator[None]:
        """After an error, the position stays."""
        if not self._operations and operation in COLLECTIVES:  # what the GPU still computes is no part of it
            self._wait_for_gpu()
        self._operations.append(operation)
        self._write(operation, is_inside=True)
        try:
            yield
            if len(self._operations) == 1 and operation != FOR_TWIN:
                self._wait_for_gpu()
        finally:
            self._operations.pop()
        self._write(self._operations[-1] if self._operations else operation, bool(self._operations))

    def _wait_for_gpu(self) -> None:
        """NCCL's calls return once they are queued, so a rank would hang later, in no collective at all.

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
    """None before the rank has begun to join its process group, or if it is just writing."""
    with suppress(OSError, ValueError, TypeError):
        return Position(*json.loads((mailbox.folder / f"{POSITION}.{rank}").read_bytes()))
    return None
