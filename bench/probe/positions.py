"""Each rank keeps its position in a file, so that the launcher can say where they are if they hang or die."""

import faulthandler
import itertools
import json
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from bench import simulator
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
_SECONDS_TO_HOLD_THE_HOST = 0.5


class Waiter(StrEnum):
    """What waits in a collective, where that decides whether real GPUs would get out of a deadlock."""

    UNKNOWN = ""
    HOST = "host"  # as over gloo
    # The call has returned, and is still queued on simulated GPUs. The next kernel holds the host there.
    SIMULATED_STREAM = "stream"
    SIMULATED_SIDE_STREAM = "side stream"


class Position(NamedTuple):
    """Where a rank last was."""

    pid: int
    world_size: int
    step: int
    operation: str
    line: str  # of the script
    is_inside: bool  # and so it may be waiting for the others
    serial: int  # so that coming back to one place counts as progress
    waiter: str = Waiter.UNKNOWN


class Positions:
    """Writes this rank's position as it enters and leaves each operation in which it may wait."""

    def __init__(self, mailbox: Mailbox) -> None:
        self.updates = 0
        self._mailbox = mailbox
        self._serials = itertools.count()
        self._operations: list[str] = []
        self._descriptor = self._pid = self._world_size = 0
        self._lock = threading.RLock()  # a signal handler may call a collective
        self._latest: Position | None = None
        self._is_queued = False  # an operation that the script has left still waits on the GPU

    def track_collectives(self) -> None:
        """Make each of torch's collectives an operation, for the rest of the process's life."""

        def collective(name: str, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            # The threads of `bench.parallelize` wait beside the script, which is then somewhere else.
            if threading.current_thread().name.startswith("lockstep"):
                return original(*args, **kwargs)
            if self._operations and self._operations[-1] in COLLECTIVES:  # which is made of others
                return original(*args, **kwargs)
            is_on_host = name != "new_group" and _is_over_gloo([*args, *kwargs.values()])
            with self.inside(name, waiter=Waiter.HOST if is_on_host else Waiter.UNKNOWN):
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
    def inside(
        self, operation: str, uses_gpu: bool = True, waiter: Waiter = Waiter.UNKNOWN
    ) -> Iterator[None]:
        """Mark a block as an operation. After an error, the position stays inside it."""
        # What the GPU still computes is no part of a collective. It is polled, because CUDA's own wait spins,
        # and the launcher would take that for work.
        if not self._operations and operation in COLLECTIVES and self._can_await_gpu():
            wait_until(torch.cuda.current_stream().query)
        self._operations.append(operation)
        self._write(operation, True, waiter)
        try:
            yield
            if len(self._operations) == 1 and uses_gpu and self._can_await_gpu():
                self._stay_until_gpu_is_done(operation)
        finally:
            self._operations.pop()
        self._write(self._operations[-1] if self._operations else operation, bool(self._operations))

    def after_update(self) -> None:
        """Count an update, in a rank whose collectives are not tracked."""
        self.updates += 1
        if self._pid == os.getpid():
            self._latest = Position(
                self._pid, self._world_size, self.updates, "", "an unknown line", False, 0
            )
            self._publish()

    def _can_await_gpu(self) -> bool:
        is_in_use = self._pid == os.getpid() and torch.cuda.is_initialized()
        return is_in_use and not self._is_queued and not torch.cuda.is_current_stream_capturing()

    def _stay_until_gpu_is_done(self, operation: str) -> None:
        """Keep the position inside an operation, since NCCL's calls return as soon as they are queued.

        The script is held only for a moment, for its peers may be waiting for what it does next. After that a
        thread waits in its place. Only the current stream counts, which leaves an asynchronous collective to
        its own `wait`.
        """
        stream = torch.cuda.current_stream()
        deadline = time.monotonic() + _SECONDS_TO_HOLD_THE_HOST
        wait_until(lambda: stream.query() or time.monotonic() > deadline)
        if stream.query():
            return
        if simulator.is_on():
            is_default = stream == torch.cuda.default_stream()
            self._write(
                operation, True, Waiter.SIMULATED_STREAM if is_default else Waiter.SIMULATED_SIDE_STREAM
            )
        self._is_queued = True
        threading.Thread(target=self._catch_up, args=[stream, stream.record_event()], daemon=True).start()

    def _catch_up(self, stream: torch.cuda.Stream, done: torch.cuda.Event) -> None:
        """Write where the script has got to, once the GPU has passed an event without an error."""
        with suppress(RuntimeError), torch.cuda.device(stream.device):
            wait_until(done.query)
            stream.query()  # raises what an event's query does not
            with self._lock:
                self._is_queued = False
                self._publish()

    def _write(self, operation: str, is_inside: bool, waiter: Waiter = Waiter.UNKNOWN) -> None:
        if self._pid == os.getpid():
            place = self.updates, operation, script_line(), is_inside, next(self._serials), waiter
            with self._lock:
                self._latest = Position(self._pid, self._world_size, *place)
                if not self._is_queued:
                    self._publish()

    def _publish(self) -> None:
        os.pwrite(self._descriptor, json.dumps(self._latest).encode().ljust(_BYTES), 0)


def _is_over_gloo(arguments: list[Any]) -> bool:
    """Return whether a collective with these arguments goes through gloo, and so holds the host."""
    if any(isinstance(argument, torch.Tensor) and argument.is_cpu for argument in arguments):
        return True
    groups = [argument for argument in arguments if isinstance(argument, dist.ProcessGroup)]
    with suppress(ValueError):  # The collective itself will say what is wrong with its group.
        return dist.get_backend(*groups[:1]) == "gloo"
    return False


def read_position(mailbox: Mailbox, rank: int) -> Position | None:
    """Return a rank's position, or None if it has not begun to join its process group, or is just writing."""
    with suppress(OSError, ValueError, TypeError):
        return Position(*json.loads((mailbox.folder / f"{POSITION}.{rank}").read_bytes()))
    return None
