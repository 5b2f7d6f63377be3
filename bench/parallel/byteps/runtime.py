"""The processes and variables of a BytePS job.

A job has one scheduler, through which all others find each other, and some servers. Every process learns its
role and the job's shape from environment variables.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from bench.parallel.byteps import builder
from bench.parallel.services import Service, Topology

BUILD_VARIABLE = "LOCKSTEP_BYTEPS_BUILD"

# The user's own settings win. BytePS's defaults have four threads sum each tensor, spinning in between.
_DEFAULTS = {"BYTEPS_OMP_THREAD_PER_GPU": "1"}
_TUNED = {"BYTEPS_ZMQ_NTHREADS": "1", "BYTEPS_SERVER_ENGINE_THREAD": "1"}


@dataclass(frozen=True)
class Runtime:
    """What a launcher must provide for the three BytePS backends, besides the ranks."""

    # Tuned, each node is one BytePS worker and keys are placed by hand. Otherwise each rank is one.
    tuned: bool
    # In the build for GPU tensors, a node's ranks together are one worker.
    build: builder.Build = field(default_factory=builder.Build)
    archive: str | None = None  # the user's own copy of the release

    def prepare(self) -> dict[str, Any]:
        """Build BytePS or raise `BadInput`, and return what the record should say of it."""
        builder.ensure_built(self.archive, self.build)
        facts = {"version": self.build.release.version, "sha256": self.build.release.sha256}
        patches = [patch.stem for patch in self.build.patches]
        return {"byteps": facts | {"patches": patches, "build": "cuda" if self.build.cuda else "cpu"}}

    def services(self, topology: Topology) -> list[Service]:
        processes = [("scheduler", "scheduler", 0)]
        processes += [(f"server{n}", "server", host) for n, host in enumerate(topology.server_hosts)]
        # Importing it serves until the job ends. It needs no site-packages, and no torch.
        command = (sys.executable, "-S", "-P", "-c", "import byteps.server")
        path = {"PYTHONPATH": str(self.build.folder)}
        return [
            Service(name, host, command, self._variables(topology, role, host) | path)
            for name, role, host in processes
        ]

    def worker_environment(self, topology: Topology, rank: int) -> dict[str, str]:
        host = topology.worker_hosts[rank]
        variables = self._variables(topology, "worker", host) | {
            "DMLC_WORKER_ID": str(self._workers(topology)[rank]),
            "BYTEPS_LOCAL_RANK": "0",
            "BYTEPS_LOCAL_SIZE": "1",
            "BYTEPS_FORCE_DISTRIBUTED": "1",  # or a single worker would skip the servers
            "BYTEPS_SOCKET_PATH": str(topology.scratch / str(rank)),
            BUILD_VARIABLE: str(self.build.folder),
        }
        if self.build.cuda:
            node = [other for other, where in enumerate(topology.worker_hosts) if where == host]
            variables |= {
                "BYTEPS_LOCAL_RANK": str(node.index(rank)),
                "BYTEPS_LOCAL_SIZE": str(len(node)),
                "BYTEPS_SOCKET_PATH": str(topology.node_scratch / f"node{host}"),
                # BytePS takes a process's local rank for its GPU's number.
                "CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{topology.gpus[other]}" for other in node),
            }
        return variables

    def shared_memory(self, topology: Topology) -> str:
        """Return a pattern for the files that the job's processes may leave in /dev/shm."""
        return f"BytePS_*{topology.addresses[0]}_{topology.free_port}_*"

    def _workers(self, topology: Topology) -> Sequence[int]:
        """Return the BytePS worker that each rank is, or belongs to."""
        return topology.worker_hosts if self.tuned or self.build.cuda else range(len(topology.worker_hosts))

    def _variables(self, topology: Topology, role: str, host: int) -> dict[str, str]:
        """Return the variables that every process of the job has."""
        defaults = _DEFAULTS | _TUNED if self.tuned else _DEFAULTS
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
            "DMLC_ROLE": role,
            "DMLC_PS_ROOT_URI": topology.addresses[0],
            "DMLC_PS_ROOT_PORT": str(topology.free_port),
            "DMLC_NUM_WORKER": str(len(set(self._workers(topology)))),
            "DMLC_NUM_SERVER": str(len(topology.server_hosts)),
            "DMLC_NODE_HOST": topology.addresses[host],
            "DMLC_INTERFACE": topology.interface,
        }
        if self.tuned:  # so that each server's host, and the order in which it adds, are known
            variables["BYTEPS_RANK_ORDER"] = "1"
            variables["BYTEPS_ORDERED_HOSTS"] = ",".join(dict.fromkeys(topology.addresses))
        return variables
