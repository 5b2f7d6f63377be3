"""What a record says of the machine and the software. Nothing here identifies a user."""

import hashlib
import json
import os
import platform
import re
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import bench

# Named one by one, because other variables with these prefixes hold paths, addresses or keys.
_SETTINGS = re.compile(
    r"NCCL_(ALGO|PROTO|BUFFSIZE|DEBUG|NTHREADS|(IB|P2P|SHM)_DISABLE|(MIN|MAX)_NCHANNELS|SOCKET_IFNAME)"
    r"|GLOO_(SOCKET_IFNAME|DEVICE_TRANSPORT)"
    r"|BYTEPS_(PARTITION_BYTES|SCHEDULING_CREDIT|KEY_HASH_FN|ENABLE_ASYNC|ENABLE_MIXED_MODE|MIXED_MODE_BOUND"
    r"|DIRECT|FORCE_DISTRIBUTED|LOCAL_SIZE|OMP_THREAD_PER_GPU|ZMQ_NTHREADS|NCCL_GROUP_SIZE|THREADPOOL_SIZE"
    r"|SERVER_(ENGINE_THREAD|ENGINE_BLOCKING|ENABLE_SCHEDULE))"
)


@cache
def machine() -> dict[str, Any]:
    return {
        "lockstep": bench.__version__,
        "commit": _commit(),
        "python": platform.python_version(),
        **{name: metadata.version(name) for name in ("torch", "torchvision", "numpy")},
        "system": f"{platform.system()} {platform.release().partition('-')[0]} {platform.machine()}",
        "cpu": cpu_name(Path("/proc/cpuinfo").read_text()),
        "cores": len(os.sched_getaffinity(0)),
        "memory_bytes": psutil.virtual_memory().total,
    }


def cpu_name(cpuinfo: str) -> str:
    """With its numbers, since a hypervisor may give several generations one name, and Arm gives none."""
    facts = dict(re.findall(r"^(.+?)[ \t]*: (.+)", cpuinfo.partition("\n\n")[0], flags=re.MULTILINE))
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = ", ".join(f"{key.split()[-1]} {facts[key]}" for key in keys if key in facts)
    name: str = facts.get("model name", platform.machine())
    return f"{name} ({numbers})" if numbers else name


def settings(variables: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in sorted(variables.items()) if _SETTINGS.fullmatch(name)}


def _commit() -> str | None:
    root = Path(bench.__file__).parent.parent
    if (root / ".git").exists() and (root / "conf").is_dir():
        with suppress(OSError):
            commit = _git(root, "rev-parse", "--verify", "--quiet", "HEAD")
            # New results or docs, which `make results` writes as it goes, are no other code.
            code = ("--", "bench", "conf")
            changes = _git(root, "status", "--porcelain", *code) + _git(
                root, "diff", "--no-ext-diff", "HEAD", *code
            )
            dirty = f"-dirty-{hashlib.sha256(changes.encode()).hexdigest()[:8]}" if changes else ""
            return commit + dirty if commit else None
    with suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("lockstep-bench").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")  # type: ignore[no-any-return]
    return None


def _git(root: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.strip()
