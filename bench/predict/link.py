"""How long a collective keeps a host's link busy, and how much later its result arrives."""

import math
from typing import NamedTuple

from bench.parallel import limits
from bench.predict.cluster import Cluster, Constants, Fabric, Strategy

_TREE_LOAD = 2  # in two binary trees, each with half of the gradient, a node sends it up and down again


class Cost(NamedTuple):
    busy: float
    delay: float


def ring_hops(nodes: int) -> int:
    return 2 * (nodes - 1)


def tree_hops(nodes: int) -> int:
    return 2 * math.ceil(math.log2(nodes))


class Link:
    def __init__(self, cluster: Cluster, strategy: Strategy, constants: Constants) -> None:
        self.uses_servers = strategy.backend.startswith("byteps")
        self._cluster, self._strategy, self._constants = cluster, strategy, constants
        share = constants.ring_share
        if self.uses_servers:
            share = constants.server_share if strategy.backend == "byteps" else constants.wrapper_share
        if cluster.is_measured:
            self._per_byte = constants.ring_share / share / cluster.bytes_per_second
            self._hop_bytes, self._hop_seconds = 0.0, cluster.latency
        else:
            in_hosts = constants.tcp_seconds_per_byte if cluster.fabric == Fabric.TCP else 0
            self._per_byte = 1 / share / cluster.bytes_per_second + in_hosts
            self._hop_bytes, self._hop_seconds = (
                constants.hop_bytes,
                constants.hop_latencies * cluster.latency,
            )
        self._within = 2 * (1 - 1 / cluster.ranks_per_node) / cluster.bytes_per_second_within

    @property
    def bytes_per_second(self) -> float:
        """What is left of the link's rate for gradients."""
        return 1 / self._per_byte

    def all_reduce(self, size: float) -> Cost:
        nodes = self._cluster.nodes
        cost = Cost(0, 0) if nodes == 1 else self._push_pull(size) if self.uses_servers else self._ring(size)
        if nodes > 1 and self._cluster.transport == "nccl" and not self.uses_servers:
            tree = Cost(size * _TREE_LOAD * self._per_byte, tree_hops(nodes) * self._hop_seconds)
            cost = min(cost, tree, key=sum)
        return Cost(max(cost.busy, size * self._within), cost.delay)

    def all_gather(self, size: float, messages: int = 1) -> float:
        """Or a reduce-scatter: once around the ring, where an all-reduce goes twice. Trees do neither."""
        busy, delay = self._ring(size / messages)
        return (max(messages * busy, size * self._within) + messages * delay) / 2

    def tail(self, busy: float) -> float:
        return min(busy, self._constants.server_tail) if self._strategy.server_hosts else 0

    def broadcast(self, size: float) -> float:
        """BytePS sums with zeros. gloo sends down a tree, level by level, and NCCL through a pipeline."""
        if not size or self.uses_servers:
            return size and sum(self.all_reduce(size))
        cluster = self._cluster
        levels = tree_hops(cluster.nodes) // 2
        copies = min(levels, 1) if cluster.transport == "nccl" else levels
        return copies * size * self._per_byte + levels * cluster.latency

    def _ring(self, size: float) -> Cost:
        cluster = self._cluster
        sums_within_nodes = self._strategy.backend == "bucketed" and cluster.transport == "gloo"
        members = [1 if sums_within_nodes else cluster.ranks_per_node] * cluster.nodes
        headers = self._hop_bytes * ring_hops(sum(members)) if cluster.nodes > 1 else 0
        busy = size * limits.ring(members) * self._per_byte + headers / cluster.bytes_per_second
        return Cost(busy, ring_hops(cluster.nodes) * self._hop_seconds)

    def _push_pull(self, size: float) -> Cost:
        cluster, strategy, constants = self._cluster, self._strategy, self._constants
        if strategy.colocate:
            load = limits.best_split(cluster.nodes, strategy.server_hosts)
        else:
            load = max(1, cluster.nodes / strategy.server_hosts)
        servers = strategy.server_hosts + (cluster.nodes if strategy.colocate else 0)
        headers = constants.server_bytes * (servers if strategy.backend == "byteps" else 1)
        busy = size * load * self._per_byte + headers / cluster.bytes_per_second
        return Cost(busy, constants.server_latencies * cluster.latency)
