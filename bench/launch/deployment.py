"""Which processes a run consists of, where each runs, and where they meet."""

import os
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from bench.launch.cluster.addresses import LOOPBACK
from bench.launch.cluster.member import Follower
from bench.launch.cluster.messages import Start
from bench.launch.emulated.network import SHAPED, UNSHAPED, Network, address_of, emulated_network
from bench.launch.processes import Process, WorkerPipe
from bench.launch.spec import RunSpec
from bench.launch.supervision import run_processes
from bench.parallel.backend import Runtime, Topology
from bench.system import allocator
from bench.system.gpus import FIXED_WORKSPACE, NO_GPUS
from bench.system.ports import reserved_port
from bench.system.scratch import also_remove, scratch_folder

# Takes its rank.
Worker = Callable[[int, WorkerPipe], None]


@dataclass(frozen=True)
class Deployment(Topology):
    """One launcher's view of a run. It starts `local_ranks`, and the services of `local_hosts`."""

    runtime: Runtime | None
    host_names: Sequence[str]
    local_ranks: Container[int]
    local_hosts: Container[int]
    side_interface: str  # for bookkeeping and the verifier's evidence
    network: Network | None = None
    remote_starts: Mapping[Follower, Start] | None = None  # only on a cluster's lead
    # Where the ranks meet: a port on the first host, or else a file in `scratch`.
    store_port: int | None = None
    store_descriptor: int | None = None  # rank 0's listening socket

    def run(self, worker: Worker, logs: Path, timeout: float, receive: Callable[[object], None]) -> None:
        hosts = list(zip(self.addresses, self.host_names, strict=True))
        run_processes(self.processes(worker), logs, timeout, receive, self.remote_starts, hosts)

    def processes(self, worker: Worker = lambda rank, send: None) -> list[Process]:
        processes = []
        if self.runtime:
            also_remove(self.scratch, self.runtime.shared_memory(self))
            processes += [
                Process(s.name, s.host, s.command, {**s.environment, **allocator.VARIABLES}, self._on(s.host))
                for s in self.runtime.services(self)
                if s.host in self.local_hosts
            ]
        for rank, host in enumerate(self.worker_hosts):
            if rank in self.local_ranks:
                body = partial(worker, rank)
                processes.append(Process(f"rank{rank}", host, body, self.environment(rank), self._on(host)))
        return processes

    def environment(self, rank: int) -> dict[str, str]:
        defaults = {"NCCL_SOCKET_IFNAME": f"={self.interface}", **FIXED_WORKSPACE}
        for_gpus = {name: os.environ.get(name, value) for name, value in defaults.items()}  # the user's win
        return {
            **(for_gpus if self.gpus else NO_GPUS),
            "GLOO_SOCKET_IFNAME": self.interface,
            "TMPDIR": str(self.scratch),
            **(self.runtime.worker_environment(self, rank) if self.runtime else {}),
        }

    def inherited_environment(self) -> dict[str, str]:
        """All the variables that the last rank would have here."""
        return {**os.environ, **self.environment(len(self.worker_hosts) - 1)}

    def _on(self, host: int) -> Callable[[], None] | None:
        return partial(self.network.spaces.enter, host) if self.network else None


@contextmanager
def deploy_locally(spec: RunSpec) -> Iterator[Deployment]:
    hosts = range(len(spec.hosts))
    emulation = emulated_network(spec.links) if spec.links and not spec.config.dry_run else nullcontext()
    with scratch_folder() as scratch, reserved_port(LOOPBACK) as port, emulation as network:
        yield Deployment(
            interface=SHAPED if spec.links else "lo",
            addresses=tuple(address_of(host) if spec.links else LOOPBACK for host in hosts),
            worker_hosts=spec.worker_hosts,
            server_hosts=spec.server_hosts,
            # An emulated host is new, so a port below those that the kernel hands out is free.
            free_port=9000 if spec.links else port,
            scratch=scratch,
            node_scratch=scratch,
            gpus=tuple(gpu.uuid for gpu in spec.placement.gpus),
            runtime=spec.backend.runtime,
            host_names=spec.hosts,
            local_ranks=range(len(spec.worker_hosts)),
            local_hosts=hosts,
            side_interface=UNSHAPED if spec.links else "lo",
            network=network,
        )
