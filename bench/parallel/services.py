"""Where a job's processes are, and those that a backend needs besides the ranks."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path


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
