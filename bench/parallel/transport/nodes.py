"""Sums that begin within each node, so that a gradient crosses the node's link once and not once a rank.

A node's first rank collects its node's sum, sums with the other nodes through another transport, and hands
the result back. One thread collects and another hands back, each in order and on connections of its own,
so that neither waits for the other. Those are always gloo's: MPI cannot serve two threads, and NCCL's kernels
from two threads could wait for each other for ever.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from bench.parallel.engine import EngineConfig
from bench.parallel.transport.arithmetic import as_real, even_slices, nodes_of
from bench.parallel.transport.interface import Pending, Reducing, SlicedTransport, Transport
from bench.parallel.transport.peers import Peers
from bench.parallel.transport.workers import Workers


def sums_within_nodes(ranks_per_node: Sequence[int], transport: str) -> bool:
    """Return whether a node's ranks can first sum among themselves, so that only one talks to other nodes.

    NCCL and MPI know where the ranks are, and NCCL would lose all of a node's network cards but one.
    """
    return transport == "gloo" and 1 < len(ranks_per_node) < sum(ranks_per_node)


class Node:
    """This rank's node. Every rank must ask it for the same transports, since each makes process groups."""

    def __init__(self, options: EngineConfig) -> None:
        self._options = options
        self._nodes = nodes_of(options.ranks_per_node, range(options.world_size))
        self.first_ranks = [node[0] for node in self._nodes]
        self.is_first = options.ranks[0] in self.first_ranks

    def transport(self, outside: Transport | None) -> Transport:
        """Return a transport for all ranks. `outside` joins the nodes, and only first ranks have it.

        The caller's thread starts its sums, `after` the node's, and another thread waits for each once.
        """
        inside = self._connect()
        transport = _NodeTransport(inside, outside) if inside else outside
        assert transport is not None
        return transport

    def sliced_transport(self, outside: SlicedTransport | None) -> SlicedTransport:
        """Return such a transport with two legs. Its owners are the first ranks."""
        inside = self._connect()
        transport = _SlicedNodeTransport(inside, outside, len(self._nodes)) if inside else outside
        assert transport is not None
        return transport

    def _connect(self) -> "_Inside | None":
        """Connect the ranks of each node that has several, and return this rank's connections."""
        options, inside = self._options, None
        for node in self._nodes:
            if len(node) > 1:
                inward, outward = (Peers(node, options.timeout) for _ in range(2))
                if options.ranks[0] in node:
                    inside = _Inside(inward, outward, options.ordered)
        return inside


class _Inside:
    """The ways to a node's first rank and back."""

    def __init__(self, inward: Peers, outward: Peers, ordered: bool) -> None:
        self.ordered = ordered
        self._inward, self._collector = inward, Workers(1, inward)
        self._outward, self._returner = outward, Workers(1, outward)
        self._is_first = inward.group.rank() == 0
        self._others = range(1, inward.group.size())

    def start_collecting(self, tensor: Tensor) -> Pending:
        """Start making the first rank's tensor the node's sum."""
        return self._collector.start(partial(self._collect, tensor.detach()), tensor.device)

    def start_handing_back(self, tensor: Tensor, after: Pending | None) -> Pending:
        """Start giving all the first rank's tensor, as it is once `after` is done."""
        return self._returner.start(partial(self._hand_back, tensor.detach(), after), tensor.device)

    def _collect(self, tensor: Tensor) -> None:
        peers = self._inward
        if not tensor.numel():
            return
        if not self.ordered:
            peers.group.reduce(as_real(tensor), 0).wait()
        elif self._is_first:
            term = torch.empty_like(tensor)
            for other in self._others:
                peers.finish(peers.receive(term, other))
                tensor.add_(term)
        else:
            peers.finish(peers.send(tensor, 0))

    def _hand_back(self, tensor: Tensor, after: Pending | None) -> None:
        peers = self._outward
        if after:
            after.wait()
        if not tensor.numel():
            return
        if self._is_first:
            result = peers.sendable(tensor)
            peers.finish(*[peers.send(result, other) for other in self._others])
        else:
            peers.finish(peers.receive(tensor, 0))


class _NodeTransport(Transport):
    """The transport of a rank that shares its node."""

    def __init__(self, inside: _Inside, outside: Transport | None) -> None:
        self._inside = inside
        self._outside = outside

    def start_sum(self, tensor: Tensor, name: str, divisor: int = 1, after: Pending | None = None) -> Pending:
        assert after is None  # it is always the first link of a chain
        if not self._inside.ordered and divisor != 1:
            tensor.div_(divisor)
            divisor = 1
        pending = self._inside.start_collecting(tensor)
        if self._outside:
            pending = self._outside.start_sum(tensor, name, divisor, after=pending)
        return self._inside.start_handing_back(tensor, pending)

    def broadcast(self, tensor: Tensor, name: str) -> None:
        if self._outside:
            self._outside.broadcast(tensor, name)
        self._inside.start_handing_back(tensor, None).wait()

    def close(self) -> None:
        if self._outside:
            self._outside.close()


class _SlicedNodeTransport(_NodeTransport, SlicedTransport):
    """The first leg ends at the nodes' first ranks, and only the second hands the result back."""

    def __init__(self, inside: _Inside, outside: SlicedTransport | None, nodes: int) -> None:
        super().__init__(inside, outside)
        self._owners = outside
        self._nodes = nodes
        self.owner = outside.owner if outside else None

    def slices(self, length: int) -> list[range]:
        return even_slices(length, self._nodes)

    def start_reducing(self, tensor: Tensor, divisor: int = 1, after: Pending | None = None) -> Reducing:
        assert after is None
        collecting = self._inside.start_collecting(tensor)
        if not self._owners:
            return Reducing(collecting, partial(self._inside.start_handing_back, tensor, collecting))
        reducing = self._owners.start_reducing(tensor, divisor, collecting)
        return Reducing(reducing, lambda: self._inside.start_handing_back(tensor, reducing.start_sharing()))
