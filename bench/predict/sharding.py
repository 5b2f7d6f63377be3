"""What the sharded backends send, wait for and hold."""

from collections.abc import Iterator

from bench.predict.cluster import Cluster, Strategy
from bench.predict.link import Link
from bench.predict.profiles import Profile

# A pass gathers, and scatters, the model in this many parts. The transformers that get sharded have as many
# blocks or more.
_BLOCKS = 12


def sharded_waits(
    profile: Profile, cluster: Cluster, strategy: Strategy, link: Link
) -> Iterator[tuple[float, float]]:
    """For each part of a step that exchanges shards: how long that takes, and how long the step waits."""
    stage, passes, is_nccl = strategy.zero_stage, strategy.accumulate, cluster.transport == "nccl"

    def beside(compute: float, seconds: float, times: int) -> tuple[float, float]:
        """On a GPU one block travels while another computes. On the CPU each collective is waited for."""
        wait = max(seconds - compute * (1 - 1 / _BLOCKS), seconds / _BLOCKS) if is_nccl else seconds
        return times * seconds, times * wait

    if not stage:
        return
    if strategy.backend == "zero":  # after DDP's exchange, each rank broadcasts what it has updated
        yield beside(0, link.broadcast(profile.gradient_bytes), 1)
        return
    blocks = min(_BLOCKS, len(profile.gradients))
    scatter = link.all_gather(profile.gradient_bytes, blocks)
    # DeepSpeed's stages 1 and 2 all-reduce on every transport, and then keep their share. gloo's
    # reduce-scatter, which FSDP calls, does the same.
    all_reduces = stage < 3 if strategy.backend == "deepspeed" else not is_nccl
    if all_reduces:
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


def held_bytes(profile: Profile, ranks: int, strategy: Strategy) -> float:
    """A rank's parameters, gradients and optimizer state, in even shares."""
    by_stage = (
        profile.optimizer_copies * profile.gradient_bytes,
        profile.gradient_bytes,
        profile.parameter_bytes,
    )
    return sum(
        size / ranks if stage <= strategy.zero_stage else size for stage, size in enumerate(by_stage, 1)
    )
