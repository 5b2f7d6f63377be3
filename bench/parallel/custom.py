"""`backend=custom`: the user's class, or their hook in DDP. Both exchange on torch's default group."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.config.factories import Factory
from bench.parallel.adapter import replicated
from bench.parallel.backend import Backend
from bench.parallel.ddp import DdpReplica
from bench.parallel.engine import EngineConfig
from bench.parallel.replica import Replica

_PROTOCOL = ("model", "optimizer", "accumulating", "finish_gradients")


def backend_of(factory: Factory) -> Backend:
    is_hook = factory.key == "backend.hook"
    attach = partial(_attach_hook if is_hook else _attach_class, factory)
    return Backend(
        replicated(attach),
        traffic=lambda _: 0,
        wraps_ddp=is_hook,
        overlaps=is_hook,
        can_sum=False,
        factory=factory,
        uses_default_group=True,
    )


@contextmanager
def _attach_class(
    factory: Factory, model: nn.Module, optimizer: Optimizer, options: EngineConfig
) -> Iterator[Replica]:
    replica = factory(model, optimizer)
    if lacking := [name for name in _PROTOCOL if not hasattr(replica, name)]:
        raise factory.wrong(replica, f"one that also has {', '.join(lacking)}")
    yield replica
    if hasattr(replica, "close"):
        replica.close()


@contextmanager
def _attach_hook(
    factory: Factory, model: nn.Module, optimizer: Optimizer, options: EngineConfig
) -> Iterator[Replica]:
    users_hook = factory.imported()

    # DDP inspects a hook's names and annotations, and refuses those that are postponed.
    def hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        if not isinstance(future := users_hook(state, bucket), torch.Future):
            raise factory.wrong(future, "a torch.futures.Future of the bucket's mean")
        return future  # type: ignore[return-value]

    replica = DdpReplica(model, optimizer, options)
    replica.model.register_comm_hook(factory.args and dict(factory.args), hook)
    yield replica
