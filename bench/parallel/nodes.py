"""Summing within the node first, so that each gradient crosses the node's link once."""

import itertools
from functools import partial
from typing import Any, Protocol

import torch.distributed as dist
from torch import Tensor

from bench.parallel.engine import EngineConfig
from bench.parallel.manual import All, Pending, Transport
from bench.system.process_groups import new_group


class Outside(Transport, Protocol):
    """Between the nodes' first ranks."""

    def start_sum(self, tensor: Tensor, name: str, after: Pending | None = None) -> Pending:
        """The tensor is ready only once `after` is done."""


class Node:
    """This rank's. Making it is collective."""

    def __init__(self, options: EngineConfig) -> None:
        edges = itertools.pairwise([0, *itertools.accumulate(options.ranks_per_node)])
        nodes = list(itertools.starmap(range, edges))
        groups = {node: new_group(options.transport, node) for node in nodes if len(node) > 1}
        self.first_ranks = [node[0] for node in nodes]
        self.is_first = options.ranks[0] in self.first_ranks
        self._group = groups.get(next(node for node in nodes if options.ranks[0] in node))

    def transport(self, outside: Outside | None) -> Transport:
        """Only the node's first rank has `outside`."""
        transport = _NodeTransport(self._group, outside) if self._group else outside
        assert transport is not None
        return transport


class _NodeTransport:
    """A wait is collective within the node, whose ranks must therefore wait in one order."""

    def __init__(self, node: dist.ProcessGroup, outside: Outside | None) -> None:
        self._node = node
        self._first = dist.get_global_rank(node, 0)
        self._outside = outside

    def start_sum(self, tensor: Tensor, name: str) -> Pending:
        pending: Any = dist.reduce(tensor, self._first, group=self._node, async_op=True)
        if self._outside:
            pending = self._outside.start_sum(tensor, name, after=pending)
        return All([pending.wait, partial(dist.broadcast, tensor, self._first, group=self._node)])

    def broadcast(self, tensor: Tensor, name: str) -> None:
        if self._outside:
            self._outside.broadcast(tensor, name)
        dist.broadcast(tensor, self._first, group=self._node)
