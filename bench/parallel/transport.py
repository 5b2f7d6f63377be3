"""Sums and broadcasts between ranks, for the backends that make their exchange by hand.

A `Transport` hides who carries the bytes: torch.distributed, BytePS's servers, or either of them between
the nodes after each node has summed within itself.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, cast

import torch.distributed as dist
from torch import Tensor

from bench.parallel.engine import EngineConfig
from bench.system.collectives import new_group
from bench.system.tensors import flatten, is_dense


class Pending(Protocol):
    """An operation that is under way, such as torch's `Work`."""

    def wait(self) -> object: ...


@dataclass(frozen=True)
class InTurn:
    """A `Pending` that is done when each of these calls has returned."""

    waits: Sequence[Callable[[], object]]

    def wait(self) -> None:
        for wait in self.waits:
            wait()


class Transport(Protocol):
    """Collectives that work in place. A name always stands for a tensor of the same size and type."""

    def start_sum(self, tensor: Tensor, name: str, after: Pending | None = None) -> Pending:
        """Start summing the tensor, which is ready only once `after` is done."""

    def broadcast(self, tensor: Tensor, name: str) -> None: ...

    def close(self) -> None:
        """Leave the job, if that takes anything."""
        return

    def broadcast_all(self, tensors: Iterable[Tensor], name: str) -> None:
        """Give every rank rank 0's dense tensors, whatever their types, in one flat run of bytes."""
        flat, write_back = flatten(filter(is_dense, tensors))
        if len(flat):
            self.broadcast(flat, f"{name}.{len(flat)}")  # a buffer may change its size
            write_back(flat)


class TorchTransport(Transport):
    """torch.distributed, on a new process group of these ranks or of all. Every rank must make it."""

    def __init__(self, options: EngineConfig, ranks: Sequence[int] | None = None) -> None:
        self.group = new_group(options.transport, ranks)
        self._relay = ThreadPoolExecutor(1)  # one, so that the sums start in order

    def start_sum(self, tensor: Tensor, name: str, after: Pending | None = None) -> Pending:
        if after is None:
            return cast(Pending, dist.all_reduce(tensor, group=self.group, async_op=True))
        self._relay.submit(after.wait)
        started = self._relay.submit(self.start_sum, tensor, name)
        return InTurn([after.wait, lambda: started.result().wait()])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        dist.broadcast(tensor, src=0, group=self.group)


class Node:
    """The ranks of this rank's node. Every rank must make it, since it makes a group for each node."""

    def __init__(self, options: EngineConfig) -> None:
        edges = itertools.pairwise([0, *itertools.accumulate(options.ranks_per_node)])
        nodes = list(itertools.starmap(range, edges))
        groups = {node: new_group(options.transport, node) for node in nodes if len(node) > 1}
        self.first_ranks = [node[0] for node in nodes]
        self.is_first = options.ranks[0] in self.first_ranks
        self._group = groups.get(next(node for node in nodes if options.ranks[0] in node))

    def transport(self, outside: Transport | None) -> Transport:
        """Return a transport for all ranks. `outside` joins the nodes, and only first ranks have it."""
        transport = _NodeTransport(self._group, outside) if self._group else outside
        assert transport is not None
        return transport


class _NodeTransport(Transport):
    """Sums onto the node's first rank, which alone talks to other nodes and hands the result back.

    So each gradient crosses the node's link once. A wait is collective within the node, whose ranks must
    therefore wait in one order.
    """

    def __init__(self, node: dist.ProcessGroup, outside: Transport | None) -> None:
        self._node = node
        self._first = dist.get_global_rank(node, 0)
        self._outside = outside

    def start_sum(self, tensor: Tensor, name: str, after: Pending | None = None) -> Pending:
        assert after is None  # it is always the first link of a chain
        pending: Any = dist.reduce(tensor, self._first, group=self._node, async_op=True)
        if self._outside:
            pending = self._outside.start_sum(tensor, name, after=pending)
        return InTurn([pending.wait, partial(dist.broadcast, tensor, self._first, group=self._node)])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        if self._outside:
            self._outside.broadcast(tensor, name)
        dist.broadcast(tensor, self._first, group=self._node)

    def close(self) -> None:
        if self._outside:
            self._outside.close()
