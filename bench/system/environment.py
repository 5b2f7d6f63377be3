"""What a record says of the machine: its hardware, its software, and how busy other programs kept it.

Records get published, so nothing here identifies a user.
"""

import hashlib
import json
import os
import platform
import re
import subprocess
import time
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

import bench

# They are named one by one, because other variables with these prefixes hold paths, addresses or keys.
_SETTINGS = re.compile(
    r"NCCL_(ALGO|PROTO|BUFFSIZE|DEBUG|NTHREADS|(IB|P2P|SHM)_DISABLE|(MIN|MAX)_NCHANNELS|SOCKET_IFNAME)"
    r"|GLOO_(SOCKET_IFNAME|DEVICE_TRANSPORT)"
    r"|BYTEPS_(PARTITION_BYTES|SCHEDULING_CREDIT|KEY_HASH_FN|ENABLE_ASYNC|ENABLE_MIXED_MODE|MIXED_MODE_BOUND"
    r"|RANK_ORDER|FORCE_DISTRIBUTED|LOCAL_SIZE|OMP_THREAD_PER_GPU|ZMQ_NTHREADS|NCCL_GROUP_SIZE|THREADPOOL_SIZE"
    r"|SERVER_(ENGINE_THREAD|ENGINE_BLOCKING|ENABLE_SCHEDULE))"
    r"|HOROVOD_(FUSION_THRESHOLD|CYCLE_TIME|CACHE_CAPACITY|THREAD_AFFINITY|AUTOTUNE(_WARMUP_SAMPLES"
    r"|_STEPS_PER_SAMPLE|_BAYES_OPT_MAX_SAMPLES|_GAUSSIAN_PROCESS_NOISE)?)"
)
# The kernel counts CPU time in hundredths of a second, so a shorter span would give mostly noise.
_LEAST_SECONDS = 0.25


@cache
def machine() -> dict[str, Any]:
    """Return the versions of the software and the size of the hardware."""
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
    """Name the CPU with its numbers, since a hypervisor may give generations one name, and Arm none."""
    facts = dict(re.findall(r"^(.+?)[ \t]*: (.+)", cpuinfo.partition("\n\n")[0], flags=re.MULTILINE))
    keys = ("cpu family", "model", "CPU implementer", "CPU part")
    numbers = ", ".join(f"{key.split()[-1]} {facts[key]}" for key in keys if key in facts)
    name: str = facts.get("model name", platform.machine())
    return f"{name} ({numbers})" if numbers else name


def settings(variables: Mapping[str, str]) -> dict[str, str]:
    """Return those of the environment variables that tune NCCL, gloo, BytePS or Horovod."""
    return {name: value for name, value in sorted(variables.items()) if _SETTINGS.fullmatch(name)}


def _commit() -> str | None:
    """Return the commit that Lockstep runs from, with a hash of any changes to its code."""
    root = Path(bench.__file__).parent.parent
    if (root / ".git").exists() and (root / "conf").is_dir():
        with suppress(OSError):
            commit = _git(root, "rev-parse", "--verify", "--quiet", "HEAD")
            # New results or docs, which `make results` writes as it goes, are no other code.
            code = ("--", "bench", "conf")
            changes = _git(root, "status", "--porcelain", *code)
            changes += _git(root, "diff", "--no-ext-diff", "HEAD", *code)
            dirty = f"-dirty-{hashlib.sha256(changes.encode()).hexdigest()[:8]}" if changes else ""
            return commit + dirty if commit else None
    with suppress(metadata.PackageNotFoundError):
        origin = json.loads(metadata.distribution("lockstep-bench").read_text("direct_url.json") or "{}")
        return origin.get("vcs_info", {}).get("commit_id")  # type: ignore[no-any-return]
    return None


def _git(root: Path, *arguments: str) -> str:
    command = ["git", "--no-optional-locks", "-C", str(root), *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace").stdout.strip()


class OtherPrograms:
    """Measures how much of this process's cores is used by programs other than it and its descendants.

    Call `sample` now and then, once all the descendants have started.
    """

    def __init__(self) -> None:
        self._ours: list[psutil.Process] = []
        # The first sample and the latest: when it was taken, and the others' seconds of CPU until then.
        self._samples: list[tuple[float, float]] = []

    def sample(self) -> None:
        # Once a descendant has gone, its seconds would pass for another program's. So the samples end there.
        with suppress(psutil.Error, IndexError):
            self._ours = self._ours or [psutil.Process(), *psutil.Process().children(recursive=True)]
            cores = psutil.cpu_times(percpu=True)
            # Interrupts are left out, since they move the run's own packets.
            busy = sum(cores[n].user + cores[n].nice + cores[n].system for n in os.sched_getaffinity(0))
            times = (process.cpu_times() for process in self._ours)
            own = sum(t.user + t.system + t.children_user + t.children_system for t in times)
            self._samples[1:] = [(time.monotonic(), busy - own)]

    @property
    def cores(self) -> float | None:
        """Return how many cores other programs kept busy on average, or None if the time was too short."""
        if len(self._samples) < 2:
            return None
        (start, before), (end, after) = self._samples
        return (after - before) / (end - start) if end - start >= _LEAST_SECONDS else None
