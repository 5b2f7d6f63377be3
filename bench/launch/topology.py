"""Which processes a job consists of, and where they meet."""

import socket
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from bench.backends.base import Site
from bench.launch.job import Job
from bench.launch.processes import Process, Send

_LOOPBACK = "127.0.0.1"
# BytePS binds Unix sockets in the scratch folder, and their paths end at 108 bytes.
_LONGEST_TEMPORARY_FOLDER = 50


@contextmanager
def local_site(job: Job) -> Iterator[Site]:
    parent = None if len(tempfile.gettempdir().encode()) <= _LONGEST_TEMPORARY_FOLDER else "/tmp"
    with tempfile.TemporaryDirectory(prefix="lockstep-", dir=parent) as scratch, socket.socket() as holder:
        # Bound but not listening: the scheduler may bind it too, and the kernel gives it to no other run.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((_LOOPBACK, 0))
        port = holder.getsockname()[1]
        yield Site("lo", (_LOOPBACK,) * job.processes, (_LOOPBACK,) * job.servers, port, Path(scratch))


def processes_of(job: Job, site: Site, work: Callable[[int, Send], None]) -> list[Process]:
    runtime = job.backend.runtime
    services = runtime.services(site) if runtime else []
    workers = [
        Process(
            f"rank{rank}",
            partial(work, rank),
            {"GLOO_SOCKET_IFNAME": site.interface}
            | (runtime.worker_environment(site, rank) if runtime else {}),
        )
        for rank in range(job.processes)
    ]
    return [Process(service.name, service.command, service.environment) for service in services] + workers
