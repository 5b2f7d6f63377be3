"""Process groups, and the bookkeeping that a run's processes do on a gloo group which no backend uses.

Every process of the group must call each of these collectives. Unlike torch's collectives on objects, they
send MessagePack and plain tensors, so nothing that arrives is unpickled.
"""

import ctypes
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import Any, cast

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

from bench.probe.private.distributed import EXTENSION_PATH
from bench.system.tensors import as_bytes

# The launcher ends a run that makes no progress, and says why. A collective's own limit would be in its way.
COLLECTIVE_TIMEOUT = timedelta(days=20)
OWN_GROUP = "lockstep"  # describes each group that `new_group` makes, so that it can be told from a script's
_FIRST_BYTES = 8192
# None is torch's default group, which is ours unless the user's code exchanges on it.
_group: ContextVar[dist.ProcessGroup | None] = ContextVar("group", default=None)


def new_group(
    transport: str, ranks: Sequence[int] | None = None, timeout: timedelta = COLLECTIVE_TIMEOUT
) -> dist.ProcessGroup:
    """Connect these ranks, or all, anew, so that the verifier's evidence travels apart from gradients."""
    group = dist.new_group(list(ranks) if ranks else None, timeout, transport, group_desc=OWN_GROUP)
    calm_event_threads()
    return cast(dist.ProcessGroup, group)


def calm_event_threads() -> None:
    """Keep gloo's event threads from preempting others when they wake.

    Such a thread spins while a sender holds its lock. On a busy core it would push that very sender
    aside and spin away its whole time slice, which adds milliseconds to a small all-reduce at random.
    """
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            if (task / "comm").read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(task.name), os.SCHED_BATCH, os.sched_param(0))


def finalize_mpi() -> None:
    """Shut MPI down. torch does so only at a normal exit, which a worker skips, and mpirun then fails."""
    dist.destroy_process_group()
    library = _mpi_library()
    is_initialized = ctypes.c_int()
    library.MPI_Initialized(ctypes.byref(is_initialized))
    if is_initialized:
        library.MPI_Finalize()


def _mpi_library() -> ctypes.CDLL:
    """Open torch's extension, through which names are found in the very MPI that it was built with."""
    return ctypes.CDLL(EXTENSION_PATH)


@contextmanager
def using_group(group: dist.ProcessGroup | None) -> Iterator[None]:
    """Send the collectives below over `group` within the block."""
    token = _group.set(group)
    try:
        yield
    finally:
        _group.reset(token)


def barrier() -> None:
    dist.barrier(_group.get())


def all_reduce(tensor: Tensor) -> Tensor:
    dist.all_reduce(tensor, group=_group.get())
    return tensor


def broadcast_from_rank0(tensor: Tensor) -> Tensor:
    dist.broadcast(tensor, src=0, group=_group.get())
    return tensor


def gather(tensor: Tensor) -> list[Tensor]:
    """Return every process's tensor on rank 0, and an empty list on the others."""
    tensors = [] if dist.get_rank() else [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.gather(tensor, tensors or None, dst=0, group=_group.get())
    return tensors


def all_gather(row: Tensor) -> Tensor:
    """Return every process's vector, as the rows of a matrix."""
    rows = row.new_empty(dist.get_world_size(), len(row))
    dist.all_gather(list(rows), row, group=_group.get())
    return rows


def all_to_all(rows: Tensor) -> Tensor:
    """Send row r to process r, and return what each process sent to this one."""
    received = torch.empty_like(rows)
    dist.all_to_all_single(received, rows, group=_group.get())
    return received


def send_count(count: int, rank: int) -> None:
    dist.send(torch.tensor([count]), rank, _group.get())


def receive_count(rank: int) -> int:
    count = torch.tensor([0])
    dist.recv(count, rank, _group.get())
    return int(count)


def shared_counts(own: Mapping[int, int], length: int) -> list[int]:
    """Return the whole of a list, of which each process gives the places that it knows."""
    return all_reduce(torch.tensor([own.get(place, 0) for place in range(length)])).tolist()


def gathered(shard: Tensor, span: range, shape: Sequence[int], ranks: int) -> Tensor:
    """Return on the host the whole tensor, of which each of the first `ranks` ranks holds a span."""
    whole = torch.zeros(list(shape), dtype=shard.dtype)
    if span and dist.get_rank() < ranks:
        whole.view(-1)[span.start : span.stop] = shard.detach().reshape(-1)
    all_reduce(as_bytes(whole))  # This only ever adds zeros, and so keeps every bit.
    return whole


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=lambda numpy_scalar: numpy_scalar.item())


def all_gather_object(value: object, kind: Any = Any) -> list[Any]:
    """Return every process's value, decoded as the type `kind`."""
    encoded = encode(value)
    # Most values fit in the first message, with their length.
    heads = _all_gather_bytes(len(encoded).to_bytes(8) + encoded[:_FIRST_BYTES].ljust(_FIRST_BYTES))
    sizes = [int.from_bytes(head[:8]) for head in heads]
    bodies = [head[8:] for head in heads]
    if max(sizes) > _FIRST_BYTES:
        tails = _all_gather_bytes(encoded[_FIRST_BYTES:].ljust(max(sizes) - _FIRST_BYTES))
        bodies = [body + tail for body, tail in zip(bodies, tails, strict=True)]
    return [msgspec.msgpack.decode(body[:size], type=kind) for body, size in zip(bodies, sizes, strict=True)]


def _all_gather_bytes(content: bytes) -> list[bytes]:
    rows = all_gather(torch.frombuffer(bytearray(content), dtype=torch.uint8))
    return [row.tobytes() for row in rows.numpy()]


def broadcast_bytes(content: bytes) -> bytes:
    """Return rank 0's bytes on every process."""
    size = int(broadcast_from_rank0(torch.tensor([len(content)])))
    buffer = bytearray(size if dist.get_rank() else content)
    broadcast_from_rank0(torch.frombuffer(buffer, dtype=torch.uint8))
    return bytes(buffer)
