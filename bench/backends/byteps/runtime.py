"""The processes and variables of a BytePS job. Each rank is one BytePS worker."""

import os
import sys
from typing import Any

from bench.backends.base import Service, Site
from bench.backends.byteps import builder
from bench.backends.byteps.patching import PATCHES
from bench.backends.byteps.source import RELEASE
from bench.config.schema import Config

BUILD_VARIABLE = "LOCKSTEP_BYTEPS_BUILD"

# The user's own settings win. BytePS's defaults have four threads sum each tensor, spinning in between.
_DEFAULTS = {"BYTEPS_OMP_THREAD_PER_GPU": "1"}


class BytePS:
    def prepare(self, config: Config) -> dict[str, Any]:
        builder.ensure_built(config.backend.archive)
        patches = [patch.stem for patch in PATCHES]
        return {"byteps": {"version": RELEASE.version, "sha256": RELEASE.sha256, "patches": patches}}

    def services(self, site: Site) -> list[Service]:
        hosts = {"scheduler": site.worker_addresses[0]}
        hosts |= {f"server{index}": address for index, address in enumerate(site.server_addresses)}
        return [
            Service(
                name,
                # Importing it serves until the job ends. It needs no site-packages, and no torch.
                (sys.executable, "-S", "-P", "-c", "import byteps.server"),
                _shared(site, name.rstrip("0123456789"), address)
                | {"PYTHONPATH": str(builder.build_folder())},
            )
            for name, address in hosts.items()
        ]

    def worker_environment(self, site: Site, rank: int) -> dict[str, str]:
        return _shared(site, "worker", site.worker_addresses[rank]) | {
            "DMLC_WORKER_ID": str(rank),
            "BYTEPS_LOCAL_RANK": "0",
            "BYTEPS_LOCAL_SIZE": "1",
            "BYTEPS_FORCE_DISTRIBUTED": "1",  # or a single worker would skip the servers
            "BYTEPS_SOCKET_PATH": str(site.scratch / str(rank)),
            BUILD_VARIABLE: str(builder.build_folder()),
        }


def _shared(site: Site, role: str, address: str) -> dict[str, str]:
    return {name: os.environ.get(name, value) for name, value in _DEFAULTS.items()} | {
        "DMLC_ROLE": role,
        "DMLC_PS_ROOT_URI": site.worker_addresses[0],
        "DMLC_PS_ROOT_PORT": str(site.free_port),
        "DMLC_NUM_WORKER": str(len(site.worker_addresses)),
        "DMLC_NUM_SERVER": str(len(site.server_addresses)),
        "DMLC_NODE_HOST": address,
        "DMLC_INTERFACE": site.interface,
    }
