"""What a backend needs besides its ranks, such as BytePS's servers. A launcher starts and ends them."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol


@dataclass(frozen=True)
class Topology:
    """Where a run's processes are."""

    interface: str
    addresses: tuple[str, ...]  # by host
    worker_hosts: tuple[int, ...]  # by rank
    server_hosts: tuple[int, ...]
    free_port: int  # on the first host
    scratch: Path
    node_scratch: Path  # that of the launcher which started the node's first rank
    gpus: tuple[str, ...]  # their UUIDs, by rank


@dataclass(frozen=True)
class Service:
    """A process that serves the ranks for as long as they run."""

    name: str
    host: int
    command: tuple[str, ...]
    environment: Mapping[str, str]


class Runtime(Protocol):
    """A library that must be built, and whose job has processes and variables of its own."""

    def prepare(self) -> dict[str, Any]:
        """Make it ready or raise `BadInput`, and return what the record should say of it."""

    def services(self, topology: Topology) -> list[Service]: ...

    def worker_environment(self, topology: Topology, rank: int) -> dict[str, str]: ...

    def shared_memory(self, topology: Topology) -> str:
        """Return a pattern for the files that the job's processes may leave in /dev/shm."""
