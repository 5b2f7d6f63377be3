"""`backend=byteps`: the buckets of bucketed.py, summed by a push-pull that is driven to fill the links.

Left alone, BytePS queues every push before the first pull, so a link carries data one way at a time, and
its hash loads the servers unevenly. Here a tensor is cut into chunks, each is placed on a chosen server,
and only a window of them is under way at once.
"""

import copy
import importlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn

from bench.parallel.byteps.runtime import BUILD_VARIABLE
from bench.parallel.engine import EngineConfig
from bench.parallel.limits import best_shares
from bench.parallel.transport import InTurn, Node, Pending, Transport
from bench.system import devices

# BYTEPS_KEY_HASH_FN=naive sends the tensor declared n-th to server n * 9973 mod servers.
_NAIVE_HASH = 9973
# Below BytePS's own partition size, so that a chunk stays on its server.
_LARGEST_CHUNK = 4_096_000
_SMALLEST_CHUNK = 4096
_CHUNK_SECONDS = 0.004
# With fewer under way the links idle. With more, an urgent chunk waits behind them.
_CHUNKS_FOR_EACH_SERVER = 2
_NARROWEST_WINDOW, _WIDEST_WINDOW = 8, 128


def library(module: str = "byteps.torch") -> Any:
    """Import a module of our build, whatever other BytePS is installed."""
    build = os.environ[BUILD_VARIABLE]
    if build not in sys.path:
        sys.path.insert(0, build)
    return importlib.import_module(module)


class BytePSTransport(Transport):
    """Joins the job, and sums by BytePS's push-pull as it comes.

    BytePS numbers names as it first meets them, so all ranks must first use them in one order.
    """

    def __init__(self) -> None:
        self.bps = library()
        Path(os.environ["BYTEPS_SOCKET_PATH"]).mkdir(exist_ok=True)
        self.bps.init(lazy=False)

    def start_sum(self, tensor: Tensor, name: str, after: Pending | None = None) -> Pending:
        if after:
            after.wait()
        handle = self.bps.byteps_push_pull(tensor, average=False, name=name)
        return InTurn([partial(self.bps.synchronize, handle)])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        self.bps.broadcast_parameters({name: tensor}, root_rank=0)

    def close(self) -> None:
        self.bps.shutdown()


@contextmanager
def session() -> Iterator[BytePSTransport]:
    """Join the job for the length of a block."""
    transport = BytePSTransport()
    yield transport
    transport.close()  # not after an error: it waits for every peer, and the launcher ends them all anyway


def traffic(ranks_per_node: Sequence[int]) -> float:
    """Return the gradients sent in a step: a push from each node, and gloo's reduce and broadcast in it."""
    return sum(1 + 2 * (ranks - 1) + (ranks - 1) / ranks for ranks in ranks_per_node)


def connect(module: nn.Module, options: EngineConfig) -> tuple[Transport, Transport]:
    """Return a bucketed engine's two transports. Of a node's ranks, only the first is a BytePS worker."""
    node = Node(options)
    outside = express = None
    if node.is_first:
        kind = ChunkedTransport if next(module.parameters()).is_cpu else StagedTransport
        outside = kind(BytePSTransport(), options)
        express = outside.express() if options.cross_barrier else outside
    return node.transport(outside), node.transport(express)


class ChunkedTransport(Transport):
    """Sums a flat CPU tensor in chunks, of which each server gets its best share."""

    def __init__(self, plain: BytePSTransport, options: EngineConfig) -> None:
        self._plain = plain
        self._shares = best_shares(len(options.ranks_per_node), options.server_hosts)
        self._declared = itertools.count()
        self._chunks: dict[str, list[tuple[str, slice]]] = {}  # by a tensor's name, each one's key and place
        self._chunk_bytes = _LARGEST_CHUNK
        self._window = None  # a thread for each chunk that may be under way
        width = max(_NARROWEST_WINDOW, _CHUNKS_FOR_EACH_SERVER * sum(map(bool, self._shares)))
        rate = options.link_bytes_per_second
        if rate:
            self._chunk_bytes = min(max(int(_CHUNK_SECONDS * rate), _SMALLEST_CHUNK), _LARGEST_CHUNK)
            in_transit = 4 * options.link_delay * rate  # there and back, across two links each way
            width += int(in_transit / self._chunk_bytes)
        if options.has_network:
            # All ranks start their chunks in one order, so the oldest is always under way everywhere.
            self._window = ThreadPoolExecutor(min(width, _WIDEST_WINDOW))

    def express(self) -> Self:
        """Return the same connection, for tensors that must not queue for the window."""
        other = copy.copy(self)
        other._window = None
        return other

    def start_sum(self, tensor: Tensor, name: str, after: Pending | None = None) -> Pending:
        chunks = self._placed(tensor, name)
        starts = [partial(self._plain.start_sum, tensor[part], key, after) for key, part in chunks]
        if self._window:
            return InTurn([self._window.submit(_run, start).result for start in starts])
        return InTurn([start().wait for start in starts])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        if self._plain.bps.rank():  # the servers can only sum, so the others add zeros
            tensor.zero_()
        self.start_sum(tensor, name).wait()

    def close(self) -> None:
        self._plain.close()

    def _placed(self, tensor: Tensor, name: str) -> list[tuple[str, slice]]:
        if name not in self._chunks:
            self._chunks[name] = self._place(tensor, name)
        return self._chunks[name]

    def _place(self, tensor: Tensor, name: str) -> list[tuple[str, slice]]:
        """Cut each server's share into chunks, and order them so that all servers advance alike."""
        shares = {server: share for server, share in enumerate(self._shares) if share}
        if tensor.nbytes < _SMALLEST_CHUNK * len(shares):  # small tensors go whole, to each server in turn
            shares = {list(shares)[len(self._chunks) % len(shares)]: 1.0}
        chunks, begin = [], 0
        for server, so_far in zip(shares, itertools.accumulate(shares.values()), strict=True):
            end = round(so_far * len(tensor))
            count = -(-(end - begin) // (self._chunk_bytes // tensor.element_size()))
            edges = [begin + (end - begin) * n // count for n in range(count)] + [end]
            for n, ends in enumerate(itertools.pairwise(edges)):
                chunks.append(((n + 0.5) / count, server, slice(*ends)))
            begin = end
        return [(self._declare_on(server, name), part) for _, server, part in sorted(chunks)]

    def _declare_on(self, server: int, name: str) -> str:
        """Declare names, leaving some unused, until one falls to `server`."""
        while True:
            number = next(self._declared)
            key = f"{name}.{number}"
            self._plain.bps.declare(key)
            if number * _NAIVE_HASH % len(self._shares) == server:
                return key


def _run(start: Callable[[], Pending]) -> None:
    start().wait()


class StagedTransport(ChunkedTransport):
    """Sums GPU tensors, by way of pinned memory. The backward pass waits for none of it."""

    def __init__(self, plain: BytePSTransport, options: EngineConfig) -> None:
        super().__init__(plain, options)
        self._pinned: dict[str, Tensor] = {}
        self._sender = ThreadPoolExecutor(1)

    def express(self) -> Self:
        other = super().express()
        other._sender = ThreadPoolExecutor(1)
        return other

    def start_sum(self, tensor: Tensor, name: str, after: Pending | None = None) -> Pending:
        if name not in self._pinned:
            self._pinned[name] = devices.pinned_like(tensor)
            self._placed(tensor, name)  # in this thread, since all ranks must declare their keys in one order
        pinned = self._pinned[name]
        copy_out = devices.copy_aside(pinned, tensor, after.wait if after else lambda: None)

        def copy_and_start() -> Pending:
            copy_out()
            return ChunkedTransport.start_sum(self, pinned, name)

        started = self._sender.submit(copy_and_start)
        return InTurn([lambda: started.result().wait(), partial(tensor.copy_, pinned, non_blocking=True)])
