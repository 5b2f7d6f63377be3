"""A step's time on a cluster, from a per-layer timeline. docs/predicting.md explains the model."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bench.parallel.cuts import Cuts
from bench.predict.cluster import CAN_CROSS, WRAPPERS, Cluster, Constants, Fabric, Strategy
from bench.predict.link import Link
from bench.predict.profiles import Profile
from bench.predict.sharding import sharded_waits

_MIB = 2**20
# The collectives that are under way at once: gloo has two threads, and NCCL one stream.
_AT_ONCE = {"gloo": 2, "nccl": 1}


class _Bucket(NamedTuple):
    ready: float  # the seconds into the backward pass
    size: float
    needed: float = 0  # the seconds into the next forward pass
    chunks: int = 1


def step_seconds(profile: Profile, cluster: Cluster, strategy: Strategy, constants: Constants) -> float:
    link = Link(cluster, strategy, constants)
    waits = list(sharded_waits(profile, cluster, strategy, link))
    if strategy.backend == "ddp_powersgd":  # three all-reduces that nothing overlaps; no time for arithmetic
        sent = sum(_low_rank(layer.shape) for layer in profile.timeline.layers) * profile.element_bytes
        busy, delay = link.all_reduce(sent)
        waits.append((busy, busy + 3 * delay))
    elif strategy.backend not in ("fsdp", "deepspeed"):
        waits.append(_exchange(profile, cluster, strategy, link))
    exposed = sum(wait for _, wait in waits)
    hidden = sum(max(0, busy - wait) for busy, wait in waits)
    updating = cluster.ranks if strategy.zero_stage else 1
    compute = profile.compute_seconds(strategy.accumulate) - profile.update_seconds * (1 - 1 / updating)
    compute *= slowest_of(cluster.nodes if profile.is_of_a_node else cluster.ranks, constants.straggling)
    return compute + exposed + constants.interference * hidden + link.broadcast(profile.timeline.buffer_bytes)


def slowest_of(count: int, straggling: float) -> float:
    """The largest of n normal values grows as the root of ln n."""
    return 1 + straggling * math.sqrt(math.log(count))


def _exchange(profile: Profile, cluster: Cluster, strategy: Strategy, link: Link) -> tuple[float, float]:
    """How long the link is busy with the gradient, and how long the step waits for it."""
    buckets = list(_buckets(profile, cluster, strategy))
    costs = [link.all_reduce(bucket.size / bucket.chunks) for bucket in buckets]
    at_once = 1 if strategy.backend == "allreduce" else _AT_ONCE[cluster.transport]
    # A chunk's delay holds the link up only as far as no other chunk is under way meanwhile.
    holds = [
        bucket.chunks * (busy if link.uses_servers else max(busy, (busy + delay) / at_once))
        for bucket, (busy, delay) in zip(buckets, costs, strict=True)
    ]
    after = [
        busy + delay + link.tail(busy) - hold / bucket.chunks
        for bucket, (busy, delay), hold in zip(buckets, costs, holds, strict=True)
    ]
    late, free, left = 0.0, 0.0, 0.0
    if strategy.cross_barrier:
        # The link takes the most urgent chunk first. So a bucket is through when all more urgent ones are.
        for bucket, hold, wait in sorted(zip(buckets, holds, after, strict=True), reverse=True):
            left += hold
            free = max(free, bucket.ready + left)
            late = max(late, free + wait - profile.backward - bucket.needed)
    else:
        for bucket, hold, wait in zip(buckets, holds, after, strict=True):
            free = max(free, bucket.ready) + hold
            late = max(late, free + wait - profile.backward)
    return sum(bucket.chunks * cost.busy for bucket, cost in zip(buckets, costs, strict=True)), late


def _buckets(profile: Profile, cluster: Cluster, strategy: Strategy) -> Iterator[_Bucket]:
    """In the order in which they leave when the barrier is kept."""
    if strategy.backend in CAN_CROSS:
        return _our_buckets(profile, cluster, strategy)
    tensors = sorted(_Bucket(gradient.ready, gradient.nbytes) for gradient in profile.gradients)
    if strategy.backend == "allreduce":
        return (tensor._replace(ready=profile.backward) for tensor in tensors)
    if strategy.backend in WRAPPERS:
        return iter(tensors)
    share = 0.5 if strategy.backend == "ddp_fp16" else 1
    return (_Bucket(ready, share * size) for ready, size in _ddp_buckets(tensors, strategy.bucket_mb))


def _ddp_buckets(tensors: Sequence[_Bucket], bucket_mb: float | None) -> Iterator[tuple[float, float]]:
    """In the order of arrival. A bucket closes once it is full, and by default the first is small."""
    limit, filled = (bucket_mb or 1) * _MIB, 0.0
    for tensor in tensors:
        if (filled := filled + tensor.size) >= limit:
            yield tensor.ready, filled
            limit, filled = (bucket_mb or 25) * _MIB, 0
    if filled:
        yield tensors[-1].ready, filled


def _our_buckets(profile: Profile, cluster: Cluster, strategy: Strategy) -> Iterator[_Bucket]:
    # The backends know the links only where they are emulated.
    rate = cluster.bytes_per_second if cluster.fabric == Fabric.EMULATED else None
    cuts = Cuts(strategy.bucket_mb, cluster.nodes > 1, cluster.nodes, rate, cluster.latency / 2)
    for gradients in cuts.into_buckets(profile.gradients):
        size, latest = sum(gradient.nbytes for gradient in gradients), max(gradients)
        yield _Bucket(latest.ready, size, min(g.needed for g in gradients), cuts.chunks_in(size))


def _low_rank(shape: Sequence[int]) -> int:
    whole, factors = math.prod(shape), sum(shape[:1]) + math.prod(shape[1:])
    return factors if 2 * factors < whole else whole
