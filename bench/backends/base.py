"""What a backend is. Its contract: after `finish_gradients()` every gradient is the mean over the ranks."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch import Tensor, nn
from torch.optim import Optimizer

from bench.config.factories import Factory
from bench.config.schema import Config


class Replica(Protocol):
    """A model attached to a backend, on one rank."""

    @property
    def model(self) -> Callable[..., Any]:
        """What the forward pass must call."""

    @property
    def optimizer(self) -> Optimizer: ...

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        """Encloses one micro-batch's forward and backward pass.

        The step's first forward pass sees rank 0's buffers. The exchange may begin during the last.
        """

    def finish_gradients(self) -> None:
        """Exchange whatever is not yet exchanged, also on a rank that had no micro-batch.

        A gradient that some ranks lack counts as zero there. One that all lack stays None.
        """


class KeepsResiduals(Protocol):
    """A lossy replica that carries what it left out into its next step."""

    def residuals(self) -> Sequence[Tensor | None]:
        """One for each trainable parameter. They must not be changed in place later."""

    def memory(self) -> dict[str, Tensor]:
        """All that it carries from step to step, which a checkpoint reads and writes in place."""


@dataclass(frozen=True)
class Wiring:
    """How one process's replica is connected to the others."""

    ranks: range  # the ranks that this process plays
    ranks_per_node: tuple[int, ...]
    transport: str = "gloo"
    sometimes_unused: bool = False  # finding unused parameters costs an exchange, so a model declares them
    writes_parameters: bool = False  # in the forward pass
    average: bool = True  # or else leave the sum
    half_precision: bool = False
    powersgd_rank: int = 1
    bucket_mb: float | None = None  # None leaves it to the backend
    server_hosts: tuple[int, ...] = ()  # the nodes are the first hosts
    link_bytes_per_second: float | None = None  # of the slowest link, where it is known
    link_delay: float = 0
    broadcast_weights: bool = True
    broadcast_buffers: bool = True

    @property
    def world_size(self) -> int:
        return sum(self.ranks_per_node)


Attach = Callable[[nn.Module, Optimizer, Wiring], AbstractContextManager[Replica]]


@dataclass(frozen=True)
class Site:
    """Where a run's processes are."""

    interface: str
    side_interface: str  # for bookkeeping and the checker's evidence
    addresses: tuple[str, ...]  # by host
    worker_hosts: tuple[int, ...]  # by rank
    server_hosts: tuple[int, ...]
    free_port: int  # on the first host
    scratch: Path
    node_scratch: Path  # that of the launcher which started the node's first rank
    gpus: tuple[str, ...] = ()  # their UUIDs, by rank
    # Where the ranks meet: a port on the first host, or else a file in `scratch`.
    store_port: int | None = None
    store_descriptor: int | None = None  # rank 0's listening socket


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

    def services(self, site: Site) -> list[Service]: ...

    def worker_environment(self, site: Site, rank: int) -> dict[str, str]: ...

    def shared_memory(self, site: Site) -> str:
        """A pattern for the files that the job's processes may leave in /dev/shm."""


def ring_traffic(ranks_per_node: Sequence[int]) -> float:
    return 2 * (sum(ranks_per_node) - 1)


@dataclass(frozen=True)
class Backend:
    attach: Attach
    runtime: Runtime | None = None
    # How many whole gradients all ranks together must send in a step.
    traffic: Callable[[Sequence[int]], float] = field(default=ring_traffic)
    sends_for_each_rank: bool = False  # over the node's link, without first summing within the node
    single_process: bool = False
    wraps_ddp: bool = False
    overlaps: bool = True  # it sends a gradient as soon as the backward pass has given it
    can_sum: bool = True
    can_compress: bool = True
    keeps_residuals: bool = False
    plug_in: Factory | None = None  # the user's own code
