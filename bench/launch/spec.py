"""From a config to a job that can start. All bad input is found here, before any worker exists."""

import platform
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from math import prod

import torch

from bench.backends.base import Backend, Wiring
from bench.backends.exact import exactly
from bench.backends.registry import backend_for
from bench.config.changes import PaceChange, pace_changes
from bench.config.links import Link, LinkChange, host_names, link_changes, links_of, server_hosts
from bench.config.schema import Config, DatasetConfig
from bench.errors import BadInput, Inapplicable
from bench.faults.catalogue import injection
from bench.launch.emulated.network import emulated_network
from bench.launch.pacing import timeline_for
from bench.launch.placement import Machine, Placement, place, this_machine
from bench.launch.preflight import preflight
from bench.system.releases import fetched
from bench.system.scratch import SHARED_MEMORY
from bench.training import adaptdl
from bench.training.parts import Parts
from bench.training.recipe import Recipe
from bench.workloads.adaptive import AdaptivePlan
from bench.workloads.data import Data
from bench.workloads.datasets import load_data
from bench.workloads.loaders import LoaderPlan
from bench.workloads.plan import Plan
from bench.workloads.workload import Workload

Load = Callable[[DatasetConfig, str | None, str | None], Data]
# A loader's process holds two batches ready, and one more is in use.
_BATCHES_IN_FLIGHT = 3


@dataclass(frozen=True)
class RunSpec:
    config: Config
    backend: Backend
    workload: Workload
    plan: Plan
    recipe: Recipe
    inject: Callable[[Parts], Parts]
    placement: Placement
    server_hosts: tuple[int, ...]
    links: Sequence[Link]
    link_changes: Sequence[LinkChange]
    pace_changes: Sequence[PaceChange]
    code: Mapping[str, str | None]  # the hash of each factory's module

    @property
    def worker_hosts(self) -> tuple[int, ...]:
        hosts = tuple(node for node, ranks in enumerate(self.config.ranks_per_node) for _ in range(ranks))
        return hosts[:1] if self.backend.single_process else hosts

    @property
    def hosts(self) -> list[str]:
        return host_names(self.config, self.server_hosts)

    @property
    def headline(self) -> str:
        config, ranks = self.config, self.config.world_size
        what, device = config.model.name, self.placement.device.upper()
        if not self.workload.timeline:  # a stand-in learns nothing from the data
            what += f" on {config.dataset.name}"
        return f"{what} under {config.backend.name}, {ranks} {device} rank{'s' * (ranks > 1)}"

    def from_step(self, step: int) -> "RunSpec":
        return replace(self, plan=replace(self.plan, first_step=step))

    def ranks_of(self, process: int) -> range:
        return range(self.config.world_size) if self.backend.single_process else range(process, process + 1)

    def parts(self, process: int) -> Parts:
        config = self.config
        wiring = Wiring(
            ranks=self.ranks_of(process),
            ranks_per_node=config.ranks_per_node,
            transport=self.placement.transport,
            sometimes_unused=self.workload.architecture.sometimes_unused,
            writes_parameters=self.workload.architecture.writes_parameters,
            half_precision=config.backend.compression == "fp16",
            bucket_mb=config.backend.bucket_mb,
            server_hosts=self.server_hosts,
            link_bytes_per_second=min((link.bits_per_second / 8 for link in self.links), default=None),
            link_delay=max((link.delay for link in self.links), default=0),
            broadcast_weights=self.workload.timeline is None,  # a stand-in's weights start as zeros
            powersgd_rank=config.backend.powersgd_rank,
        )
        attach = self.backend.attach
        if config.reduction == "exact":
            attach = exactly(attach, self.plan.divisor)
        return self.inject(Parts(self.plan, self.recipe.rate, attach, wiring))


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
    torch.set_num_threads(1)  # the user's code may compute here, and a thread pool does not survive a fork
    launcher, machines = cluster or (config.launcher, [this_machine()] * config.world_size)
    placement = place(config, launcher, machines, backend_for(config).single_process)
    data = load(config.dataset, config.data_dir, placement.uuid_of(rank))
    workload = Workload.of(config, data, on_gpu=bool(placement.gpus))
    gpus = [gpu.uuid for gpu in placement.gpus]
    backend = backend_for(config, gpus)
    kind = AdaptivePlan if config.adaptive_batch else Plan if config.sampler == "seeded" else LoaderPlan
    plan = kind.of(config, len(workload.data.train))
    recipe = Recipe.of(config, plan.progress)
    workload, code = preflight(
        config, workload, backend, recipe, plan.step(0).batches[0], placement.uuid_of(rank)
    )
    if backend.keeps_residuals and workload.architecture.has_scalars:
        raise Inapplicable(
            f"backend={config.backend.name} cannot take a parameter without an axis. Give it the shape (1,)."
        )
    _refuse_what_cannot_be_measured(config, workload, recipe)
    paces = pace_changes(config, plan.total_steps, len(placement.machines))
    servers = tuple(server_hosts(config)) if backend.runtime else ()
    hosts = host_names(config, servers)
    links, changes = links_of(config, hosts), link_changes(config, len(hosts), plan.total_steps)
    _refuse_small_shared_memory(config, workload, max(config.ranks_per_node) if cluster else len(machines))
    if config.paced and not workload.timeline and not config.dry_run:
        workload = workload.paced(timeline_for(config, workload, plan, placement.uuid_of(rank)))
    inject = injection(config, backend, workload, plan, recipe)
    if config.statistics == "adaptdl" and not config.dry_run:
        fetched(adaptdl.RELEASE)
    if links and not config.dry_run:
        _try_emulation()
    return RunSpec(
        config, backend, workload, plan, recipe, inject, placement, servers, links, changes, paces, code
    )


def remembering_loader() -> Load:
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


def _refuse_what_cannot_be_measured(config: Config, workload: Workload, recipe: Recipe) -> None:
    if config.test_every and (config.paced or workload.timeline or not len(workload.data.test)):
        raise BadInput(f"test_every={config.test_every:g} needs a real model and test samples. Leave it out.")
    if config.statistics == "adaptdl" and recipe.needs_norms:
        raise BadInput(
            f"statistics=adaptdl cannot serve lr_scaling={config.lr_scaling}. Leave one of them out."
        )
