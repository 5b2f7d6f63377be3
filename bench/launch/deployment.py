"""Which processes a run consists of, where each runs, and where they meet.

A `Launcher` makes a `Deployment` of a spec. Training, the contract and the network test differ only in the
worker function that they hand to `Deployment.run`, and each worker joins the others with `process_group`.
"""

import os
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed as dist

from bench.config.schema import Config
from bench.config.validate import Allocation
from bench.harness.workloads.data import Data
from bench.launch.emulation import SHAPED, UNSHAPED, Network, address_of, emulated_network, private_loopback
from bench.launch.prepare import prepare
from bench.launch.prepare_script import prepare_script
from bench.launch.processes import Process, WorkerPipe
from bench.launch.spec import RunSpec, ScriptSpec, Spec
from bench.launch.supervision import RemoteStatuses, run_processes
from bench.parallel.services import BackendRuntime, Topology
from bench.system import collectives
from bench.system.gpus import FIXED_WORKSPACE, NO_GPUS
from bench.system.heap import MALLOC_VARIABLES
from bench.system.processes import LOOPBACK, reserved_port
from bench.system.scratch import also_remove, scratch_folder
from bench.verify.replay.traffic import sent_by_connection

# Takes its rank, and its pipe to the launcher.
Worker = Callable[[int, WorkerPipe], None]


@dataclass(frozen=True)
class Deployment(Topology):
    """One launcher's view of a run. It starts `local_ranks`, and the services of `local_hosts`."""

    runtime: BackendRuntime | None
    host_names: Sequence[str]
    local_ranks: Container[int]
    local_hosts: Container[int]
    side_interface: str  # for bookkeeping and the verifier's evidence
    network: Network | None = None  # if it is emulated
    # On a cluster's lead, this has the other members run their processes, and log into the given folder.
    remote: Callable[[Path], AbstractContextManager[RemoteStatuses]] = lambda _: nullcontext(lambda _: [])
    # Where the ranks meet: a port on the first host, or else a file in `scratch`.
    store_port: int | None = None
    store_descriptor: int | None = None  # rank 0's listening socket
    # In a script's run only these ranks have a worker, which starts those up to the next one itself.
    supervisors: Container[int] | None = None

    def run(self, worker: Worker, logs: Path, timeout: float, receive: Callable[[Any], None]) -> None:
        """Run `worker` on every rank, beside the backend's services. `receive` gets the local messages."""
        hosts = list(zip(self.addresses, self.host_names, strict=True))
        with self.remote(logs) as remote_statuses:
            run_processes(self.processes(worker), logs, timeout, receive, hosts, remote_statuses)

    def processes(self, worker: Worker = lambda rank, send: None) -> list[Process]:
        """Return the services and the workers that this launcher starts."""
        processes = []
        if self.runtime:
            leftovers = self.runtime.shared_memory(self)
            if leftovers:
                also_remove(self.scratch, leftovers)
            processes += [
                Process(s.name, s.host, s.command, {**s.environment, **MALLOC_VARIABLES}, self._on(s.host))
                for s in self.runtime.services(self)
                if s.host in self.local_hosts
            ]
        for rank, host in enumerate(self.worker_hosts):
            body = partial(worker, rank)
            if rank in self.local_ranks and self.supervisors is None:
                processes.append(Process(f"rank{rank}", host, body, self.environment(rank), self._on(host)))
            elif rank in self.local_ranks and rank in (self.supervisors or ()):
                processes.append(Process(f"supervisor{host}", host, body, {}, self._on(host)))
        return processes

    def environment(self, rank: int) -> dict[str, str]:
        """Return the variables that are set for a rank."""
        for_gpus = {name: os.environ.get(name, value) for name, value in FIXED_WORKSPACE.items()}
        return {
            **(for_gpus if self.gpus else NO_GPUS),
            "TMPDIR": str(self.scratch),
            **self.link_variables(rank),
        }

    def link_variables(self, rank: int) -> dict[str, str]:
        """Return those by which a rank's libraries find the other ranks. The user's own for NCCL wins."""
        nccl = {"NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", f"={self.interface}")}
        return {
            **(nccl if self.gpus else {}),
            "GLOO_SOCKET_IFNAME": self.interface,
            **(self.runtime.worker_environment(self, rank) if self.runtime else {}),
        }

    def inherited_environment(self) -> dict[str, str]:
        """Return all the variables that the last rank would have here."""
        return {**os.environ, **self.environment(len(self.worker_hosts) - 1)}

    def _on(self, host: int) -> Callable[[], None] | None:
        return partial(self.network.enter, host) if self.network else None


class Launcher:
    """Starts runs on this machine alone. A cluster's `Lead` extends each step to the other members."""

    allocation: Allocation | None = None  # the nodes that another launcher has started

    def __init__(self) -> None:
        self._loaded: dict[str, Data] = {}

    def prepare(self, config: Config) -> Spec:
        return prepare_script(config) if config.script else prepare(config, self._loaded)

    def build(self, spec: Spec) -> dict[str, Any]:
        """Make ready what the backend needs beyond torch. Return what the record should say of it."""
        return spec.backend.runtime.prepare() if spec.backend.runtime else {}

    def deploy(self, spec: Spec) -> AbstractContextManager[Deployment]:
        return deploy_locally(spec)

    def is_healthy(self) -> bool:
        """Return whether it can still start a run."""
        return True


@contextmanager
def deploy_locally(spec: Spec) -> Iterator[Deployment]:
    """Deploy all of a run on this machine: on emulated hosts if it has links, and otherwise on loopback."""
    hosts = range(len(spec.hosts))
    with scratch_folder() as scratch, reserved_port(LOOPBACK) as port, _network_for(spec) as network:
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
            supervisors=[0] if spec.config.script else None,
        )


def _network_for(spec: Spec) -> AbstractContextManager[Network | None]:
    if spec.config.dry_run:
        return nullcontext()
    if spec.links:
        return emulated_network(spec.links, spec.time_scale)
    # A sandbox's own network would keep the script's ranks from the backend's services too.
    is_shut_in = isinstance(spec, ScriptSpec) and spec.is_contained and spec.backend.runtime
    return private_loopback(len(spec.hosts)) if is_shut_in else nullcontext()


@contextmanager
def process_group(spec: RunSpec, deployment: Deployment, rank: int) -> Iterator[set[str]]:
    """Join the other ranks, in a worker. Yield the connections that were open before the backend had any.

    The first group is on the side interface, and carries only bookkeeping and the verifier's evidence.
    """
    world, timeout = len(deployment.worker_hosts), collectives.COLLECTIVE_TIMEOUT
    store: dist.Store
    if deployment.store_port:
        address = deployment.addresses[0], deployment.store_port
        listener = None if rank else deployment.store_descriptor
        store = dist.TCPStore(*address, world, not rank, timeout, master_listen_fd=listener)
    else:
        store = dist.FileStore(str(deployment.scratch / "store"), world)
    os.environ["GLOO_SOCKET_IFNAME"] = deployment.side_interface
    dist.init_process_group("gloo", store=store, rank=rank, world_size=world, timeout=timeout)
    collectives.calm_event_threads()
    side_group = dist.group.WORLD
    own_connections = set(sent_by_connection())
    os.environ["GLOO_SOCKET_IFNAME"] = deployment.interface  # for the backend's groups
    if spec.backend.uses_default_group:
        dist.group.WORLD = collectives.new_group(spec.placement.transport)
    with collectives.using_group(side_group):
        yield own_connections
    if spec.placement.transport == "mpi":
        collectives.finalize_mpi()
