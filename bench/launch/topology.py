"""Which processes a job consists of, where each runs, and where they meet."""

import os
import socket
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

from bench.backends.base import Runtime, Site
from bench.launch.emulated.network import SHAPED, UNSHAPED, Network, address_of
from bench.launch.processes import Outbox, Process
from bench.launch.spec import RunSpec
from bench.system import allocator
from bench.system.gpus import FIXED_WORKSPACE, NO_GPUS
from bench.system.scratch import also_remove, scratch_folder

LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Share:
    """The part of a job that one of a cluster's launchers starts: some ranks, and some hosts' services."""

    ranks: Container[int]
    hosts: Container[int]


@contextmanager
def reserved_port(address: str) -> Iterator[int]:
    """Bound but not listening: BytePS's scheduler may bind it too, and no other run is given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        yield holder.getsockname()[1]


@contextmanager
def site_of(spec: RunSpec) -> Iterator[Site]:
    """For a job on this machine."""
    with scratch_folder() as scratch, reserved_port(LOOPBACK) as port:
        yield Site(
            interface=SHAPED if spec.links else "lo",
            side_interface=UNSHAPED if spec.links else "lo",
            addresses=tuple(address_of(host) if spec.links else LOOPBACK for host in range(len(spec.hosts))),
            worker_hosts=spec.worker_hosts,
            server_hosts=spec.server_hosts,
            # An emulated host is new, so a port below those that the kernel hands out is free.
            free_port=9000 if spec.links else port,
            scratch=scratch,
            node_scratch=scratch,
            gpus=tuple(gpu.uuid for gpu in spec.placement.gpus),
        )


def processes_of(
    runtime: Runtime | None,
    site: Site,
    work: Callable[[int, Outbox], None],
    network: Network | None = None,
    share: Share | None = None,
) -> list[Process]:
    def on(host: int) -> Callable[[], None] | None:
        return partial(network.spaces.enter, host) if network else None

    if runtime:
        also_remove(site.scratch, runtime.shared_memory(site))
    processes = [
        Process(s.name, s.host, s.command, {**s.environment, **allocator.VARIABLES}, on(s.host))
        for s in (runtime.services(site) if runtime else [])
        if not share or s.host in share.hosts
    ]
    for rank, host in enumerate(site.worker_hosts):
        if not share or rank in share.ranks:
            own = runtime.worker_environment(site, rank) if runtime else {}
            variables = {"GLOO_SOCKET_IFNAME": site.interface, "TMPDIR": str(site.scratch), **own}
            processes.append(
                Process(f"rank{rank}", host, partial(work, rank), _gpu_variables(site) | variables, on(host))
            )
    return processes


def _gpu_variables(site: Site) -> dict[str, str]:
    if not site.gpus:
        return NO_GPUS
    defaults = {"NCCL_SOCKET_IFNAME": f"={site.interface}", **FIXED_WORKSPACE}  # the user's own settings win
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
