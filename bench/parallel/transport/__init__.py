"""Sums and broadcasts between ranks, for the backends that make their exchange by hand.

A `Transport` hides who carries the bytes, and in which order they are added. `connect` picks one.

- interface.py says what every transport promises, and native.py keeps that with torch's own all-reduce.
- ordered.py adds in rank order over gloo, and all_to_all.py does so over NCCL and MPI. arithmetic.py has
  the order itself.
- nodes.py sums within each node first, and leaves the rest to another transport, which may be BytePS's.
- workers.py has the threads on which operations finish by themselves, and peers.py their messages.
- link.py measures a network whose rate and delay are unknown.
"""

from collections.abc import Sequence

from bench.parallel.engine import EngineConfig
from bench.parallel.transport.all_to_all import AllToAllTransport
from bench.parallel.transport.arithmetic import divide
from bench.parallel.transport.interface import InTurn, Pending, Reducing, SlicedTransport, Transport
from bench.parallel.transport.link import measure_link
from bench.parallel.transport.native import TorchTransport
from bench.parallel.transport.nodes import Node, sums_within_nodes
from bench.parallel.transport.ordered import OrderedTransport
from bench.parallel.transport.workers import Workers

__all__ = [
    "InTurn",
    "Node",
    "Pending",
    "Reducing",
    "SlicedTransport",
    "TorchTransport",
    "Transport",
    "Workers",
    "connect",
    "divide",
    "measure_link",
    "ordered_among",
    "sums_within_nodes",
]


def connect(options: EngineConfig, by_node: bool = False) -> Transport:
    """Return a new transport over all ranks, which shares no queue with any other. All must call this.

    It is a `SlicedTransport` if the options ask for ordered sums. Those always begin within each node,
    where that saves bytes. torch's all-reduce does so only `by_node`.
    """
    if not ((options.ordered or by_node) and sums_within_nodes(options.ranks_per_node, options.transport)):
        return ordered_among(options) if options.ordered else TorchTransport(options)
    node = Node(options)
    if options.ordered:
        owners = ordered_among(options, node.first_ranks)
        return node.sliced_transport(owners if node.is_first else None)
    ring = TorchTransport(options, node.first_ranks)
    return node.transport(ring if node.is_first else None)


def ordered_among(options: EngineConfig, ranks: Sequence[int] | None = None) -> SlicedTransport:
    """Return an ordered transport among these ranks, or all, of which each owns a slice.

    The slices are equal if the ranks divide a tensor's length. Every rank of the job must call this, as with
    torch's `new_group`, but only those that are named may use the result.
    """
    members = sorted(ranks or range(options.world_size))
    kind = OrderedTransport if options.transport == "gloo" else AllToAllTransport
    return kind(options, members)
