"""A step's time on a cluster, from a per-layer timeline.

The gradient is cut into buckets as the backend would cut it. Each leaves when the backward pass has it
ready, and takes the link for as long as `LinkCosts` says. Whatever a pass cannot hide is added to the step.
docs/predicting.md explains the model.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench.parallel import limits
from bench.parallel.cuts import Cuts
from bench.predict.cluster import (
    CAN_CROSS,
    WRAPPERS,
    Cluster,
    Constants,
    Fabric,
    Strategy,
    ring_hops,
    tree_hops,
)
from bench.predict.profiles import Profile

_MIB = 2**20
_TREE_LOAD = 2  # in two binary trees, each with half of the gradient, a node sends it up and down again
# The collectives that are under way at once: gloo has two threads, and NCCL one stream.
_AT_ONCE = {"gloo": 2, "nccl": 1}
# A sharded pass gathers, and scatters, the model in this many parts. The transformers that get sharded have
# as many blocks or more.
_BLOCKS = 12
_ORDERED_AT_ONCE = 3  # the window of our ordered transport over gloo
_MESSAGES_IN_A_HOP = 2  # of gloo's ring
_FUSION_MB = 128  # Horovod's default


class _Cost(NamedTuple):
    """How long a collective keeps a host's link busy, and how much later its result arrives."""

    busy: float
    delay: float


class _Bucket(NamedTuple):
    """Gradients that leave together. Buckets sort by when they are ready."""

    ready: float  # the seconds into the backward pass
    size: float
    needed: float = 0  # the seconds into the next forward pass
    chunks: int = 1


class _Turn(NamedTuple):
    """A bucket's time on the link."""

    bucket: _Bucket
    hold: float  # for how long no other bucket can have the link
    after: float  # from letting go of it until the result arrives


class LinkCosts:
    """The seconds that one backend's collectives take on a cluster's links. Sizes are in bytes."""

    def __init__(self, cluster: Cluster, strategy: Strategy, constants: Constants) -> None:
        self.cluster, self.strategy, self.constants = cluster, strategy, constants
        self.uses_servers = strategy.backend.startswith("byteps")
        share = constants.ring_share
        if self.uses_servers:
            share = constants.server_share if strategy.backend == "byteps" else constants.wrapper_share
        if cluster.is_measured:  # the rate is a ring's, and already has its losses and headers
            self._per_byte = constants.ring_share / share / cluster.bytes_per_second
            self._hop_bytes = 0.0
            self._hop_seconds = cluster.latency
        else:
            in_hosts = constants.tcp_seconds_per_byte if cluster.fabric == Fabric.TCP else 0
            self._per_byte = 1 / share / cluster.bytes_per_second + in_hosts
            self._hop_bytes = constants.hop_bytes
            self._hop_seconds = constants.hop_latencies * cluster.latency
        self._per_byte_within = 2 * (1 - 1 / cluster.ranks_per_node) / cluster.bytes_per_second_within
        self.bytes_per_second = 1 / self._per_byte  # what is left of the link's rate for gradients

    def all_reduce(self, size: float) -> _Cost:
        nodes = self.cluster.nodes
        if nodes == 1:
            cost = _Cost(0, 0)
        elif self.uses_servers:
            cost = self._push_pull(size)
        elif self.strategy.ordered:
            first, second = self.legs(size)
            cost = _Cost(first.busy + second.busy, first.delay + second.delay)
        elif self.cluster.transport == "nccl":
            tree = _Cost(size * _TREE_LOAD * self._per_byte, tree_hops(nodes) * self._hop_seconds)
            cost = min(self._ring(size), tree, key=sum)
        else:
            cost = self._ring(size)
        # Horovod's ranks first agree on what to sum, by an all-reduce of a few bits.
        rounds = 2 if self.strategy.backend == "horovod" else 1
        return _Cost(max(cost.busy, size * self._per_byte_within), rounds * cost.delay)

    def legs(self, size: float) -> tuple[_Cost, _Cost]:
        """Time an ordered sum's two legs: each slice goes to its owner, and then its mean goes to all.

        Over gloo the owners are the nodes, and each leg is one round with half of a ring's bytes. Over NCCL
        every rank is an owner, so a node's ranks each send their own parts, and the means go round a ring.
        """
        cluster = self.cluster
        if cluster.transport == "gloo":
            leg = self._to_each(size / cluster.nodes, senders=1)
            return leg, leg
        busy, delay = self._ring(size)
        return self._to_each(size / cluster.ranks, cluster.ranks_per_node), _Cost(busy / 2, delay / 2)

    def sparse_gather(self, size: float) -> _Cost:
        """Time the exchange of a sparse gradient, of which every rank needs every other's `size` bytes.

        DDP leaves it to gloo if it can, which passes the sizes, the indices and the values each round a ring
        of all ranks. Our own exchange sends the sizes, and then the rest, straight to each rank.
        """
        cluster = self.cluster
        if self.strategy.backend == "ddp" and cluster.transport == "gloo" and not self.strategy.ordered:
            rings = [self._ring(whole) for whole in (0, 0, cluster.ranks * size)]
            cost = _Cost(sum(ring.busy for ring in rings) / 2, sum(ring.delay for ring in rings) / 2)
        else:
            # BytePS's servers have no part in it.
            direct = LinkCosts(cluster, Strategy("allreduce"), self.constants)
            sizes, indices, values = (direct._to_each(part, cluster.ranks_per_node) for part in (0, 0, size))
            cost = _Cost(sizes.busy + indices.busy + values.busy, sizes.delay + values.delay)
        within = (cluster.ranks_per_node - 1) * size / cluster.bytes_per_second_within
        return _Cost(max(cost.busy, within), cost.delay)

    def all_gather(self, size: float, messages: int = 1) -> float:
        """Time an all-gather or a reduce-scatter. It goes once around the ring, and never through a tree."""
        busy, delay = self._ring(size / messages)
        return (max(messages * busy, size * self._per_byte_within) + messages * delay) / 2

    def broadcast(self, size: float) -> float:
        """Time a broadcast. BytePS sums with zeros, gloo sends down a tree, and NCCL through a pipeline."""
        if not size:
            return 0
        if self.uses_servers:
            return sum(self.all_reduce(size))
        levels = tree_hops(self.cluster.nodes) // 2
        copies = min(levels, 1) if self.cluster.transport == "nccl" else levels
        return copies * size * self._per_byte + levels * self.cluster.latency

    def _to_each(self, size: float, senders: int) -> _Cost:
        """Time a message of that size from each of so many ranks on every node to each of the others."""
        messages = senders**2 * (self.cluster.nodes - 1)  # that leave a node
        headers = self._hop_bytes / _MESSAGES_IN_A_HOP
        busy = messages * (size * self._per_byte + headers / self.cluster.bytes_per_second)
        return _Cost(busy, self._hop_seconds if messages else 0)

    def _ring(self, size: float) -> _Cost:
        cluster = self.cluster
        sums_within_nodes = self.strategy.backend == "bucketed" and cluster.transport == "gloo"
        members = [1 if sums_within_nodes else cluster.ranks_per_node] * cluster.nodes
        headers = self._hop_bytes * ring_hops(sum(members)) if cluster.nodes > 1 else 0
        busy = size * limits.ring(members) * self._per_byte + headers / cluster.bytes_per_second
        return _Cost(busy, ring_hops(cluster.nodes) * self._hop_seconds)

    def _push_pull(self, size: float) -> _Cost:
        cluster, strategy, constants = self.cluster, self.strategy, self.constants
        if strategy.colocate:
            load = limits.best_split(cluster.nodes, strategy.server_hosts)
        else:
            load = max(1, cluster.nodes / strategy.server_hosts)
        servers = strategy.server_hosts + (cluster.nodes if strategy.colocate else 0)
        headers = constants.server_bytes * (servers if strategy.backend == "byteps" else 1)
        busy = size * load * self._per_byte + headers / cluster.bytes_per_second
        return _Cost(busy, constants.server_latencies * cluster.latency)


def step_seconds(profile: Profile, cluster: Cluster, strategy: Strategy, constants: Constants) -> float:
    """Return the slowest rank's compute, plus the exchange that it waits for or is slowed down by."""
    link = LinkCosts(cluster, strategy, constants)
    # For each exchange of the step: how long it takes, and how long the step waits for it.
    waits = list(_sharded_waits(profile, link)) if strategy.zero_stage else []
    if strategy.backend == "ddp_powersgd":  # three all-reduces that nothing overlaps; no time for arithmetic
        sent = sum(_low_rank(layer.shape) for layer in profile.timeline.layers) * profile.element_bytes
        busy, delay = link.all_reduce(sent)
        waits.append((busy, busy + 3 * delay))
    elif strategy.backend not in ("fsdp", "deepspeed"):
        waits.append(_exchange(profile, link))
    exposed = sum(wait for _, wait in waits)
    hidden = sum(max(0, busy - wait) for busy, wait in waits)
    updating = cluster.ranks if strategy.zero_stage else 1
    compute = profile.compute_seconds(strategy.accumulate) - profile.update_seconds * (1 - 1 / updating)
    # All wait for the slowest, and the largest of n normal values grows as the root of ln n.
    racing = cluster.nodes if profile.is_of_a_node else cluster.ranks
    compute *= 1 + constants.straggling * math.sqrt(math.log(racing))
    return compute + exposed + constants.interference * hidden + link.broadcast(profile.timeline.buffer_bytes)


def held_bytes(profile: Profile, ranks: int, strategy: Strategy) -> float:
    """Return a rank's optimizer state, gradients and parameters. Each stage of ZeRO shards one more."""
    gradients = profile.gradient_bytes + ranks * sum(profile.sparse_bytes(strategy.accumulate))
    sizes = profile.optimizer_copies * profile.trainable_bytes, gradients, profile.parameter_bytes
    return sum(size / ranks if stage <= strategy.zero_stage else size for stage, size in enumerate(sizes, 1))


def _exchange(profile: Profile, link: LinkCosts) -> tuple[float, float]:
    """Return how long the link is busy with the gradient, and how long the step waits for it."""
    strategy = link.strategy
    turns, busy_seconds = [], []
    for bucket in _buckets(profile, link):
        busy, delay = link.all_reduce(bucket.size / bucket.chunks)
        # A chunk's delay holds the link up only as far as no other chunk is under way meanwhile.
        hold = bucket.chunks * max(busy, (busy + delay) / _at_once(link))
        tail = min(busy, link.constants.server_tail) if strategy.server_hosts else 0
        turns.append(_Turn(bucket, hold, busy + delay + tail - hold / bucket.chunks))
        busy_seconds.append(bucket.chunks * busy)
    if strategy.cross_barrier and not profile.sparse:
        return sum(busy_seconds), _stall_across_barrier(profile, link, turns)
    # The sparse gradients leave when the pass has ended, and each waits for the one before.
    gathers = [link.sparse_gather(size) for size in profile.sparse_bytes(strategy.accumulate)]
    for busy, delay in gathers:
        turns.append(_Turn(_Bucket(profile.backward, 0), busy + delay, 0))
        busy_seconds.append(busy)
    late = free = 0.0
    for bucket, hold, after in turns:
        free = max(free, bucket.ready) + hold
        late = max(late, free + after - profile.backward)
    return sum(busy_seconds), late


def _at_once(link: LinkCosts) -> float:
    """Return how many of the backend's sums can be under way together."""
    if link.strategy.backend in ("allreduce", "horovod"):
        return 1
    if link.uses_servers:
        return math.inf  # its window is as wide as the link needs
    if link.strategy.ordered and link.cluster.transport == "gloo":
        return _ORDERED_AT_ONCE
    return _AT_ONCE[link.cluster.transport]


def _stall_across_barrier(profile: Profile, link: LinkCosts, turns: Sequence[_Turn]) -> float:
    """Return how long the next forward pass waits for its buckets.

    The link takes the most urgent chunk first, so a bucket is through when all more urgent ones are. With
    clipping, the first legs of all buckets are more urgent than any second leg, since they give the norm.
    """
    turns = sorted(turns)
    before_norm = late = 0.0  # the former as a share of each bucket's time on the link
    if link.strategy.clips:
        first, second = link.legs(profile.gradient_bytes)
        before_norm = first.busy / (first.busy + second.busy) if first.busy else 0.5
    # When the first legs would end, if the link had no pause from each bucket's on.
    left = reversed(list(itertools.accumulate(before_norm * turn.hold for turn in reversed(turns))))
    ends = [turn.bucket.ready + seconds for turn, seconds in zip(turns, left, strict=True)]
    if link.strategy.clips:
        late = max(0, max(ends) + first.delay + link.all_reduce(0).delay - profile.backward)
    free = more_urgent = 0.0
    for turn, end in reversed(list(zip(turns, itertools.accumulate(ends, max), strict=True))):
        more_urgent += (1 - before_norm) * turn.hold
        free = max(free, end + more_urgent)
        late = max(late, free + turn.after - profile.backward - turn.bucket.needed)
    return late


def _buckets(profile: Profile, link: LinkCosts) -> Iterator[_Bucket]:
    """Yield the backend's buckets, in the order in which they leave when the barrier is kept."""
    cluster, strategy = link.cluster, link.strategy
    if strategy.backend in CAN_CROSS:
        # These backends know the links only where they are emulated.
        rate = cluster.bytes_per_second if cluster.fabric == Fabric.EMULATED else None
        nodes, delay = cluster.nodes, cluster.latency / 2
        cuts = Cuts(strategy.bucket_mb, nodes > 1, nodes, rate, delay, strategy.ordered)
        for gradients in cuts.into_buckets(profile.gradients):
            size = sum(gradient.nbytes for gradient in gradients)
            yield _Bucket(max(gradients).ready, size, min(g.needed for g in gradients), cuts.chunks_in(size))
        return
    tensors = sorted(_Bucket(gradient.ready, gradient.nbytes) for gradient in profile.gradients)
    if strategy.backend == "allreduce":
        yield from (tensor._replace(ready=profile.backward) for tensor in tensors)
    elif strategy.backend in WRAPPERS:
        yield from tensors
    elif strategy.backend == "horovod":
        yield from _fused(tensors, link)
    else:  # DDP closes a bucket once it is full, and by default its first is small
        share = 0.5 if strategy.backend == "ddp_fp16" else 1
        limit, filled = (strategy.bucket_mb or 1) * _MIB, 0.0
        for tensor in tensors:
            filled += tensor.size
            if filled >= limit or (filled and tensor is tensors[-1]):
                yield _Bucket(tensor.ready, share * filled)
                limit, filled = (strategy.bucket_mb or 25) * _MIB, 0


def _fused(tensors: Sequence[_Bucket], link: LinkCosts) -> Iterator[_Bucket]:
    """Yield Horovod's buffers. When one has been summed, the next takes what is ready by then and fits."""
    limit = (link.strategy.bucket_mb or _FUSION_MB) * _MIB
    start, filled = tensors[0].ready, 0.0
    for tensor in tensors:
        if filled and (tensor.ready > start or filled + tensor.size > limit):
            yield _Bucket(start, filled)
            start, filled = max(tensor.ready, start + sum(link.all_reduce(filled))), 0
        filled += tensor.size
    yield _Bucket(start, filled)


def _sharded_waits(profile: Profile, link: LinkCosts) -> Iterator[tuple[float, float]]:
    """Yield, for each part of a step that exchanges shards, how long it takes and how long the step waits."""
    strategy, is_nccl = link.strategy, link.cluster.transport == "nccl"
    stage, passes = strategy.zero_stage, strategy.accumulate

    def beside(compute: float, seconds: float, times: int) -> tuple[float, float]:
        # On a GPU one block travels while another computes. On the CPU each collective is waited for.
        wait = max(seconds - compute * (1 - 1 / _BLOCKS), seconds / _BLOCKS) if is_nccl else seconds
        return times * seconds, times * wait

    if strategy.backend == "zero":  # after DDP's exchange, each rank broadcasts what it has updated
        yield beside(0, link.broadcast(profile.gradient_bytes), 1)
        return
    blocks = min(_BLOCKS, len(profile.gradients))
    scatter = link.all_gather(profile.gradient_bytes, blocks)
    # DeepSpeed's stages 1 and 2 all-reduce on every transport, and then keep their share. gloo's
    # reduce-scatter, which FSDP calls, does the same.
    all_reduces = stage < 3 if strategy.backend == "deepspeed" else not is_nccl
    if strategy.ordered:
        scatter = blocks * sum(link.legs(profile.gradient_bytes / blocks)[0])
    elif all_reduces:
        scatter = blocks * sum(link.all_reduce(profile.gradient_bytes / blocks))
    scatters = passes if strategy.backend == "deepspeed" and stage > 1 else 1
    if stage == 3:
        gather = link.all_gather(profile.parameter_bytes, blocks)
        yield beside(profile.forward, gather, passes)
        yield beside(profile.backward, gather, passes - scatters)
        yield beside(profile.backward, gather + scatter, scatters)
    else:
        yield beside(profile.backward if stage == 2 else 0, scatter, scatters)
        yield beside(0, link.all_gather(profile.gradient_bytes), 1)


def _low_rank(shape: Sequence[int]) -> int:
    """Return the elements that PowerSGD sends of a tensor at rank 1, or all if that would not halve them."""
    whole, factors = math.prod(shape), sum(shape[:1]) + math.prod(shape[1:])
    return factors if 2 * factors < whole else whole
