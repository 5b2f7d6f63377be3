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
class Choice:
    backend: str
    bucket_mb: float | None = None
    server_hosts: int = 0  # that only serve
    colocate: bool = True
    accumulate: int = 1


Message = tuple[float, float]  # the seconds into the backward pass at which it is ready, and its bytes


@dataclass(frozen=True)
class Work:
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

    def alone(self, accumulate: int = 1) -> float:
        return accumulate * (self.forward + self.backward) + self.update_seconds

    def at(self, samples_per_second: float, accumulate: int) -> "Work":
        """On hardware that takes whole steps at this speed, whose passes and update are faster alike."""
        timeline = self.timeline
        faster = samples_per_second * self.alone(accumulate) / (accumulate * timeline.samples)
        timeline = timeline.at(faster * timeline.samples / timeline.seconds)
        return replace(self, timeline=timeline, update_seconds=self.update_seconds / faster)


def step_seconds(work: Work, cluster: Cluster, choice: Choice, constants: Constants) -> float:
    """The link takes the messages one after another, each once the backward pass has filled it."""
    wire = _Wire(cluster, choice, constants)
    if (
        choice.backend == "ddp_powersgd"
    ):  # three all-reduces that nothing overlaps; its arithmetic is left out
        sent = sum(_low_rank(layer.shape) for layer in work.timeline.layers) * work.element_bytes
        exposed = wire.busy(sent) + 3 * wire.delay
    else:
        at_once = {"allreduce": 1}.get(choice.backend, math.inf if wire.uses_servers else _GLOO_THREADS)
        link_free, done = 0.0, list[float]()
        for ready, size in _messages(work, choice):
            start = max(ready, done[-int(at_once)] if len(done) >= at_once else 0)
            busy = wire.busy(size)
            link_free = max(link_free, start) + busy
            end = link_free + wire.delay if wire.uses_servers else max(link_free, start + busy + wire.delay)
            done.append(end + wire.tail(busy))
        exposed = max(done) - work.backward
    return work.alone(choice.accumulate) + max(0.0, exposed) + wire.broadcast(work.timeline.buffer_bytes)


def _messages(work: Work, choice: Choice) -> Iterator[Message]:
    if choice.backend == "allreduce":
        return ((work.backward, size) for _, size in work.tensors)
    if choice.backend in WRAPPERS:
        return iter(sorted(work.tensors))
    if choice.backend.startswith("ddp"):
        share = 0.5 if choice.backend == "ddp_fp16" else 1
        return ((ready, share * size) for ready, size in _ddp_buckets(sorted(work.tensors), choice.bucket_mb))
    return _our_buckets(work, (choice.bucket_mb or 4) * MIB)


def _ddp_buckets(tensors: Sequence[Message], bucket_mb: float | None) -> Iterator[Message]:
    """In the order of arrival. A bucket closes once it is full, and by default the first is small."""
    limit, filled = (bucket_mb or 1) * MIB, 0.0
    for ready, size in tensors:
        if (filled := filled + size) >= limit:
            yield ready, filled
            limit, filled = (bucket_mb or 25) * MIB, 0
    if filled:
        yield tensors[-1][0], filled


def _our_buckets(work: Work, limit: float) -> Iterator[Message]:
    """A bucket closes before it would overflow, and the last leaves when the pass ends."""
    latest = filled = 0.0
    for ready, size in work.tensors:
        if filled and filled + size > limit:
            yield latest, filled
            filled = 0
        latest, filled = max(latest, ready), filled + size
    yield work.backward, filled


def _low_rank(shape: Sequence[int]) -> int:
    whole, factors = math.prod(shape), sum(shape[:1]) + math.prod(shape[1:])
    return factors if 2 * factors < whole else whole


class _Wire:
    def __init__(self, cluster: Cluster, choice: Choice, constants: Constants) -> None:
        nodes, each, rate = cluster.nodes, cluster.ranks_per_node, cluster.bytes_per_second
        self.uses_servers = choice.backend.startswith("byteps")
        self._cluster = cluster
        self._within = 2 * (each - 1) / each / cluster.bytes_per_second_within
        self._longest_tail = constants.server_tail if self.uses_servers and choice.server_hosts else 0
        if self.uses_servers:
            is_tuned = choice.backend == "byteps"
            load = (
                limits.best_split(nodes, choice.server_hosts)
                if choice.colocate
                else max(1, nodes / choice.server_hosts)
            )
            self._per_byte = load / rate / (constants.server_share if is_tuned else constants.wrapper_share)
            servers = nodes * choice.colocate + choice.server_hosts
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
