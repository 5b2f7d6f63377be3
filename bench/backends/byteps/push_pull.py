"""BytePS's push-pull, called directly on all gradients in one flat buffer."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer

from bench.backends.base import Replica, Wiring
from bench.backends.byteps.session import session
from bench.backends.manual import ManualReplica
from bench.backends.tensors import fill_missing_gradients


class PushPullReplica(ManualReplica):
    def _exchange(self) -> None:
        used = fill_missing_gradients(self._parameters)
        flat = torch.cat([p.grad.reshape(-1) for p in self._parameters if p.grad is not None])
        message = flat.half() if self._wiring.half_precision else flat
        self._transport.start_sum(message, "gradients").wait()
        flat = message.to(flat.dtype)
        if self._wiring.average:
            flat.div_(self._wiring.world_size)
        for p, piece in zip(self._parameters, flat.split([p.numel() for p in self._parameters]), strict=True):
            p.grad = piece.view(p.shape)
        self._drop_unused(used)


@contextmanager
def attach(model: nn.Module, optimizer: Optimizer, wiring: Wiring) -> Iterator[Replica]:
    with session() as transport:
        yield PushPullReplica(model, optimizer, wiring, transport)
