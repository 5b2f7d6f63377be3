"""The bytes that a backend has really sent, as the kernel counts them on its TCP connections."""

import os
import socket
import struct
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from bench.harness.spec import TrainSpec
from bench.harness.workloads.plan import Step
from bench.system.collectives import all_gather_object
from bench.verify.replay.schedule import FIRST_STEPS
from bench.verify.rules.traffic import Sent

# In Linux's struct tcp_info, since 4.19: tcpi_notsent_bytes, tcpi_bytes_sent and tcpi_bytes_retrans.
_TCP_INFO = struct.Struct("=144xI52xQQ")


def sent_by_connection() -> dict[str, int]:
    """Return what each TCP socket of this process has sent, by its inode. An old kernel gives none."""
    found = {}
    for entry in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # it has been closed since, or is another kind of socket
            if not (inode := str(entry.readlink())).startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            if len(info) == _TCP_INFO.size:
                queued, sent, sent_again = _TCP_INFO.unpack(info)
                found[inode] = queued + sent - sent_again
    return found


class TrafficMeter:
    """Counts on every connection but Lockstep's own, from the first counted step to the end of the last.

    So it does not matter when in a step the backend sends, on which steps, or whether they overlap.
    """

    def __init__(self, spec: TrainSpec, own_connections: Collection[str], is_users: bool) -> None:
        """`is_users` says that nothing is known of the backend."""
        self._spec, self._own_connections = spec, own_connections
        # Our backends' first steps also set up keys and buckets, and PowerSGD does not compress them.
        self._first_step = spec.plan.first_step + (0 if is_users else FIRST_STEPS - 1)
        # A test between two steps gathers sharded weights, which is no part of either.
        self._skips_gaps = spec.sharding.shards_parameters and bool(spec.config.test_every)
        # The user's backend may close a connection in mid-run, and its count goes with it.
        self._reads_each_step = self._skips_gaps or is_users
        self._last: dict[str, int] = {}
        self._bytes = self._steps = self._passes = 0

    def before_step(self, step: Step) -> None:
        if step.index < self._first_step:
            return
        if step.index == self._first_step or self._skips_gaps:
            self._read()
        self._steps += 1
        self._passes += sum(not batch.is_filler for batch in self._spec.passes(step))

    def after_update(self) -> None:
        if self._steps and self._reads_each_step:
            self._bytes += self._read()

    def close(self) -> Sent | None:
        """Collective. Return what all ranks sent, or None if no step was counted."""
        if not self._skips_gaps:
            self._bytes += self._read()
        by_rank = all_gather_object(self._bytes if self._last else None)
        if not self._steps or None in by_rank:
            return None
        return Sent(sum(by_rank) / self._steps, self._passes / self._steps)

    def _read(self) -> int:
        """Return the bytes that were sent since the last call."""
        before, self._last = self._last, sent_by_connection()
        backends = self._last.keys() - self._own_connections
        return sum(self._last[inode] - before.get(inode, 0) for inode in backends)
