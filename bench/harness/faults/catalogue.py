"""The faults by name: how each is made, and what it needs in order to act."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from bench.errors import Inapplicable, not_one_of
from bench.harness.barrier import FIRST_CROSSING
from bench.harness.faults import barrier, data, engines, sharding
from bench.harness.spec import TrainSpec
from bench.parallel.registry import backend_for
from bench.records import Cause

Injection = Callable[[TrainSpec], TrainSpec]


class Need(NamedTuple):
    is_met: Callable[[TrainSpec], object]
    text: str  # what is needed, and how to get it


@dataclass(frozen=True)
class Fault:
    cause: Cause | None  # what the verifier should name; None for a harmless mistake
    inject: Injection
    needs: tuple[Need, ...]


def _has_uneven_step(spec: TrainSpec) -> bool:
    plan = spec.plan
    for step in map(plan.step, {0, min(plan.steps_per_epoch, plan.total_steps) - 1}):
        if (
            sum(len(batch.indices) for batch in step.batches if batch.rank == 0) * plan.world_size
            != step.samples
        ):
            return True
    return False


def _sum_not_mean(spec: TrainSpec) -> TrainSpec:
    backend = backend_for(spec.config)
    if backend.can_sum and spec.config.backend.compression == "none":
        return engines.reconfigured(average=False)(spec)
    if backend.runtime and not backend.can_sum:
        return engines.byteps_that_sums(spec)
    return engines.UndoneMean.inject(spec)


def _skip_reduce(spec: TrainSpec) -> TrainSpec:
    fault = (
        engines.reconfigured(joins_replicas=False) if spec.sharding.scatters else engines.SkipReduce.inject
    )
    return fault(spec)


_RANKS = Need(lambda s: s.plan.world_size > 1, "more than one rank. Use nodes=2")
_BUSY_RANKS = Need(
    lambda s: s.plan.step(0).batches[-1].rank > 0,
    "a micro-batch for more than one rank. Use nodes=2, and a global_batch and data of two batches or more",
)
_EXCHANGE = Need(lambda s: not backend_for(s.config).single_process, "a real exchange. Use backend=ddp")
_NATIVE = Need(lambda s: s.config.reduction == "native", "a floating-point exchange. Use reduction=native")
_LOSSLESS = Need(
    lambda s: s.config.backend.compression == "none" and not backend_for(s.config).error_feedback,
    "a lossless exchange. Use backend=ddp without compression",
)
_TWO_STEPS = Need(lambda s: s.plan.total_steps > 1, "a second step. Use steps=2 or more")
_AN_EXCHANGE = (_RANKS, _EXCHANGE)
_CLIP = Need(lambda s: s.recipe.clip, "clipping. Add clip=0.1")


FAULTS = {
    "sum_not_mean": Fault(Cause.GRADIENT_SCALE, _sum_not_mean, (*_AN_EXCHANGE, _NATIVE)),
    "divide_twice": Fault(Cause.GRADIENT_SCALE, engines.DivideTwice.inject, _AN_EXCHANGE),
    "skip_reduce": Fault(
        Cause.NOT_REDUCED,
        _skip_reduce,
        (
            *_AN_EXCHANGE,
            _NATIVE,
            Need(
                lambda s: not s.sharding.scatters or s.sharding.ranks < s.plan.world_size,
                "replicas that can train without each other. Use backend=zero, or a smaller backend.shard",
            ),
        ),
    ),
    "dropped_rank": Fault(Cause.MISSING_RANK, engines.DroppedRank.inject, (_BUSY_RANKS, _EXCHANGE)),
    "stale_gradient": Fault(Cause.STALE_GRADIENT, engines.StaleGradient.inject, (_EXCHANGE, _TWO_STEPS)),
    "corrupt_elements": Fault(Cause.CORRUPT_GRADIENT, engines.CorruptElements.inject, (_EXCHANGE,)),
    "hidden_fp16": Fault(
        Cause.PRECISION_LOSS,
        engines.reconfigured(half_precision=True),
        (*_AN_EXCHANGE, _NATIVE, _LOSSLESS),
    ),
    "mean_of_means": Fault(
        Cause.UNEQUAL_WEIGHTING,
        data.mean_of_means,
        (Need(_has_uneven_step, "a step whose ranks have unequal samples. Use nodes=2 global_batch=96"),),
    ),
    "weigh_by_samples": Fault(
        Cause.UNEQUAL_WEIGHTING,
        data.weigh_by_samples,
        (
            Need(lambda s: s.workload.objective.targets, "padded labels. Use model=transformer dataset=text"),
            Need(lambda s: len(s.plan.step(0).batches) > 1, "two micro-batches in a step. Use nodes=2"),
        ),
    ),
    "clip_before_reduce": Fault(
        Cause.LOCAL_GRADIENT,
        engines.ClipBeforeReduce.inject,
        (
            *_AN_EXCHANGE,
            _NATIVE,
            _CLIP,
            Need(
                lambda s: s.sharding.stage < 2,
                "a rank that holds its whole gradient. Use fault=clip_by_shard",
            ),
        ),
    ),
    "no_broadcast": Fault(
        Cause.REPLICAS_DIFFER,
        engines.reconfigured(broadcast_weights=False),
        (
            Need(lambda s: not s.workload.timeline, "random weights. Use model=convnet paced=false"),
            *_AN_EXCHANGE,
            Need(
                lambda s: not backend_for(s.config).always_broadcasts,
                "a broadcast that can be left out. Use backend=ddp",
            ),
        ),
    ),
    "unsynced_buffers": Fault(
        Cause.BUFFERS_DIFFER,
        engines.reconfigured(broadcast_buffers=False),
        (
            _BUSY_RANKS,
            _EXCHANGE,
            _TWO_STEPS,
            Need(lambda s: s.workload.architecture.batch_norm, "batch norm. Use model=branchnet or resnet18"),
        ),
    ),
    "same_data": Fault(Cause.DUPLICATE_SAMPLES, data.same_data, (_BUSY_RANKS,)),
    "padded_sampler": Fault(
        Cause.DUPLICATE_SAMPLES,
        data.padded_sampler,
        (
            Need(
                lambda s: s.plan.samples_per_epoch % s.plan.world_size and not s.config.drop_last,
                "samples that do not divide among the ranks. Use nodes=2 dataset.samples=999 drop_last=false",
            ),
            Need(lambda s: s.plan.total_steps >= s.plan.steps_per_epoch, "a whole epoch. Use epochs=1 alone"),
        ),
    ),
    "no_set_epoch": Fault(
        Cause.ORDER_REPEATS,
        data.no_set_epoch,
        (
            Need(lambda s: s.plan.total_steps > s.plan.steps_per_epoch, "a second epoch. Use epochs=2 alone"),
            Need(lambda s: s.config.shuffle, "shuffling. Use shuffle=true"),
        ),
    ),
    "same_dropout": Fault(
        Cause.SHARED_RANDOMNESS,
        data.same_dropout,
        (_BUSY_RANKS, Need(lambda s: s.workload.architecture.dropout, "dropout. Use model=convnet")),
    ),
    "scheduler_per_rank": Fault(
        Cause.LEARNING_RATE,
        data.scheduler_per_rank,
        (
            _RANKS,
            _TWO_STEPS,
            Need(lambda s: s.recipe.is_scheduled, "a rate that changes. Add decay=cosine"),
        ),
    ),
    "zero_for_unused": Fault(
        Cause.OPTIMIZER_UPDATE,
        engines.ZeroForUnused.inject,
        (
            Need(
                lambda s: s.workload.architecture.sometimes_unused, "unused parameters. Use model=branchnet"
            ),
            Need(
                lambda s: not backend_for(s.config).zeros_for_unused,
                "a backend that would not. Use backend=fsdp",
            ),
            Need(lambda s: s.recipe.moves_on_zero_gradient, "decay. Add optimizer.weight_decay=0.01"),
        ),
    ),
    "clip_by_shard": Fault(
        Cause.OPTIMIZER_UPDATE,
        sharding.ClipByShard.inject,
        (
            Need(lambda s: s.sharding.gradient_ranks > 1, "shards of the gradient. Use backend=fsdp nodes=2"),
            _CLIP,
        ),
    ),
    "no_gather": Fault(
        Cause.REPLICAS_DIFFER,
        sharding.NoGather.inject,
        (
            _RANKS,
            Need(
                lambda s: s.sharding.stage in (1, 2),
                "whole weights that are updated in shards. Use backend=zero",
            ),
        ),
    ),
    "early_optimizer": Fault(
        Cause.OPTIMIZER_UPDATE,
        sharding.early_optimizer,
        (Need(lambda s: s.config.backend.name == "fsdp", "parameters that are replaced. Use backend=fsdp"),),
    ),
    "early_layer": Fault(
        Cause.STALE_WEIGHTS,
        barrier.EarlyLayer.inject,
        (
            Need(
                lambda s: s.config.backend.cross_barrier is True and s.engine_config.cross_barrier,
                "steps that overlap. Use backend=bucketed backend.cross_barrier=true",
            ),
            Need(lambda s: s.plan.total_steps > FIRST_CROSSING + 1, "a fourth step. Use steps=4 or more"),
            Need(
                lambda s: not (s.workload.timeline or s.workload.compiles),
                "layers that run one by one. Use model=convnet paced=false compile=false",
            ),
        ),
    ),
    "double_reduce": Fault(
        None,
        engines.DoubleReduce.inject,
        (
            *_AN_EXCHANGE,
            _NATIVE,
            _LOSSLESS,
            Need(lambda s: not s.sharding.scatters, "the whole gradient on every rank. Use backend=ddp"),
        ),
    ),
}


def injection(spec: TrainSpec) -> Injection:
    name = spec.config.fault
    if name == "none":
        return lambda spec: spec
    if name not in FAULTS:
        raise not_one_of("fault", name, ["none", *FAULTS])
    for need in FAULTS[name].needs:
        if not need.is_met(spec):
            raise Inapplicable(f"fault={name} cannot act here: it needs {need.text}.")
    return FAULTS[name].inject
