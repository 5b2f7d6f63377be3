"""`backend=custom`: the user's class, or their hook in DDP."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from bench.config.factories import Factory
from bench.parallel.ddp import DdpReplica
from bench.parallel.engine import EngineConfig
from bench.parallel.replica import Replica

_PROTOCOL = ("model", "optimizer", "accumulating", "finish_gradients")


def attach_class(factory: Factory, model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Replica:
    """Make the user's replica, and refuse one that lacks a part of the protocol."""
    replica: Replica = factory(model, optimizer)
    lacking = [name for name in _PROTOCOL if not hasattr(replica, name)]
    if lacking:
        raise factory.wrong(replica, f"one that also has {', '.join(lacking)}")
    return replica


def attach_hook(factory: Factory, model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Replica:
    """Make DDP with the user's communication hook, whose state is the factory's arguments."""
    users_hook = factory.imported()

    # DDP inspects a hook's names and annotations, and refuses those that are postponed.
    def hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        future = users_hook(state, bucket)
        if not isinstance(future, torch.Future):
            raise factory.wrong(future, "a torch.futures.Future of the bucket's mean")
        return future  # type: ignore[return-value]

    replica = DdpReplica(model, optimizer, options)
    replica.model.register_comm_hook(factory.args and dict(factory.args), hook)
    return replica
