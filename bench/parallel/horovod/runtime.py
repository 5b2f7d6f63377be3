"""The variables of a Horovod job, as `horovodrun --gloo` would set them. Its only processes are ranks."""

from dataclasses import dataclass, field
from typing import Any

from bench.parallel.horovod.builder import HorovodBuild
from bench.parallel.services import Service, Topology
from bench.system.collectives import COLLECTIVE_TIMEOUT

BUILD_VARIABLE = "LOCKSTEP_HOROVOD_BUILD"
ADDRESS_VARIABLE = "HOROVOD_GLOO_RENDEZVOUS_ADDR"
PORT_VARIABLE = "HOROVOD_GLOO_RENDEZVOUS_PORT"


@dataclass(frozen=True)
class HorovodRuntime:
    """What a launcher must provide for `backend=horovod`. Any other HOROVOD_* variable is inherited."""

    fusion_mb: float | None = None  # None leaves it to the user's variable, or else to Horovod
    archive: str | None = None  # the user's own copy of the release
    build: HorovodBuild = field(default_factory=HorovodBuild)

    def prepare(self) -> dict[str, Any]:
        self.build.ensure(self.archive)
        return {"horovod": self.build.facts()}

    def services(self, topology: Topology) -> list[Service]:
        return []

    def shared_memory(self, topology: Topology) -> None:
        return None

    def worker_environment(self, topology: Topology, rank: int) -> dict[str, str]:
        hosts = topology.worker_hosts
        host = hosts[rank]
        local_rank = hosts[:rank].count(host)
        # Horovod's cross group joins the ranks that have the same place on their nodes.
        cross = [other for other in dict.fromkeys(hosts) if hosts.count(other) > local_rank]
        variables = {
            "HOROVOD_RANK": rank,
            "HOROVOD_SIZE": len(hosts),
            "HOROVOD_LOCAL_RANK": local_rank,
            "HOROVOD_LOCAL_SIZE": hosts.count(host),
            "HOROVOD_CROSS_RANK": cross.index(host),
            "HOROVOD_CROSS_SIZE": len(cross),
            "HOROVOD_HOSTNAME": f"node{host}",  # only a label, by which a node's ranks find each other
            "HOROVOD_CONTROLLER": "gloo",
            "HOROVOD_CPU_OPERATIONS": "gloo",
            "HOROVOD_ELASTIC": 0,
            "HOROVOD_GLOO_IFACE": topology.interface,
            "HOROVOD_GLOO_TIMEOUT_SECONDS": int(COLLECTIVE_TIMEOUT.total_seconds()),
            ADDRESS_VARIABLE: topology.addresses[0],
            PORT_VARIABLE: topology.free_port,
            BUILD_VARIABLE: self.build.folder,
        }
        if self.fusion_mb is not None:
            variables["HOROVOD_FUSION_THRESHOLD"] = int(self.fusion_mb * 2**20)
        return {name: str(value) for name, value in variables.items()}
