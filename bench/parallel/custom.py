"""`backend=custom`: the user's class, or their hook in DDP."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from bench.config.factories import Factory
from bench.parallel.ddp import DdpEngine
from bench.parallel.engine import Engine, EngineConfig, OptimizerFactory

_PROTOCOL = ("model", "optimizer", "accumulating", "finish_gradients")


class UsersEngine(Engine):
    """Leaves the passes and the exchange to a replica, which has that part of an `Engine` and may `close`."""

    def __init__(
        self,
        factory: Factory,
        module: nn.Module,
        make_optimizer: OptimizerFactory,
        options: EngineConfig,
        is_lossy: bool = False,
    ) -> None:
        super().__init__(module, options)
        self.given_optimizer = make_optimizer(module)  # which the replica's may wrap
        self.replica: Any
        if factory.key == "backend.hook":
            self.replica = DdpEngine(module, lambda _: self.given_optimizer, options)
            register_hook(factory, self.replica.ddp, options)
        else:
            self.replica = factory(module, self.given_optimizer)
        lacking = [name for name in _PROTOCOL if not hasattr(self.replica, name)]
        if lacking:
            raise factory.wrong(self.replica, f"one that also has {', '.join(lacking)}")
        self.optimizer = self.replica.optimizer
        if is_lossy and _keeps_its_own_state(factory, self.replica):
            self.method = self.replica

    @property
    def model(self) -> Callable[..., Any]:
        return self.replica.model  # type: ignore[no-any-return]

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return self.replica.accumulating(last=last)  # type: ignore[no-any-return]

    def finish_gradients(self) -> None:
        self.replica.finish_gradients()

    def close(self) -> None:
        if hasattr(self.replica, "close"):
            self.replica.close()


def _keeps_its_own_state(factory: Factory, replica: object) -> bool:
    """Return whether it has both methods. Those that it inherits as a module would miss its attributes."""
    names = ("state_dict", "load_state_dict")
    lacking = [n for n in names if getattr(type(replica), n, None) in (None, getattr(nn.Module, n))]
    if len(lacking) == 1:
        raise factory.wrong(replica, f"one that also has {lacking[0]}")
    return not lacking


def register_hook(factory: Factory, ddp: DistributedDataParallel, options: EngineConfig) -> None:
    """Give DDP the user's communication hook, whose state is the factory's arguments."""
    users_hook = factory.imported()

    # DDP inspects a hook's names and annotations, and refuses those that are postponed.
    def hook(state: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        future = users_hook(state, bucket)
        if not isinstance(future, torch.Future):
            raise factory.wrong(future, "a torch.futures.Future of the bucket's mean")
        return future  # type: ignore[return-value]

    ddp.register_comm_hook(factory.args and dict(factory.args), hook)
