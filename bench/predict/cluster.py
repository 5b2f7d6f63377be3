"""What a prediction is about: the cluster, the backend's settings, and the model's constants."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Self

# What the backends can do. Their registry says the same, but needs torch.
CAN_CROSS = ("bucketed", "byteps")  # the barrier between steps
CAN_ORDER = (*CAN_CROSS, "allreduce", "ddp", "zero", "fsdp")
TAKE_SPARSE = (*CAN_CROSS, "allreduce", "ddp")
WRAPPERS = ("byteps_optimizer", "byteps_ddp")  # BytePS's own, which send each tensor by itself


class Fabric(StrEnum):
    """What carries the bytes between hosts."""

    TCP = "tcp"
    RDMA = "rdma"
    EMULATED = "emulated"


@dataclass(frozen=True)
class Constants:
    """The numbers that a calibration fits. The defaults are where it starts."""

    # The shares of a link's rate that carry gradients.
    ring_share: float = 0.95
    server_share: float = 0.9
    wrapper_share: float = 0.5
    # Headers: for each hop of a ring, and for each server that a message is shared among.
    hop_bytes: float = 500
    server_bytes: float = 500
    # In one-way latencies: each hop of a ring, and a push with its pull.
    hop_latencies: float = 1
    server_latencies: float = 2
    # What filling the pipeline to separate servers costs at most.
    server_tail: float = 0.02
    # What real machines lose, and paced ranks on slow links do not.
    tcp_seconds_per_byte: float = 0  # in the hosts' network stacks
    interference: float = 0  # the share of an overlapped exchange's time that the step grows by all the same
    straggling: float = 0  # the slowest of n takes 1 + this * sqrt(ln n) times as long as one alone

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not 0 <= value < math.inf or (name.endswith("share") and not value):
                raise ValueError(f"its {name} is {value}")

    def without_losses(self) -> Self:
        """Return the constants of links that deliver their whole rate, between hosts that lose nothing."""
        lossless = replace(self, ring_share=1, server_share=1)
        return replace(lossless, tcp_seconds_per_byte=0, interference=0, straggling=0)


@dataclass(frozen=True)
class Cluster:
    """Equal nodes, each with one link to the others."""

    nodes: int
    ranks_per_node: int
    bytes_per_second: float
    latency: float  # one way, between two hosts
    bytes_per_second_within: float = math.inf  # between the ranks of a node
    fabric: Fabric = Fabric.EMULATED
    transport: str = "gloo"
    is_measured: bool = False  # the rate and the latency are what a collective has reached, with all losses

    @property
    def ranks(self) -> int:
        return self.nodes * self.ranks_per_node


@dataclass(frozen=True)
class Strategy:
    """A backend, with the settings that change its speed."""

    backend: str
    bucket_mb: float | None = None
    server_hosts: int = 0  # that only serve
    colocate: bool = True
    accumulate: int = 1
    cross_barrier: bool = False
    stage: int = 2  # DeepSpeed's
    ordered: bool = False  # it adds in rank order
    clips: bool = False  # so no update begins before the gradient's norm is known

    @property
    def name(self) -> str:
        if self.backend == "deepspeed":
            return f"deepspeed stage {self.stage}"
        return f"{self.backend} +hosts" if self.server_hosts else self.backend

    @property
    def algorithm(self) -> str:
        """Return the name under which its error is measured, since ordered sums travel otherwise."""
        return f"{self.backend} (ordered)" if self.ordered else self.backend

    @property
    def zero_stage(self) -> int:
        """Return ZeRO's stage: 1 shards the optimizer's state, 2 also the gradients, and 3 the parameters."""
        return {"zero": 1, "deepspeed": self.stage, "fsdp": 3}.get(self.backend, 0)


def adds_in_order(backend: str, reduction: str, transport: str) -> bool:
    """Return whether the backend's sums are in rank order, with that value of the key `reduction`."""
    if reduction == "native":
        return backend in CAN_CROSS and transport == "gloo"
    return reduction == "ordered" and backend in CAN_ORDER


def ring_hops(nodes: int) -> int:
    return 2 * (nodes - 1)


def tree_hops(nodes: int) -> int:
    return 2 * math.ceil(math.log2(nodes))
