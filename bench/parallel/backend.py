"""A backend: its engine, the processes that it needs besides the ranks, and what it can do."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import nn

from bench.config.factories import Factory
from bench.config.schema import Config
from bench.parallel.engine import EngineFactory, Sharding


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
    name: str
    host: int
    command: tuple[str, ...]
    environment: Mapping[str, str]


class Runtime(Protocol):
    """What a backend needs beyond torch."""

    def prepare(self, config: Config) -> dict[str, Any]:
        """Make it ready, or raise `BadInput`. Returns what the record should say of it."""

    def services(self, topology: Topology) -> list[Service]: ...

    def worker_environment(self, topology: Topology, rank: int) -> dict[str, str]: ...

    def shared_memory(self, topology: Topology) -> str:
        """A pattern for the files that the job's processes may leave in /dev/shm."""


def ring_traffic(ranks_per_node: Sequence[int]) -> float:
    return 2 * (sum(ranks_per_node) - 1)


@dataclass(frozen=True)
class Backend:
    engine: EngineFactory
    runtime: Runtime | None = None
    # How many whole gradients all ranks together must send in a step.
    traffic: Callable[[Sequence[int]], float] = field(default=ring_traffic)
    sends_for_each_rank: bool = False  # over the node's link, without first summing within the node
    # Whether only one rank of each node joins the ring, with that layout and transport.
    sums_within_nodes: Callable[[Sequence[int], str], bool] = lambda ranks_per_node, transport: False
    single_process: bool = False
    wraps_ddp: bool = False
    overlaps: bool = True  # it sends a gradient as soon as the backward pass has given it
    can_cross_barrier: bool = False
    can_sum: bool = True
    can_compress: bool = True
    error_feedback: bool = False
    factory: Factory | None = None  # the user's code
    sharding: Sharding = Sharding()
    uses_default_group: bool = False  # of torch's, which must then be on the real link
    takes_unused: bool = True  # it lets ranks use different parameters
    zeros_for_unused: bool = False  # it updates a parameter that no rank used as if its gradient were zero
    # What a model has that the library cannot take, each as words that follow "it".
    obstacles: Callable[[nn.Module, Sharding], Iterable[str]] = lambda model, sharding: ()
    always_broadcasts: bool = False  # the weights
    # Imports its library, for that type of device.
    load: Callable[[str], object] = lambda device: None
