"""From a config to a spec that can start. All bad input is found here, before any worker exists."""

import platform
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from math import prod

import torch

from bench.config.changes import pace_changes
from bench.config.links import Link, host_names, link_changes, links_of, server_hosts
from bench.config.schema import Config, DatasetConfig
from bench.errors import BadInput, Inapplicable
from bench.harness.adaptdl import prepare_adaptdl
from bench.harness.faults.catalogue import injection
from bench.harness.preflight.trial import preflight
from bench.harness.recipe import Recipe
from bench.harness.workloads.adaptive import AdaptivePlan
from bench.harness.workloads.data import Data
from bench.harness.workloads.datasets import load_data
from bench.harness.workloads.plan import Plan
from bench.harness.workloads.samplers import LoaderPlan, validate_sampler, with_same_masks
from bench.harness.workloads.workload import Workload
from bench.launch.barrier import with_crossing
from bench.launch.emulated.network import emulated_network
from bench.launch.pacing import timeline_for
from bench.launch.placement import Machine, place, this_machine
from bench.launch.spec import RunSpec
from bench.parallel.engine import EngineConfig
from bench.parallel.registry import backend_for
from bench.system.gpus import visible_gpus
from bench.system.scratch import SHARED_MEMORY

Load = Callable[[DatasetConfig, str | None, str | None], Data]
# A loader's process holds two batches ready, and one more is in use.
_BATCHES_IN_FLIGHT = 3


def prepare(
    config: Config,
    load: Load = load_data,
    cluster: tuple[str, Sequence[Machine]] | None = None,
    rank: int = 0,
) -> RunSpec:
    """`cluster` names the launcher that started the ranks, and gives each one's machine.

    The user's code is tried on the GPU of `rank`, which must be on this machine.
    """
    if platform.system() != "Linux":
        raise BadInput(f"Lockstep trains on Linux, and this is {platform.system()}. Use a container or WSL.")
    if config.interface not in (None, "lo") and not cluster:
        raise BadInput(
            f"interface={config.interface} would have no effect: a run on one machine stays on loopback. "
            "Leave it out, or start the ranks with torchrun or srun."
        )
    validate_sampler(config)
    torch.set_num_threads(1)  # the user's code may compute here, and a thread pool does not survive a fork
    launcher, machines = cluster or (config.launcher, [this_machine()] * config.world_size)
    placement = place(config, launcher, machines, backend_for(config).single_process)
    data = load(config.dataset, config.data_dir, placement.uuid_of(rank))
    workload = Workload.of(config, data, on_gpu=bool(placement.gpus))
    backend = backend_for(config, [gpu.uuid for gpu in placement.gpus])
    if not visible_gpus():
        backend.load("cpu")  # once, for the trial and all ranks
    plan = _plan(config, len(workload.data.train))
    recipe = Recipe.of(config, plan.progress)
    if config.statistics == "adaptdl":
        prepare_adaptdl(config, recipe)
    workload, recipe, code = preflight(config, workload, backend, recipe, plan, placement.uuid_of(rank))
    if backend.error_feedback and workload.architecture.has_scalars:
        raise Inapplicable(
            f"backend={config.backend.name} cannot take a parameter without an axis. Give it the shape (1,)."
        )
    is_ours_and_varies = workload.architecture.sometimes_unused and not workload.architecture.is_external
    if is_ours_and_varies and not (backend.takes_unused or config.paced):
        raise Inapplicable(
            f"backend={config.backend.name} cannot take model={config.model.name}: its ranks use different "
            "parameters, and all must send the same gradients. backend=zero can."
        )
    if config.test_every and (config.paced or workload.timeline or not len(workload.data.test)):
        raise BadInput(f"test_every={config.test_every:g} needs a real model and test samples. Leave it out.")
    paces = pace_changes(config, plan.total_steps, len(placement.machines))
    servers = tuple(server_hosts(config)) if backend.runtime else ()
    hosts = host_names(config, servers)
    links, changes = links_of(config, hosts), link_changes(config, len(hosts), plan.total_steps)
    _refuse_small_shared_memory(config, workload, max(config.ranks_per_node) if cluster else len(machines))
    if config.paced and not workload.timeline and not config.dry_run:
        timeline = timeline_for(config, workload, plan, placement.uuid_of(rank))
        workload = workload.paced(timeline, in_blocks=backend.sharding.shards_parameters)
    engine_config = EngineConfig(
        ranks=range(config.world_size if backend.single_process else 1),
        ranks_per_node=config.ranks_per_node,
        transport=placement.transport,
        find_unused=workload.architecture.sometimes_unused,
        writes_parameters=workload.architecture.writes_parameters,
        exact_terms=plan.divisor if config.reduction == "exact" else None,
        half_precision=config.backend.compression == "fp16",
        powersgd_rank=config.backend.powersgd_rank,
        bucket_mb=config.backend.bucket_mb,
        server_hosts=servers,
        has_network=bool(links and len(hosts) > 1) or len({machine.id for machine in machines}) > 1,
        link_bytes_per_second=min((link.bits_per_second / 8 for link in links), default=None),
        link_delay=max((link.delay for link in links), default=0),
        broadcast_weights=workload.timeline is None,  # a stand-in's weights start as zeros
        sharding=backend.sharding,
    )
    spec = RunSpec(
        config=config,
        workload=workload,
        plan=plan,
        recipe=recipe,
        engine=backend.engine,
        engine_config=engine_config,
        backend=backend,
        placement=placement,
        links=links,
        link_changes=changes,
        pace_changes=paces,
        code=code,
    )
    spec = with_crossing(spec, placement.uuid_of(rank))
    spec = replace(spec, inject=injection(spec))
    if links and not config.dry_run:
        _try_emulation()
    return spec


def _plan(config: Config, samples: int) -> Plan:
    plan: Plan
    if config.sampler != "seeded":
        plan = LoaderPlan.of(config, samples)
    elif config.adaptive_batch:
        plan = AdaptivePlan.of(config, samples)
    else:
        plan = Plan.of(config, samples)
    return with_same_masks(plan, config) if config.same_masks else plan


def caching_loader() -> Load:
    """For a sweep, whose runs mostly have the same data."""
    loaded: dict[str, Data] = {}

    def load(dataset: DatasetConfig, data_dir: str | None, gpu: str | None) -> Data:
        if (key := repr((dataset, data_dir, gpu))) not in loaded:
            loaded[key] = load_data(dataset, data_dir, gpu)
        return loaded[key]

    return load


@cache
def _try_emulation() -> None:
    with emulated_network([Link("trial", 1e9, 0)]):
        pass


def _refuse_small_shared_memory(config: Config, workload: Workload, ranks: int) -> None:
    batch = config.batch_size * prod(workload.data.shape) * workload.dtype.itemsize
    needed = ranks * config.loader_workers * _BATCHES_IN_FLIGHT * batch
    if needed and needed > (free := shutil.disk_usage(SHARED_MEMORY).free if SHARED_MEMORY.is_dir() else 0):
        raise BadInput(
            f"loader_workers={config.loader_workers} needs {needed / 1e6:,.1f} MB of /dev/shm, which has "
            f"{free / 1e6:,.1f} free. Enlarge it (docker run --shm-size=1g), or use loader_workers=0."
        )
