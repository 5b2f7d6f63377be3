"""The processes and variables of a BytePS job."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from bench.backends.base import Service, Site
from bench.backends.byteps import builder
from bench.backends.byteps.patching import PATCHES
from bench.backends.byteps.source import RELEASE
from bench.config.schema import Config
from bench.system.releases import Release

BUILD_VARIABLE = "LOCKSTEP_BYTEPS_BUILD"

# The user's own settings win. BytePS's defaults have four threads sum each tensor, spinning in between.
_DEFAULTS = {"BYTEPS_OMP_THREAD_PER_GPU": "1"}
_TUNED = {"BYTEPS_DIRECT": "1", "BYTEPS_ZMQ_NTHREADS": "1", "BYTEPS_SERVER_ENGINE_THREAD": "1"}


@dataclass(frozen=True)
class BytePS:
    # Tuned, each node is one BytePS worker and keys are placed by hand. Otherwise each rank is one.
    tuned: bool
    # The build for GPU tensors, in which a node's ranks together are one worker.
    cuda: bool = False
    release: Release = RELEASE

    @property
    def build(self) -> builder.Build:
        patches = [p for p in PATCHES if self.release == RELEASE or p.stem != "09-integral-type"]
        return builder.Build(self.release, patches, self.cuda)

    def prepare(self, config: Config) -> dict[str, Any]:
        builder.ensure_built(config.backend.archive, self.build)
        facts = {"version": self.release.version, "sha256": self.release.sha256}
        patches = [patch.stem for patch in self.build.patches]
        return {"byteps": facts | {"patches": patches, "build": "cuda" if self.cuda else "cpu"}}

    def services(self, site: Site) -> list[Service]:
        hosts = {"scheduler": 0} | {f"server{index}": host for index, host in enumerate(site.server_hosts)}
        # Importing it serves until the job ends. It needs no site-packages, and no torch.
        command = (sys.executable, "-S", "-P", "-c", "import byteps.server")
        path = {"PYTHONPATH": str(self.build.folder)}
        return [
            Service(name, host, command, self._shared(site, name.rstrip("0123456789"), host) | path)
            for name, host in hosts.items()
        ]

    def worker_environment(self, site: Site, rank: int) -> dict[str, str]:
        host = site.worker_hosts[rank]
        variables = self._shared(site, "worker", host) | {
            "DMLC_WORKER_ID": str(self._workers(site)[rank]),
            "BYTEPS_LOCAL_RANK": "0",
            "BYTEPS_LOCAL_SIZE": "1",
            "BYTEPS_FORCE_DISTRIBUTED": "1",  # or a single worker would skip the servers
            "BYTEPS_SOCKET_PATH": str(site.scratch / str(rank)),
            BUILD_VARIABLE: str(self.build.folder),
        }
        if self.cuda:
            node = [other for other, where in enumerate(site.worker_hosts) if where == host]
            variables |= {
                "BYTEPS_LOCAL_RANK": str(node.index(rank)),
                "BYTEPS_LOCAL_SIZE": str(len(node)),
                "BYTEPS_SOCKET_PATH": str(site.node_scratch / f"node{host}"),
                # BytePS takes a process's local rank for its GPU's number.
                "CUDA_VISIBLE_DEVICES": ",".join(f"GPU-{site.gpus[other]}" for other in node),
            }
        return variables

    def shared_memory(self, site: Site) -> str:
        return f"BytePS_*{site.addresses[0]}_{site.free_port}_*"

    def _workers(self, site: Site) -> Sequence[int]:
        """The BytePS worker that each rank is, or belongs to."""
        return site.worker_hosts if self.tuned or self.cuda else range(len(site.worker_hosts))

    def _shared(self, site: Site, role: str, host: int) -> dict[str, str]:
        defaults = _DEFAULTS | _TUNED if self.tuned else _DEFAULTS
        variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
            "DMLC_ROLE": role,
            "DMLC_PS_ROOT_URI": site.addresses[0],
            "DMLC_PS_ROOT_PORT": str(site.free_port),
            "DMLC_NUM_WORKER": str(len(set(self._workers(site)))),
            "DMLC_NUM_SERVER": str(len(site.server_hosts)),
            "DMLC_NODE_HOST": site.addresses[host],
            "DMLC_INTERFACE": site.interface,
        }
        if self.tuned:  # so that a key's server, and that server's host, are known
            variables["BYTEPS_KEY_HASH_FN"] = "naive"
            variables["BYTEPS_ORDERED_HOSTS"] = ",".join(dict.fromkeys(site.addresses))
        return variables
