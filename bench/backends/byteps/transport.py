"""BytePS's push-pull, driven so that it fills the links.

Left alone, BytePS queues every push before the first pull, so a link carries data one way at a time, and
its hash loads the servers unevenly. Here a tensor is cut into chunks, each is placed on a chosen server,
and only a window of them is under way at once.
"""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch.distributed as dist
from torch import Tensor

from bench.backends.byteps.session import BytePSTransport
from bench.backends.engine import EngineConfig
from bench.backends.limits import best_shares
from bench.backends.manual import Pending
from bench.system import devices

# BYTEPS_KEY_HASH_FN=naive sends the tensor declared n-th to server n * 9973 mod servers.
_NAIVE_HASH = 9973
# Below BytePS's own partition size, so that a chunk stays on its server.
_LARGEST_CHUNK = 4_096_000
_SMALLEST_CHUNK = 4096
_CHUNK_SECONDS = 0.004
_CHUNKS_FOR_EACH_SERVER = 4
_WIDEST_WINDOW = 128


@dataclass(frozen=True)
class _All:
    waits: Sequence[Callable[[], object]]

    def wait(self) -> None:
        for wait in self.waits:
            wait()


class ChunkedTransport:
    def __init__(self, plain: BytePSTransport, options: EngineConfig) -> None:
        self._plain = plain
        self._shares = best_shares(len(options.ranks_per_node), options.server_hosts)
        self._declared = itertools.count()
        self._chunks: dict[str, list[tuple[str, slice]]] = {}
        self._chunk_bytes, self._window = _LARGEST_CHUNK, None
        if rate := options.link_bytes_per_second:
            self._chunk_bytes = min(max(int(_CHUNK_SECONDS * rate), _SMALLEST_CHUNK), _LARGEST_CHUNK)
            in_transit = 4 * options.link_delay * rate  # there and back, across two links each way
            width = _CHUNKS_FOR_EACH_SERVER * max(2, len(self._shares)) + int(in_transit / self._chunk_bytes)
            # All ranks start their chunks in one order, so the oldest is always under way everywhere.
            self._window = ThreadPoolExecutor(min(width, _WIDEST_WINDOW))

    def start_sum(self, tensor: Tensor, name: str, after: Pending | None = None) -> Pending:
        if name not in self._chunks:
            self._chunks[name] = self._place(tensor, name)
        starts = [partial(self._plain.start_sum, tensor[part], key) for key, part in self._chunks[name]]
        if self._window:
            return _All([self._window.submit(_run, after, start).result for start in starts])
        if after:
            after.wait()
        return _All([start().wait for start in starts])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        if self._plain.bps.rank():
            tensor.zero_()
        self.start_sum(tensor, name).wait()

    def _place(self, tensor: Tensor, name: str) -> list[tuple[str, slice]]:
        """Cut each server's share into chunks, and order them so that all servers advance alike."""
        shares = {server: share for server, share in enumerate(self._shares) if share}
        if tensor.nbytes < _SMALLEST_CHUNK * len(shares):
            shares = {list(shares)[len(self._chunks) % len(shares)]: 1.0}
        chunks, begin = [], 0
        for server, so_far in zip(shares, itertools.accumulate(shares.values()), strict=True):
            end = round(so_far * len(tensor))
            count = -(-(end - begin) // (self._chunk_bytes // tensor.element_size()))
            edges = [begin + (end - begin) * n // count for n in range(count)] + [end]
            chunks += [
                ((n + 0.5) / count, server, slice(*ends)) for n, ends in enumerate(itertools.pairwise(edges))
            ]
            begin = end
        return [(self._declare_on(server, name), part) for _, server, part in sorted(chunks)]

    def _declare_on(self, server: int, name: str) -> str:
        """Declare names, leaving some unused, until one falls to `server`."""
        while True:
            number = next(self._declared)
            self._plain.bps.declare(key := f"{name}.{number}")
            if number * _NAIVE_HASH % len(self._shares) == server:
                return key


def _run(after: Pending | None, start: Callable[[], Pending]) -> None:
    if after:
        after.wait()
    start().wait()


class StagedTransport(ChunkedTransport):
    """For GPU tensors, which pass through pinned memory. The backward pass waits for none of it."""

    def __init__(self, plain: BytePSTransport, options: EngineConfig) -> None:
        super().__init__(plain, options)
        self._pinned: dict[str, Tensor] = {}
        self._sender = ThreadPoolExecutor(1)

    def start_sum(self, tensor: Tensor, name: str, after: Pending | None = None) -> Pending:
        if name not in self._pinned:
            self._pinned[name] = devices.pinned_like(tensor)
        pinned, start_sum = self._pinned[name], super().start_sum
        copy = devices.copy_aside(pinned, tensor, after.wait if after else lambda: None)

        def copy_and_start() -> Pending:
            copy()
            return start_sum(pinned, name)

        started = self._sender.submit(copy_and_start)
        return _All([lambda: started.result().wait(), partial(tensor.copy_, pinned, non_blocking=True)])


class NodeTransport:
    """Sums within the node first, so that only its first rank, which has `outside`, uses the link."""

    def __init__(self, node: dist.ProcessGroup, outside: ChunkedTransport | None) -> None:
        self._node = node
        self._first = dist.get_global_rank(node, 0)
        self._outside = outside

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        pending: Any = dist.reduce(tensor, self._first, group=self._node, async_op=True)
        if self._outside:
            pending = self._outside.start_sum(tensor, name, after=pending)
        return _All([pending.wait, partial(dist.broadcast, tensor, self._first, group=self._node)])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        if self._outside:
            self._outside.broadcast(tensor, name)
        dist.broadcast(tensor, self._first, group=self._node)
