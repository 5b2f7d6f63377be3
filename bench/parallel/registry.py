"""The backends by name."""

from collections.abc import Sequence
from dataclasses import replace

from bench.config.factories import factory_of
from bench.config.schema import Config
from bench.errors import BadInput, Inapplicable, not_one_of, plural
from bench.parallel import allreduce, bucketed, custom, ddp, deepspeed, fsdp, powersgd, serial, zero
from bench.parallel.adapter import replicated
from bench.parallel.backend import Backend
from bench.parallel.byteps import push_pull, summing_release, wrappers
from bench.parallel.byteps.builder import Build
from bench.parallel.byteps.runtime import BytePS
from bench.parallel.crossing.engine import CrossingEngine
from bench.parallel.engine import Sharding
from bench.parallel.replica import Attach


def _wrapper(attach: Attach) -> Backend:
    runtime = BytePS(tuned=False)
    return Backend(replicated(attach), runtime, wrappers.traffic, sends_for_each_rank=True, can_sum=False)


BACKENDS = {
    "serial": Backend(
        replicated(serial.attach),
        traffic=lambda _: 0,
        single_process=True,
        overlaps=False,
        can_compress=False,
    ),
    "allreduce": Backend(replicated(allreduce.attach), overlaps=False),
    "bucketed": Backend(
        replicated(bucketed.attach, CrossingEngine),
        sums_within_nodes=bucketed.sums_within_nodes,
        can_cross_barrier=True,
    ),
    "ddp": Backend(replicated(ddp.attach), wraps_ddp=True),
    "ddp_fp16": Backend(replicated(ddp.attach), wraps_ddp=True, can_sum=False),
    "ddp_powersgd": Backend(
        replicated(powersgd.attach), wraps_ddp=True, can_sum=False, can_compress=False, error_feedback=True
    ),
    "byteps": Backend(
        replicated(push_pull.attach, CrossingEngine),
        BytePS(tuned=True),
        push_pull.traffic,
        can_cross_barrier=True,
    ),
    "byteps_optimizer": _wrapper(wrappers.attach_optimizer),
    "byteps_ddp": replace(_wrapper(wrappers.attach_ddp), always_broadcasts=True),
    "zero": Backend(replicated(zero.attach, zero.ZeroEngine), wraps_ddp=True),
    "fsdp": Backend(
        fsdp.engine,
        can_sum=False,
        can_compress=False,
        takes_unused=fsdp.TAKES_UNUSED,
        obstacles=fsdp.obstacles,
    ),
    "deepspeed": Backend(
        deepspeed.engine,
        can_sum=False,
        can_compress=False,
        uses_default_group=True,
        takes_unused=False,
        zeros_for_unused=True,
        obstacles=deepspeed.obstacles,
        always_broadcasts=True,
        load=deepspeed.library,
    ),
}


def backend_for(config: Config, gpus: Sequence[str] = ()) -> Backend:
    name, compression = config.backend.name, config.backend.compression
    factory = factory_of("backend", config.backend, built_in=name in BACKENDS)
    if not factory and name not in BACKENDS:
        raise not_one_of("backend", name, [*BACKENDS, "custom"])
    backend = custom.backend_of(factory) if factory else BACKENDS[name]
    if compression == "bf16" and not factory:
        raise BadInput("backend.compression=bf16 only declares what backend=custom does. Use fp16.")
    if factory and config.fault != "none":
        raise Inapplicable(f"fault={config.fault} is made for the built-in backends. Use backend=ddp.")
    if config.reduction == "exact" and not backend.can_sum:
        able = ", ".join(other for other, candidate in BACKENDS.items() if candidate.can_sum)
        raise BadInput(f"reduction=exact needs a plain sum, which backend={name} cannot give. Use {able}.")
    if compression != "none" and (config.reduction == "exact" or not backend.can_compress):
        other = "reduction=exact" if backend.can_compress else f"backend={name}"
        raise BadInput(f"backend.compression={compression} does not go with {other}. Leave it out.")
    if name == "ddp_fp16" and compression == "none":
        raise BadInput("backend.compression=none does not go with backend=ddp_fp16. Use backend=ddp.")
    backend = replace(backend, sharding=_sharding(config))
    if gpus and backend.sends_for_each_rank:
        backend = _wrapper_on_gpus(config, backend, gpus)
    if config.backend.release == summing_release.RELEASE.version:
        backend = summing_release.with_summing_release(backend, config)
    return backend


def _sharding(config: Config) -> Sharding:
    chosen, world = config.backend, config.world_size
    if chosen.name == "zero":
        return Sharding(1, world)
    if chosen.name == "fsdp":
        if world % (ranks := chosen.shard or world):
            sizes = ", ".join(str(size) for size in range(1, world + 1) if not world % size)
            raise Inapplicable(
                f"backend.shard={ranks} does not divide {plural(world, 'rank')}. Use one of: {sizes}."
            )
        return Sharding(3, ranks, scatters=True)
    if chosen.name == "deepspeed":
        deepspeed.installed_version()
        if config.dtype != "float32":
            raise Inapplicable(f"backend=deepspeed cannot train in dtype={config.dtype}. Use backend=fsdp.")
        return Sharding(chosen.stage, world, scatters=True, each_pass=chosen.stage > 1)
    return Sharding()


def _wrapper_on_gpus(config: Config, wrapper: Backend, gpus: Sequence[str]) -> Backend:
    """It needs BytePS's CUDA build, which sums within a node by NCCL."""
    each = config.ranks_per_node[0]
    nodes = [gpus[first : first + each] for first in range(0, len(gpus), each)]
    if len(set(config.ranks_per_node)) > 1 or any(len(set(node)) < len(node) for node in nodes):
        raise Inapplicable(
            f"backend={config.backend.name} needs equal nodes on GPUs, and a GPU for each of a node's ranks. "
            "Use backend=byteps, which needs neither."
        )
    runtime = BytePS(tuned=False, build=Build(cuda=True))
    return replace(wrapper, runtime=runtime, traffic=len, sends_for_each_rank=False)
