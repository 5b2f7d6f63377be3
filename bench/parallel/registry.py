"""The backends by name, with what each can do, and the choice among them that a run's config makes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from bench.config.factories import Factory, factory_of
from bench.config.schema import Config
from bench.errors import BadInput, Inapplicable, not_one_of, plural
from bench.parallel import custom, ddp, deepspeed, fsdp
from bench.parallel.allreduce import AllReduceEngine
from bench.parallel.byteps import source, transport, wrappers
from bench.parallel.byteps.builder import Build
from bench.parallel.byteps.runtime import Runtime
from bench.parallel.engine import EngineConfig, EngineFactory, Sharding, is_ordered
from bench.parallel.exact import exactly
from bench.parallel.horovod.engine import HorovodEngine
from bench.parallel.horovod.runtime import HorovodRuntime
from bench.parallel.methods.engines import LocalSgdEngine, TopKEngine
from bench.parallel.serial import SerialEngine
from bench.parallel.services import BackendRuntime
from bench.parallel.transport import sums_within_nodes
from bench.parallel.wrapper.driven import WrappedEngine
from bench.parallel.wrapper.passes import Connect, connect_by_torch


@dataclass(frozen=True)
class Backend:
    """A backend's engine, and all that must be known of it before it runs."""

    engine: EngineFactory
    runtime: BackendRuntime | None = None  # its library's build, processes and variables
    factory: Factory | None = None  # the user's code
    sharding: Sharding = Sharding()
    load: Callable[[str], object] = lambda device: None  # imports its library, for that type of device
    # The part of the engine that a script's own DDP wrapper needs, where that is not the whole of it.
    register_hook: Callable[[DistributedDataParallel, EngineConfig], object] | None = None
    connect: Connect | None = None  # the transports of a `Parallelized`

    # How many whole gradients all ranks together must send in a step, by ranks a node. This is a ring's.
    traffic: Callable[[Sequence[int]], float] = lambda ranks_per_node: 2 * (sum(ranks_per_node) - 1)
    sends_for_each_rank: bool = False  # over the node's link, without first summing within the node
    # Whether only one rank of each node joins the ring, with that layout and transport.
    sums_within_nodes: Callable[[Sequence[int], str], bool] = lambda ranks_per_node, transport: False
    negotiates: bool = False  # its ranks keep telling each other which gradients are ready
    single_process: bool = False
    wraps_ddp: bool = False
    shards: bool = False  # the optimizer's state at least
    overlaps: bool = True  # it sends a gradient as soon as the backward pass has given it
    error_feedback: bool = False
    is_method: bool = False  # it sends less by a method of its own, and so does not keep the contract
    needs_optimizer: bool = False  # which it hooks, or may
    uses_default_group: bool = False  # of torch's, which must then be on the real link
    always_broadcasts: bool = False  # the weights

    can_cross_barrier: bool = False
    can_sum: bool = True  # and not only average
    can_order: bool = False  # it can add in rank order
    orders_over: tuple[str, ...] = ()  # the transports over which it does so unasked
    can_compress: bool = True
    slices: bool = False  # its ordered sums leave each rank a slice first, which is enough for the norm
    takes_sparse: bool = False  # gradients
    takes_unused: bool = True  # it lets ranks use different parameters
    zeros_for_unused: bool = False  # it updates a parameter that no rank used as if its gradient were zero
    # What a model has that the library cannot take, each as words that follow "it".
    obstacles: Callable[[nn.Module, Sharding], Iterable[str]] = lambda model, sharding: ()

    @property
    def has_servers(self) -> bool:
        return isinstance(self.runtime, Runtime)

    def is_ordered(self, reduction: str, compression: str, transport: str) -> bool:
        """Return whether it adds in rank order, with these values of the keys."""
        return is_ordered(reduction, compression, unasked=transport in self.orders_over)


def _byteps_wrapper(engine: EngineFactory) -> Backend:
    runtime = Runtime(tuned=False)
    return Backend(engine, runtime, traffic=wrappers.traffic, sends_for_each_rank=True, can_sum=False)


def _method(engine: EngineFactory) -> Backend:
    return Backend(
        engine, is_method=True, overlaps=False, uses_default_group=True, can_sum=False, can_compress=False
    )


BACKENDS = {
    "serial": Backend(
        exactly(SerialEngine),
        traffic=lambda _: 0,
        single_process=True,
        can_order=True,
        takes_sparse=True,
        orders_over=("gloo", "nccl", "mpi"),
        overlaps=False,
        can_compress=False,
    ),
    "allreduce": Backend(exactly(AllReduceEngine), overlaps=False, can_order=True, takes_sparse=True),
    "bucketed": Backend(
        exactly(partial(WrappedEngine, connect_by_torch)),
        connect=connect_by_torch,
        sums_within_nodes=sums_within_nodes,
        slices=True,
        can_cross_barrier=True,
        can_order=True,
        takes_sparse=True,
        orders_over=("gloo",),
    ),
    "ddp": Backend(
        exactly(ddp.make_engine),
        register_hook=ddp.register_hook,
        wraps_ddp=True,
        can_order=True,
        takes_sparse=True,
    ),
    "ddp_fp16": Backend(ddp.make_engine, register_hook=ddp.register_hook, wraps_ddp=True, can_sum=False),
    "ddp_powersgd": Backend(
        ddp.PowerSgdEngine,
        register_hook=ddp.PowerSgd,
        wraps_ddp=True,
        can_sum=False,
        can_compress=False,
        error_feedback=True,
    ),
    "topk": replace(_method(TopKEngine), error_feedback=True),
    "local_sgd": replace(_method(LocalSgdEngine), needs_optimizer=True),
    "byteps": Backend(
        exactly(partial(WrappedEngine, transport.connect)),
        Runtime(tuned=True),
        connect=transport.connect,
        traffic=transport.traffic,
        can_cross_barrier=True,
        can_order=True,
        takes_sparse=True,
        orders_over=("gloo",),
    ),
    "byteps_optimizer": _byteps_wrapper(wrappers.OptimizerWrapper),
    "byteps_ddp": replace(_byteps_wrapper(wrappers.DdpWrapper), always_broadcasts=True),
    "horovod": Backend(HorovodEngine, HorovodRuntime(), negotiates=True, can_sum=False),
    "zero": Backend(ddp.make_zero_engine, shards=True, wraps_ddp=True, can_order=True),
    "fsdp": Backend(
        fsdp.FsdpEngine,
        shards=True,
        can_order=True,
        can_sum=False,
        can_compress=False,
        takes_unused=fsdp.TAKES_UNUSED,
        obstacles=fsdp.obstacles,
    ),
    "deepspeed": Backend(
        deepspeed.DeepSpeedEngine,
        shards=True,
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
    """Return the config's backend, or refuse the keys that do not go with it. `gpus` are by rank."""
    name = config.backend.name
    factory = factory_of("backend", config.backend, built_in=name in BACKENDS)
    if not factory and name not in BACKENDS:
        raise not_one_of("backend", name, [*BACKENDS, "custom"])
    backend = _users_backend(factory, config.backend.lossy) if factory else BACKENDS[name]
    _refuse_other_keys(config, backend)
    backend = replace(backend, sharding=_sharding(config))
    if gpus and backend.sends_for_each_rank:
        backend = _wrapper_on_gpus(config, backend, gpus)
    if config.backend.release == source.SUMMING_RELEASE.version:
        backend = _with_summing_release(config, backend)
    if isinstance(backend.runtime, Runtime):
        backend = replace(backend, runtime=replace(backend.runtime, archive=config.backend.archive))
    if isinstance(backend.runtime, HorovodRuntime):
        backend = replace(backend, runtime=_horovod_runtime(config, gpus))
    return backend


def _users_backend(factory: Factory, is_lossy: bool) -> Backend:
    is_hook = factory.key == "backend.hook"
    return Backend(
        partial(custom.UsersEngine, factory, is_lossy=is_lossy),
        factory=factory,
        register_hook=partial(custom.register_hook, factory) if is_hook else None,
        traffic=Backend.traffic if is_lossy else lambda _: 0,  # A lossy one is held against a ring.
        is_method=is_lossy,
        needs_optimizer=True,
        wraps_ddp=is_hook,
        overlaps=is_hook,
        can_sum=False,
        uses_default_group=True,
    )


def _refuse_other_keys(config: Config, backend: Backend) -> None:
    name, compression = config.backend.name, config.backend.compression
    if compression == "bf16" and not backend.factory:
        raise BadInput("backend.compression=bf16 only declares what backend=custom does. Use fp16.")
    if (backend.factory or backend.is_method) and config.fault != "none":
        raise Inapplicable(f"fault={config.fault} is not made for backend={name}. Use backend=ddp.")
    if config.reduction == "exact" and not backend.can_sum:
        able = ", ".join(other for other, candidate in BACKENDS.items() if candidate.can_sum)
        raise BadInput(f"reduction=exact needs a plain sum, which backend={name} cannot give. Use {able}.")
    if config.reduction == "ordered" and not backend.can_order:
        able = ", ".join(other for other, candidate in BACKENDS.items() if candidate.can_order)
        raise BadInput(f"backend={name} cannot add in rank order, as reduction=ordered asks. Use {able}.")
    if compression != "none" and (config.reduction in ("exact", "ordered") or not backend.can_compress):
        other = f"reduction={config.reduction}" if backend.can_compress else f"backend={name}"
        raise BadInput(f"backend.compression={compression} does not go with {other}. Leave it out.")
    if name == "ddp_fp16" and compression == "none":
        raise BadInput("backend.compression=none does not go with backend=ddp_fp16. Use backend=ddp.")


def _sharding(config: Config) -> Sharding:
    chosen, world = config.backend, config.world_size
    if chosen.name == "zero":
        return Sharding(1, world)
    if chosen.name == "fsdp":
        ranks = chosen.shard or world
        if world % ranks:
            sizes = ", ".join(str(size) for size in range(1, world + 1) if not world % size)
            raise Inapplicable(
                f"backend.shard={ranks} does not divide {plural(world, 'rank')}. Use one of: {sizes}."
            )
        if config.reduction == "ordered":
            fsdp.refuse_another_order(config.ranks_per_node, ranks)
        return Sharding(3, ranks, scatters=True)
    if chosen.name == "deepspeed":
        deepspeed.require_installed()
        if config.dtype != "float32":
            raise Inapplicable(f"backend=deepspeed cannot train in dtype={config.dtype}. Use backend=fsdp.")
        return Sharding(chosen.stage, world, scatters=True, each_pass=chosen.stage > 1)
    return Sharding()


def _wrapper_on_gpus(config: Config, wrapper: Backend, gpus: Sequence[str]) -> Backend:
    """Give one of BytePS's wrappers the CUDA build, which sums within a node by NCCL."""
    each = config.ranks_per_node[0]
    nodes = [gpus[first : first + each] for first in range(0, len(gpus), each)]
    if len(set(config.ranks_per_node)) > 1 or any(len(set(node)) < len(node) for node in nodes):
        raise Inapplicable(
            f"backend={config.backend.name} needs equal nodes on GPUs, and a GPU for each of a node's ranks. "
            "Use backend=byteps, which needs neither."
        )
    runtime = Runtime(tuned=False, build=Build(cuda=True))
    return replace(wrapper, runtime=runtime, traffic=len, sends_for_each_rank=False)


def _horovod_runtime(config: Config, gpus: Sequence[str]) -> HorovodRuntime:
    """Refuse what our build of Horovod cannot do, which has neither CUDA nor MPI."""
    if gpus or config.device == "cuda":
        raise Inapplicable("backend=horovod is built for CPU tensors only. Use device=cpu, or backend=ddp.")
    if config.transport not in ("auto", "gloo"):
        raise Inapplicable(f"backend=horovod cannot use transport={config.transport}. Use transport=gloo.")
    return HorovodRuntime(config.backend.bucket_mb, config.backend.archive)


def _with_summing_release(config: Config, backend: Backend) -> Backend:
    """Give one of BytePS's wrappers the older release, whose "average" is the sum."""
    runtime, chosen = backend.runtime, f"backend.release={config.backend.release}"
    if not isinstance(runtime, Runtime) or runtime.tuned:
        raise BadInput(f"{chosen} is for BytePS's own wrappers. Use backend=byteps_ddp or byteps_optimizer.")
    accumulates = config.samples_per_step > config.batch_size * config.world_size
    if config.backend.name == "byteps_ddp" and accumulates:
        raise BadInput(
            f"{chosen} has no no_sync(), so byteps_ddp cannot accumulate. Use backend=byteps_optimizer."
        )
    build = replace(runtime.build, release=source.SUMMING_RELEASE, patches=source.SUMMING_PATCHES)
    return replace(backend, runtime=replace(runtime, build=build))
