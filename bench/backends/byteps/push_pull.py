"""BytePS's push-pull, called directly on buckets of gradients as the backward pass fills them."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn
from torch.optim import Optimizer

from bench.backends.base import Replica, Wiring
from bench.backends.bucketed import BucketedReplica
from bench.backends.byteps.session import session


@contextmanager
def attach(model: nn.Module, optimizer: Optimizer, wiring: Wiring) -> Iterator[Replica]:
    with session() as transport:
        yield BucketedReplica(model, optimizer, wiring, transport)
