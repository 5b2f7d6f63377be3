"""A step's time on a cluster, from a per-layer timeline. docs/predicting.md explains the model."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from bench.backends import limits
from bench.records.timeline import Timeline

MIB = 2**20
LOSSLESS = ("ddp", "bucketed", "byteps", "allreduce")
WRAPPERS = ("byteps_optimizer", "byteps_ddp")
LOSSY = ("ddp_fp16", "ddp_powersgd")
_GLOO_THREADS = 2


@dataclass(frozen=True)
class Constants:
    """What a calibration fits. The defaults are where it starts."""

    # The shares of a link's rate that carry gradients.
    ring_share: float = 0.95
    server_share: float = 0.9
    wrapper_share: float = 0.5
    # Headers: for each hop of a ring, and for each server that a message is shared among.
    hop_bytes: float = 500
    server_bytes: float = 500
    # In one-way latencies: each hop of a ring, and a push with its pull.
    hop_latencies: float = 1
    server_latencies: float = 2
    # What filling the pipeline to separate servers costs at most.
    server_tail: float = 0.02


@dataclass(frozen=True)
class Cluster:
    nodes: int
    ranks_per_node: int
    bytes_per_second: float
    latency: float  # one way, between two hosts
    bytes_per_second_within: float = math.inf


@dataclass(frozen=True)
class Strategy:
    backend: str
    bucket_mb: float | None = None
    server_hosts: int = 0  # that only serve
    colocate: bool = True
    accumulate: int = 1


Message = tuple[float, float]  # the seconds into the backward pass at which it is ready, and its bytes


@dataclass(frozen=True)
class Profile:
    timeline: Timeline
    element_bytes: int = 4
    update_seconds: float = 0

    @cached_property
    def forward(self) -> float:
        return sum(layer.forward for layer in self.timeline.layers)

    @cached_property
    def tensors(self) -> list[Message]:
        """From the last parameter to the first."""
        in_turn = sorted(self.timeline.layers, key=lambda layer: layer.turn)
        ready = dict(zip(in_turn, itertools.accumulate(layer.backward for layer in in_turn), strict=True))
        return [(ready[x], math.prod(x.shape) * self.element_bytes) for x in reversed(self.timeline.layers)]

    @cached_property
    def backward(self) -> float:
        return max(ready for ready, _ in self.tensors)

    def compute_seconds(self, accumulate: int = 1) -> float:
        return accumulate * (self.forward + self.backward) + self.update_seconds

    def at(self, samples_per_second: float, accumulate: int) -> "Profile":
        """On hardware that takes whole steps at this speed, whose passes and update are faster alike."""
        timeline = self.timeline
        faster = samples_per_second * self.compute_seconds(accumulate) / (accumulate * timeline.samples)
        timeline = timeline.at(faster * timeline.samples / timeline.seconds)
        return replace(self, timeline=timeline, update_seconds=self.update_seconds / faster)


def step_seconds(profile: Profile, cluster: Cluster, strategy: Strategy, constants: Constants) -> float:
    """The link takes the messages one after another, each once the backward pass has filled it."""
    link = _Link(cluster, strategy, constants)
    if strategy.backend == "ddp_powersgd":  # three all-reduces that nothing overlaps; no time for arithmetic
        sent = sum(_low_rank(layer.shape) for layer in profile.timeline.layers) * profile.element_bytes
        exposed = link.busy(sent) + 3 * link.delay
    else:
        at_once = {"allreduce": 1}.get(strategy.backend, math.inf if link.uses_servers else _GLOO_THREADS)
        link_free, done = 0.0, list[float]()
        for ready, size in _messages(profile, strategy):
            start = max(ready, done[-int(at_once)] if len(done) >= at_once else 0)
            busy = link.busy(size)
            link_free = max(link_free, start) + busy
            end = link_free + link.delay if link.uses_servers else max(link_free, start + busy + link.delay)
            done.append(end + link.tail(busy))
        exposed = max(done) - profile.backward
    broadcast = link.broadcast(profile.timeline.buffer_bytes)
    return profile.compute_seconds(strategy.accumulate) + max(0.0, exposed) + broadcast


def _messages(profile: Profile, strategy: Strategy) -> Iterator[Message]:
    if strategy.backend == "allreduce":
        return ((profile.backward, size) for _, size in profile.tensors)
    if strategy.backend in WRAPPERS:
        return iter(sorted(profile.tensors))
    if strategy.backend.startswith("ddp"):
        share = 0.5 if strategy.backend == "ddp_fp16" else 1
        buckets = _ddp_buckets(sorted(profile.tensors), strategy.bucket_mb)
        return ((ready, share * size) for ready, size in buckets)
    return _our_buckets(profile, (strategy.bucket_mb or 4) * MIB)


def _ddp_buckets(tensors: Sequence[Message], bucket_mb: float | None) -> Iterator[Message]:
    """In the order of arrival. A bucket closes once it is full, and by default the first is small."""
    limit, filled = (bucket_mb or 1) * MIB, 0.0
    for ready, size in tensors:
        if (filled := filled + size) >= limit:
            yield ready, filled
            limit, filled = (bucket_mb or 25) * MIB, 0
    if filled:
        yield tensors[-1][0], filled


def _our_buckets(profile: Profile, limit: float) -> Iterator[Message]:
    """A bucket closes before it would overflow, and the last leaves when the pass ends."""
    latest = filled = 0.0
    for ready, size in profile.tensors:
        if filled and filled + size > limit:
            yield latest, filled
            filled = 0
        latest, filled = max(latest, ready), filled + size
    yield profile.backward, filled


def _low_rank(shape: Sequence[int]) -> int:
    whole, factors = math.prod(shape), sum(shape[:1]) + math.prod(shape[1:])
    return factors if 2 * factors < whole else whole


class _Link:
    def __init__(self, cluster: Cluster, strategy: Strategy, constants: Constants) -> None:
        nodes, each, rate = cluster.nodes, cluster.ranks_per_node, cluster.bytes_per_second
        self.uses_servers = strategy.backend.startswith("byteps")
        self._cluster = cluster
        self._within = 2 * (each - 1) / each / cluster.bytes_per_second_within
        self._longest_tail = constants.server_tail if self.uses_servers and strategy.server_hosts else 0
        if self.uses_servers:
            is_tuned = strategy.backend == "byteps"
            load = (
                limits.best_split(nodes, strategy.server_hosts)
                if strategy.colocate
                else max(1, nodes / strategy.server_hosts)
            )
            self._per_byte = load / rate / (constants.server_share if is_tuned else constants.wrapper_share)
            servers = strategy.server_hosts + (nodes if strategy.colocate else 0)
            self._headers = constants.server_bytes * (servers if is_tuned else 1) / rate
            self.delay = constants.server_latencies * cluster.latency
        else:
            self._per_byte = limits.ring([each] * nodes) / rate / constants.ring_share
            self._headers = constants.hop_bytes * 2 * (nodes * each - 1) / rate
            self.delay = constants.hop_latencies * 2 * (nodes - 1) * cluster.latency

    def busy(self, size: float) -> float:
        return max(size * self._per_byte + self._headers, size * self._within)

    def tail(self, busy: float) -> float:
        return min(busy, self._longest_tail)

    def broadcast(self, size: float) -> float:
        """Of the buffers: BytePS sums them with zeros, and gloo sends them down a tree."""
        if not size or self.uses_servers:
            return size and self.busy(size) + self.delay
        cluster = self._cluster
        return math.ceil(math.log2(cluster.nodes)) * (size / cluster.bytes_per_second + cluster.latency)
