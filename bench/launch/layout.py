"""Lays out the hosts, links and options of a run, whether that trains in our own loop or in a script."""

import platform
from collections.abc import Sequence
from typing import TypedDict

from bench.config.changes import PaceChange, pace_changes
from bench.config.links import Link, LinkChange, host_names, link_changes, links_of, server_hosts
from bench.config.schema import Config
from bench.errors import BadInput
from bench.launch.placement import Machine, Placement, this_machine
from bench.parallel.engine import EngineConfig, OuterUpdate
from bench.parallel.registry import Backend

# The launcher that has started a job's ranks, and each rank's machine.
Cluster = tuple[str, Sequence[Machine]]


class SpecFields(TypedDict):
    """The fields of a `Spec` that do not depend on what is trained."""

    config: Config
    engine_config: EngineConfig
    backend: Backend
    placement: Placement
    links: Sequence[Link]
    link_changes: Sequence[LinkChange]
    pace_changes: Sequence[PaceChange]
    time_scale: float


def machines_of(config: Config, cluster: Cluster | None) -> Cluster:
    """Return the cluster, or else this machine for every rank. Refuse a run that cannot be made there."""
    if platform.system() != "Linux":
        raise BadInput(f"Lockstep trains on Linux, and this is {platform.system()}. Use a container or WSL.")
    if config.interface not in (None, "lo") and not cluster:
        raise BadInput(
            f"interface={config.interface} would have no effect: a run on one machine stays on loopback. "
            "Leave it out, or start the ranks with torchrun or srun."
        )
    return cluster or (config.launcher, [this_machine()] * config.world_size)


def lay_out(config: Config, backend: Backend, placement: Placement, steps: int) -> SpecFields:
    """Return the layout of a run of so many steps. `time_scale=auto` is left at 1, for its sweep to set."""
    paces = pace_changes(config, steps, len(placement.machines))
    servers = tuple(server_hosts(config)) if backend.has_servers else ()
    hosts = host_names(config, servers)
    links = links_of(config, hosts)
    engine_config = EngineConfig(
        ranks=range(config.world_size if backend.single_process else 1),
        ranks_per_node=config.ranks_per_node,
        ordered=backend.is_ordered(config.reduction, config.backend.compression, placement.transport),
        half_precision=config.backend.compression == "fp16",
        powersgd_rank=config.backend.powersgd_rank,
        ratio=config.backend.ratio,
        outer=OuterUpdate(config.backend.period, config.backend.outer_lr, config.backend.outer_momentum),
        bucket_mb=config.backend.bucket_mb,
        # As asked for, whatever the time scale, so that a backend cuts as it would on the real cluster.
        link_bytes_per_second=min((link.bits_per_second / 8 for link in links), default=None),
        link_delay=max((link.delay for link in links), default=0),
        sharding=backend.sharding,
        transport=placement.transport,
        server_hosts=servers,
        has_network=len(links) > 1 or len({machine.id for machine in placement.machines}) > 1,
    )
    return SpecFields(
        config=config,
        engine_config=engine_config,
        backend=backend,
        placement=placement,
        links=links,
        link_changes=link_changes(config, len(hosts), steps),
        pace_changes=paces,
        time_scale=1.0 if config.time_scale == "auto" else float(config.time_scale),
    )
