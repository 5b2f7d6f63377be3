"""Which processes a job consists of, where each runs, and where they meet."""

import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench.backends.base import Site
from bench.launch import allocator
from bench.launch.emulated.network import SHAPED, UNSHAPED, Network, address_of
from bench.launch.job import Job
from bench.launch.processes import Process, Send

_LOOPBACK = "127.0.0.1"
# BytePS binds Unix sockets in the scratch folder, and their paths end at 108 bytes.
_LONGEST_TEMPORARY_FOLDER = 50


@contextmanager
def site_of(job: Job) -> Iterator[Site]:
    parent = None if len(tempfile.gettempdir().encode()) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="lockstep-", dir=parent) as scratch, socket.socket() as holder:
        # Bound but not listening: the scheduler may bind it too, and the kernel gives it to no other run.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_LOOPBACK, 0))
        yield Site(
            interface=SHAPED if job.links else "lo",
            side_interface=UNSHAPED if job.links else "lo",
            addresses=tuple(address_of(host) if job.links else _LOOPBACK for host in range(job.hosts)),
            worker_hosts=job.worker_hosts,
            server_hosts=job.server_hosts,
            # An emulated host is new, so a port below those that the kernel hands out is free.
            free_port=9000 if job.links else holder.getsockname()[1],
            scratch=Path(scratch),
        )


def processes_of(
    job: Job, site: Site, work: Callable[[int, Send], None], network: Network | None = None
) -> list[Process]:
    def on(host: int) -> Callable[[], None] | None:
        return partial(network.spaces.enter, host) if network else None

    runtime = job.backend.runtime
    services = runtime.services(site) if runtime else []
    processes = [
        Process(s.name, s.command, {**s.environment, **allocator.VARIABLES}, on(s.host)) for s in services
    ]
    for rank, host in enumerate(site.worker_hosts):
        own = runtime.worker_environment(site, rank) if runtime else {}
        environment = {"GLOO_SOCKET_IFNAME": site.interface, **own}
        processes.append(Process(f"rank{rank}", partial(work, rank), environment, on(host)))
    return processes
