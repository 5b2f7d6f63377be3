"""torch's ZeroRedundancyOptimizer under DDP: each tensor's optimizer state is on one rank."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from bench.parallel import ddp
from bench.parallel.adapter import ReplicaEngine
from bench.parallel.engine import EngineConfig
from bench.parallel.replica import Replica
from bench.system.process_groups import new_group
from bench.system.tensors.optimizers import retargeted


class ZeroEngine(ReplicaEngine):
    def drive(self, replica: Replica, options: EngineConfig) -> None:
        super().drive(replica, options)
        self._local: Optimizer = cast(Any, self.optimizer).optim
        own = {parameter for group in self._local.param_groups for parameter in group["params"]}
        spans = {name: range(p.numel() if p in own else 0) for name, p in self._trainable.items()}
        self.spans = self.spans._replace(optimizer=spans)

    def _states(self) -> dict[Tensor, Any]:
        return self._local.state


@contextmanager
def attach(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Iterator[Replica]:
    def local_optimizer(groups: list[dict[str, Any]]) -> Optimizer:
        return retargeted(optimizer, {p: p for group in groups for p in group["params"]})

    groups, group = [dict(group) for group in optimizer.param_groups], new_group(options.transport)
    sharded = ZeroRedundancyOptimizer(groups, cast(Any, local_optimizer), group)
    optimizer.state.clear()
    with ddp.attach(model, sharded, options) as replica:
        yield replica
