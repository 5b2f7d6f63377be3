"""Where a job's processes are, and what a backend needs of the launcher besides the ranks."""

from collections.abc import Mapping, Sequence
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
    """A process that serves the ranks for as long as they run. A launcher starts and ends it."""

    name: str
    host: int
    command: tuple[str, ...]
    environment: Mapping[str, str]


class BackendRuntime(Protocol):
    """What a launcher must provide for a backend that runs on a library of its own.

    It is a hashable value, so that a sweep prepares equal ones only once.
    """

    def prepare(self) -> dict[str, Any]:
        """Build the library on this host or raise `BadInput`, and return what the record should say of it."""

    def services(self, topology: Topology) -> Sequence[Service]:
        """Return the processes to start besides the ranks."""

    def worker_environment(self, topology: Topology, rank: int) -> dict[str, str]:
        """Return the variables from which the library learns a rank's place in the job."""

    def shared_memory(self, topology: Topology) -> str | None:
        """Return a pattern for the files that the job's processes may leave in /dev/shm, if they use it."""
