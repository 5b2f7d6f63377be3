"""Holds the bytes that a backend sends, as the kernel counts them, against what its algorithm needs."""

import math
import os
import socket
import struct
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from bench.harness.spec import TrainSpec
from bench.harness.workloads.plan import Step
from bench.parallel.engine import Engine
from bench.system.collectives import all_gather_object
from bench.system.tensors import named_trainable, row_numbers
from bench.system.tensors.buffers import buffer_bytes
from bench.verify.bounds import Reduction

# In Linux's struct tcp_info, since 4.19: tcpi_notsent_bytes, tcpi_bytes_sent and tcpi_bytes_retrans.
_TCP_INFO = struct.Struct("=144xI52xQQ")
# A generous allowance for the headers that a ring sends with one tensor, for each pair of ranks.
_HEADER_BYTES = 600
_SPARSE_MESSAGES = 3  # of a sparse gradient: its size, its indices and its values
# Our backends' first steps also set up keys and buckets, and PowerSGD does not compress them.
_STEPS_OF_SETTING_UP = 2


def sent_by_connection() -> dict[str, int]:
    """Return what each TCP socket of this process has sent, by its inode. An old kernel gives none."""
    found = {}
    for entry in list(Path("/proc/self/fd").iterdir()):
        with suppress(OSError):  # it has been closed since, or is another kind of socket
            inode = str(entry.readlink())
            if not inode.startswith("socket:"):
                continue
            with socket.socket(fileno=os.dup(int(entry.name))) as connection:
                info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
            if len(info) == _TCP_INFO.size:
                queued, sent, sent_again = _TCP_INFO.unpack(info)
                found[inode] = queued + sent - sent_again
    return found


class _SparseMessages:
    """Counts the bytes of this process's sparse gradients, with each row once in a step, and its index."""

    def __init__(self) -> None:
        self._rows: dict[str, list[Tensor]] = {}  # that each pass of the step has touched
        self._row_bytes: dict[str, int] = {}
        self._bytes = self._steps = 0

    @property
    def mean_bytes(self) -> float:
        return self._bytes / max(1, self._steps)

    def begin_step(self, afresh: bool) -> None:
        self._rows = {}
        if afresh:
            self._bytes = self._steps = 0

    def see(self, name: str, gradient: Tensor) -> None:
        if gradient.is_sparse:
            axes = gradient.sparse_dim()
            self._row_bytes[name] = 8 * axes + math.prod(gradient.shape[axes:]) * gradient.itemsize
            self._rows.setdefault(name, []).append(row_numbers(gradient).clone())

    def end_step(self) -> None:
        self._steps += 1
        for name, rows in self._rows.items():
            self._bytes += len(torch.cat(rows).unique()) * self._row_bytes[name]


class TrafficMeter:
    """Counts on every connection but Lockstep's own, from the first counted step to the end of the last.

    So it does not matter when in a step the backend sends, on which steps, or whether they overlap.
    """

    def __init__(
        self, spec: TrainSpec, model: nn.Module, own_connections: Collection[str], is_uneven: bool
    ) -> None:
        """`is_uneven` says that the backend may send in any step, or only in some, as the user's may."""
        self._spec = spec
        sparse = spec.workload.architecture.sparse
        self._sizes = [p.numel() for name, p in named_trainable(model).items() if name not in sparse]
        self._sizes += [0] * _SPARSE_MESSAGES * len(sparse)  # for their headers; their rows are counted apart
        self._rows = _SparseMessages()
        self._buffers = buffer_bytes(model)
        # A pass gathers all weights forward, and the blocks' again backward.
        gathering = (model, *map(model.get_submodule, spec.workload.blocks(model)))
        self._gathered = sum(parameter.nbytes for module in gathering for parameter in module.parameters())
        self._own_connections = own_connections
        self._first_step = spec.plan.first_step + (0 if is_uneven else _STEPS_OF_SETTING_UP)
        # A test between two steps gathers sharded weights, which is no part of either.
        self._skips_gaps = spec.sharding.shards_parameters and bool(spec.config.test_every)
        # The user's backend may close a connection in mid-run, and its count goes with it.
        self._reads_each_step = self._skips_gaps or is_uneven
        self._last: dict[str, int] = {}
        self._bytes = self._steps = self._passes = 0
        self._set_up_with = 0  # the bytes of the steps before the first that is counted
        self.before_resume: int | None = 0  # by all ranks

    def setup(self, engine: Engine) -> None:
        for name in self._spec.workload.architecture.sparse:
            engine.register_gradient_hook(name, partial(self._rows.see, name))

    def before_step(self, step: Step) -> None:
        self._rows.begin_step(afresh=step.index == self._first_step)
        if step.index == self._spec.plan.first_step or self._skips_gaps:
            self._read()
        if step.index == self._first_step:
            self._set_up_with, self._bytes = self._bytes + self._read(), 0
        if step.index < self._first_step:
            return
        self._steps += 1
        self._passes += sum(not batch.is_filler for batch in self._spec.passes(step))

    def after_update(self) -> None:
        self._rows.end_step()
        if self._reads_each_step:
            self._bytes += self._read()

    def so_far(self, reduction: Reduction) -> int | None:
        """Return all that the ranks have sent since the run's first step, if known. All ranks call it."""
        if not self._skips_gaps:
            self._bytes += self._read()
        by_rank = all_gather_object(self._set_up_with + self._bytes if self._last else None)
        if not reduction.over_tcp or None in by_rank or self.before_resume is None:
            return None
        return int(self.before_resume + sum(by_rank))

    def close(self, reduction: Reduction) -> tuple[float | None, float, list[str]]:
        """Return the bytes that a step sent, if known, those that it needed, and notes. All ranks call it."""
        if not self._skips_gaps:
            self._bytes += self._read()
        by_rank = all_gather_object(self._bytes if self._last else None)
        of_rows = sum(all_gather_object(self._rows.mean_bytes)) * (
            len(by_rank) - 1
        )  # each goes to all others
        if not (reduction.over_tcp and self._steps) or None in by_rank:
            passes = len(self._spec.passes(self._spec.plan.step(0)))
            return None, needed_bytes(reduction, self._sizes, passes, self._gathered) + of_rows, []
        sent = sum(by_rank) / self._steps
        needed = needed_bytes(reduction, self._sizes, self._passes / self._steps, self._gathered) + of_rows
        return sent, needed, notes_on_excess(reduction, self._sizes, sent, needed, self._buffers)

    def _read(self) -> int:
        """Return the bytes that were sent since the last call."""
        before, self._last = self._last, sent_by_connection()
        backends = self._last.keys() - self._own_connections
        return sum(self._last[inode] - before.get(inode, 0) for inode in backends)


def needed_bytes(reduction: Reduction, sizes: Sequence[int], passes: float, gathered: int = 0) -> float:
    """Return what all ranks together must send in a step, without compression.

    Each rank makes so many `passes`. Where the weights are sharded, a pass needs `gathered` bytes of them.
    """
    sharding, gradient = reduction.sharding, sum(sizes) * reduction.dtype.itemsize
    if not sharding.scatters:
        return (reduction.traffic + (reduction.ranks - 1 if sharding.stage else 0)) * gradient
    groups = reduction.ranks // sharding.ranks
    # A reduce-scatter, or an all-gather, sends each byte to all of a group's ranks but one.
    spread = groups * (sharding.ranks - 1)
    reduced = (spread + 2 * (groups - 1)) * gradient * (passes if sharding.each_pass else 1)
    return reduced + spread * (gathered * passes if sharding.shards_parameters else gradient)


def notes_on_excess(
    reduction: Reduction, sizes: Sequence[int], sent: float, needed: float, buffers: int
) -> list[str]:
    """Return a note if the ranks sent much more than they need. Rank 0 may broadcast `buffers` bytes too."""
    if reduction.exact:  # it exchanges float64
        needed += reduction.traffic * sum(sizes) * (8 - reduction.dtype.itemsize)
    if not needed:
        return []
    exchanged = sent - buffers * (reduction.ranks - 1)
    headers = _HEADER_BYTES * len(sizes) * reduction.ranks * (reduction.ranks - 1)
    seen = f"The ranks sent {sent / needed:.1f} times the bytes that"
    if reduction.sharding.scatters and exchanged > 1.1 * needed:
        reason = "here a reduce-scatter is made of all-reduces. Over NCCL it may send less, and so be faster."
        return [f"{seen} sharding needs: {reason}"]
    if exchanged - headers > 1.5 * needed:
        reason = "The gradients are probably averaged twice, which is harmless but slow."
        if reduction.may_drift or reduction.largest_share:
            reason = "So this method saves nothing here."
        if reduction.negotiates:
            reason = "That includes the messages by which they agree, in every cycle, on what is ready."
        return [f"{seen} one exchange needs. {reason}"]
    return []
