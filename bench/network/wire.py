"""The transport that training would use, on connections of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from bench.system.process_groups import new_group


class Wire:
    """Making it is collective."""

    def __init__(self, transport: str) -> None:
        self.group = new_group(transport)
        # The others send from host memory, also in training.
        self.device = torch.device("cuda" if transport == "nccl" else "cpu")
        # NCCL sets a group up in its first operation, which all ranks must therefore join.
        dist.all_reduce(torch.zeros(1, device=self.device), group=self.group)
        synchronize(self.device)

    def send(self, tensors: Sequence[Tensor], peer: int) -> None:
        self._complete(dist.isend, tensors, peer)

    def receive(self, tensors: Sequence[Tensor], peer: int) -> None:
        self._complete(dist.irecv, tensors, peer)

    def _complete(self, operation: Callable[..., Any], tensors: Sequence[Tensor], peer: int) -> None:
        for work in dist.batch_isend_irecv([dist.P2POp(operation, t, peer, self.group) for t in tensors]):
            work.wait()
        synchronize(self.device)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize()
