"""What a launcher can see of a process from outside."""

import socket
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

# What a worker may be doing, in the order in which it does so. The middle ones come again for each step.
STAGES = (
    *("start-up", "data", "forward", "backward", "exchange", "optimizer", "bookkeeping", "end"),
    "network",
)


@dataclass
class ProcessStatus:
    name: str
    host: int
    is_worker: bool
    exitcode: int | None = None  # negative for a signal
    error: str | None = None
    error_at: float = 0
    # Only in a detailed status.
    step: int = 0
    stage: int = 0
    stopped: bool = False
    unacknowledged: list[str] = field(default_factory=list)


def is_stopped(pid: int) -> bool:
    with suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def unacknowledged_addresses(pid: int) -> list[str]:
    """The addresses to which the process has sent bytes that are not acknowledged."""
    open_files, found = set(), set()
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                open_files.add(str(descriptor.readlink()))
        for line in Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]:
            _, _, remote, _, queues, _, _, _, _, inode, *_ = line.split()
            if f"socket:[{inode}]" in open_files and int(queues.partition(":")[0], 16):
                found.add(socket.inet_ntoa(int(remote.partition(":")[0], 16).to_bytes(4, sys.byteorder)))
    return sorted(found)
