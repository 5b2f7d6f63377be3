"""The faults by name: how each is made, what it needs in order to act, and the cause that it should get.

A run in which its fault could not act is refused, since its clean verdict would look like a miss.
"""

from collections.abc import Callable
from typing import NamedTuple

from bench.errors import Inapplicable, not_one_of
from bench.harness.faults import data, engines
from bench.harness.faults.engines import reconfigured
from bench.harness.spec import TrainSpec
from bench.parallel.barrier import FIRST_CROSSING
from bench.parallel.registry import backend_for
from bench.records import Cause

Injection = Callable[[TrainSpec], TrainSpec]


class Need(NamedTuple):
    """Something that a run must have for a fault to act."""

    is_met: Callable[[TrainSpec], object]
    text: str  # what is needed, and how to get it


class Fault(NamedTuple):
    """One mistake that can be injected."""

    cause: Cause | None  # what the verifier should name; None for a harmless mistake
    inject: Injection
    needs: list[Need]


def _has_uneven_step(spec: TrainSpec) -> bool:
    plan = spec.plan
    steps = map(plan.step, {0, min(plan.steps_per_epoch, plan.total_steps) - 1})
    return any(
        sum(len(batch.indices) for batch in step.batches if batch.rank == 0) * plan.world_size != step.samples
        for step in steps
    )


def _sum_not_mean(spec: TrainSpec) -> TrainSpec:
    if backend_for(spec.config).can_sum and spec.config.backend.compression == "none":
        return reconfigured(average=False)(spec)
    return engines.UndoneMean.inject(spec)


def _skip_reduce(spec: TrainSpec) -> TrainSpec:
    if spec.sharding.scatters:
        return reconfigured(joins_replicas=False)(spec)
    return engines.SkipReduce.inject(spec)


# Of the ranks and the backend.
_RANKS = Need(lambda s: s.plan.world_size > 1, "more than one rank. Use nodes=2")
_BUSY_RANKS = Need(
    lambda s: s.plan.step(0).batches[-1].rank > 0,
    "a micro-batch for more than one rank. Use nodes=2, and a global_batch and data of two batches or more",
)
_EXCHANGE = Need(lambda s: not backend_for(s.config).single_process, "a real exchange. Use backend=ddp")
_NATIVE = Need(lambda s: s.config.reduction != "exact", "a floating-point exchange. Use reduction=native")
_FLOAT_EXCHANGE = [_RANKS, _EXCHANGE, _NATIVE]
_LOSSLESS = Need(
    lambda s: s.config.backend.compression == "none" and not backend_for(s.config).error_feedback,
    "a lossless exchange. Use backend=ddp without compression",
)
_OUR_BROADCAST = Need(
    lambda s: not backend_for(s.config).always_broadcasts, "a broadcast that can be left out. Use backend=ddp"
)
_KEEPS_NONE = Need(
    lambda s: not backend_for(s.config).zeros_for_unused, "a backend that would not. Use backend=fsdp"
)
_CROSSING = Need(
    lambda s: s.engine_config.always_cross,
    "steps that overlap. Use backend=bucketed backend.cross_barrier=true",
)

# Of the sharding.
_REPLICAS = Need(
    lambda s: not s.sharding.scatters or s.sharding.ranks < s.plan.world_size,
    "replicas that can train without each other. Use backend=zero, or a smaller backend.shard",
)
_WHOLE_LOCAL = Need(
    lambda s: s.sharding.stage < 2, "a rank that holds its whole gradient. Use fault=clip_by_shard"
)
_WHOLE_MEAN = Need(lambda s: not s.sharding.scatters, "the whole gradient on every rank. Use backend=ddp")
_SHARDS = Need(lambda s: s.sharding.gradient_ranks > 1, "shards of the gradient. Use backend=fsdp nodes=2")
_SHARDED_UPDATE = Need(
    lambda s: s.sharding.stage in (1, 2), "whole weights that are updated in shards. Use backend=zero"
)
_FSDP = Need(lambda s: s.config.backend.name == "fsdp", "parameters that are replaced. Use backend=fsdp")

# Of the steps and their samples.
_TWO_STEPS = Need(lambda s: s.plan.total_steps > 1, "a second step. Use steps=2 or more")
_FOUR_STEPS = Need(lambda s: s.plan.total_steps > FIRST_CROSSING + 1, "a fourth step. Use steps=4 or more")
_ONE_EPOCH = Need(lambda s: s.plan.total_steps >= s.plan.steps_per_epoch, "a whole epoch. Use epochs=1 alone")
_TWO_EPOCHS = Need(
    lambda s: s.plan.total_steps > s.plan.steps_per_epoch, "a second epoch. Use epochs=2 alone"
)
_TWO_BATCHES = Need(lambda s: len(s.plan.step(0).batches) > 1, "two micro-batches in a step. Use nodes=2")
_UNEVEN_STEP = Need(_has_uneven_step, "a step whose ranks have unequal samples. Use nodes=2 global_batch=96")
_REMAINDER = Need(
    lambda s: s.plan.samples_per_epoch % s.plan.world_size and not s.config.drop_last,
    "samples that do not divide among the ranks. Use nodes=2 dataset.samples=999 drop_last=false",
)
_SHUFFLE = Need(lambda s: s.config.shuffle, "shuffling. Use shuffle=true")
_PADDING = Need(lambda s: s.workload.objective.targets, "padded labels. Use model=transformer dataset=text")

# Of the model and the recipe.
_WEIGHTS = Need(lambda s: not s.workload.timeline, "random weights. Use model=convnet paced=false")
_BATCH_NORM = Need(
    lambda s: s.workload.architecture.batch_norm, "batch norm. Use model=branchnet or resnet18"
)
_DROPOUT = Need(lambda s: s.workload.architecture.dropout, "dropout. Use model=convnet")
_UNUSED = Need(lambda s: s.workload.architecture.sometimes_unused, "unused parameters. Use model=branchnet")
_LAYERS = Need(
    lambda s: not (s.workload.timeline or s.workload.compiles),
    "layers that run one by one. Use model=convnet paced=false compile=false",
)
_CLIP = Need(lambda s: s.recipe.clip, "clipping. Add clip=0.1")
_SCHEDULE = Need(lambda s: s.recipe.is_scheduled, "a rate that changes. Add decay=cosine")
_DECAY = Need(lambda s: s.recipe.moves_on_zero_gradient, "decay. Add optimizer.weight_decay=0.01")

FAULTS = {
    "sum_not_mean": Fault(Cause.GRADIENT_SCALE, _sum_not_mean, _FLOAT_EXCHANGE),
    "divide_twice": Fault(Cause.GRADIENT_SCALE, engines.DivideTwice.inject, [_RANKS, _EXCHANGE]),
    "skip_reduce": Fault(Cause.NOT_REDUCED, _skip_reduce, [*_FLOAT_EXCHANGE, _REPLICAS]),
    "dropped_rank": Fault(Cause.MISSING_RANK, engines.DroppedRank.inject, [_BUSY_RANKS, _EXCHANGE]),
    "stale_gradient": Fault(Cause.STALE_GRADIENT, engines.StaleGradient.inject, [_EXCHANGE, _TWO_STEPS]),
    "corrupt_elements": Fault(Cause.CORRUPT_GRADIENT, engines.CorruptElements.inject, [_EXCHANGE]),
    "hidden_fp16": Fault(
        Cause.PRECISION_LOSS, reconfigured(half_precision=True), [*_FLOAT_EXCHANGE, _LOSSLESS]
    ),
    "mean_of_means": Fault(Cause.UNEQUAL_WEIGHTING, data.MeanOfMeans.inject, [_UNEVEN_STEP]),
    "weigh_by_samples": Fault(Cause.UNEQUAL_WEIGHTING, data.BySamples.inject, [_PADDING, _TWO_BATCHES]),
    "clip_before_reduce": Fault(
        Cause.LOCAL_GRADIENT, engines.ClipBeforeReduce.inject, [*_FLOAT_EXCHANGE, _CLIP, _WHOLE_LOCAL]
    ),
    "no_broadcast": Fault(
        Cause.REPLICAS_DIFFER,
        reconfigured(broadcast_weights=False),
        [_WEIGHTS, _RANKS, _EXCHANGE, _OUR_BROADCAST],
    ),
    "unsynced_buffers": Fault(
        Cause.BUFFERS_DIFFER,
        reconfigured(broadcast_buffers=False),
        [_BUSY_RANKS, _EXCHANGE, _TWO_STEPS, _BATCH_NORM],
    ),
    "same_data": Fault(Cause.DUPLICATE_SAMPLES, data.NoSampler.inject, [_BUSY_RANKS]),
    "padded_sampler": Fault(Cause.DUPLICATE_SAMPLES, data.PaddedSampler.inject, [_REMAINDER, _ONE_EPOCH]),
    "no_set_epoch": Fault(Cause.ORDER_REPEATS, data.NoSetEpoch.inject, [_TWO_EPOCHS, _SHUFFLE]),
    "same_dropout": Fault(Cause.SHARED_RANDOMNESS, data.OneSeed.inject, [_BUSY_RANKS, _DROPOUT]),
    "scheduler_per_rank": Fault(
        Cause.LEARNING_RATE, data.scheduler_per_rank, [_RANKS, _TWO_STEPS, _SCHEDULE]
    ),
    "zero_for_unused": Fault(
        Cause.OPTIMIZER_UPDATE, engines.ZeroForUnused.inject, [_UNUSED, _KEEPS_NONE, _DECAY]
    ),
    "clip_by_shard": Fault(Cause.OPTIMIZER_UPDATE, engines.ClipByShard.inject, [_SHARDS, _CLIP]),
    "no_gather": Fault(Cause.REPLICAS_DIFFER, engines.NoGather.inject, [_RANKS, _SHARDED_UPDATE]),
    "early_optimizer": Fault(Cause.OPTIMIZER_UPDATE, engines.early_optimizer, [_FSDP]),
    "early_layer": Fault(Cause.STALE_WEIGHTS, engines.EarlyLayer.inject, [_CROSSING, _FOUR_STEPS, _LAYERS]),
    "double_reduce": Fault(None, engines.DoubleReduce.inject, [*_FLOAT_EXCHANGE, _LOSSLESS, _WHOLE_MEAN]),
}


def injection(spec: TrainSpec) -> Injection:
    """Return what puts the config's fault into a spec, or refuse a run in which it could not act."""
    name = spec.config.fault
    if name == "none":
        return lambda spec: spec
    if name not in FAULTS:
        raise not_one_of("fault", name, ["none", *FAULTS])
    for need in FAULTS[name].needs:
        if not need.is_met(spec):
            raise Inapplicable(f"fault={name} cannot act here: it needs {need.text}.")
    return FAULTS[name].inject
