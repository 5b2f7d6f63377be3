"""Bookkeeping between a run's processes, on a gloo group that no backend uses.

It is MessagePack and plain tensors: nothing that arrives is unpickled.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import msgspec
import torch
import torch.distributed as dist
from torch import Tensor

_FIRST_BYTES = 8192
# None is torch's default group, which is ours unless the user's code exchanges on it.
_group: ContextVar[dist.ProcessGroup | None] = ContextVar("group", default=None)


@contextmanager
def using_group(group: dist.ProcessGroup | None) -> Iterator[None]:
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


def shared_counts(own: Mapping[int, int], length: int) -> list[int]:
    """A list of which each process knows some places."""
    return all_reduce(torch.tensor([own.get(place, 0) for place in range(length)])).tolist()


def broadcast_from_rank0(tensor: Tensor) -> Tensor:
    dist.broadcast(tensor, src=0, group=_group.get())
    return tensor


def send_count(count: int, rank: int) -> None:
    dist.send(torch.tensor([count]), rank, _group.get())


def receive_count(rank: int) -> int:
    dist.recv(count := torch.tensor([0]), rank, _group.get())
    return int(count)


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=lambda numpy_scalar: numpy_scalar.item())


def all_gather_object(value: object, kind: Any = Any) -> list[Any]:
    """Every process's value, on every process, decoded as that type."""
    encoded = encode(value)
    # Most values fit in the first message, with their length.
    head = len(encoded).to_bytes(8) + encoded[:_FIRST_BYTES].ljust(_FIRST_BYTES)
    heads = _gather_bytes(head)
    sizes, bodies = [int.from_bytes(head[:8]) for head in heads], [head[8:] for head in heads]
    if (rest := max(sizes) - _FIRST_BYTES) > 0:
        bodies = list(map(bytes.__add__, bodies, _gather_bytes(encoded[_FIRST_BYTES:].ljust(rest))))
    return [msgspec.msgpack.decode(body[:size], type=kind) for body, size in zip(bodies, sizes, strict=True)]


def _gather_bytes(content: bytes) -> list[bytes]:
    return [
        row.tobytes() for row in all_gather(torch.frombuffer(bytearray(content), dtype=torch.uint8)).numpy()
    ]


def broadcast_bytes(content: bytes) -> bytes:
    """The first process's, on every process."""
    size = int(broadcast_from_rank0(torch.tensor([len(content)])))
    buffer = bytearray(size if dist.get_rank() else content)
    broadcast_from_rank0(torch.frombuffer(buffer, dtype=torch.uint8))
    return bytes(buffer)


def gather(tensor: Tensor) -> list[Tensor]:
    """Every process's tensor, on the first process. The others get an empty list."""
    tensors = [] if dist.get_rank() else [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.gather(tensor, tensors or None, dst=0, group=_group.get())
    return tensors


def all_gather(row: Tensor) -> Tensor:
    """Every process's vector, stacked, on every process."""
    rows = row.new_empty(dist.get_world_size(), len(row))
    dist.all_gather(list(rows), row, group=_group.get())
    return rows


def all_to_all(rows: Tensor) -> Tensor:
    """Send row r to process r. Returns what each process sent to this one."""
    received = torch.empty_like(rows)
    dist.all_to_all_single(received, rows, group=_group.get())
    return received
