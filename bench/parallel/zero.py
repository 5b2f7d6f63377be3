"""torch's ZeroRedundancyOptimizer under DDP: one rank updates each tensor, and broadcasts the result."""

from typing import Any, cast

from torch import Tensor, nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.optim import Optimizer

from bench.parallel import ddp
from bench.parallel.engine import EngineConfig, OptimizerFactory
from bench.parallel.replica_engine import ReplicaEngine
from bench.system.process_groups import new_group
from bench.system.tensors.optimizers import retargeted


class ZeroEngine(ReplicaEngine):
    """The engine of `backend=zero`. A rank has optimizer state only for the tensors that it updates."""

    def __init__(self, model: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(_attach, model, make_optimizer, options)
        self._local: Optimizer = cast(Any, self.optimizer).optim
        own = {parameter for group in self._local.param_groups for parameter in group["params"]}
        spans = {name: range(p.numel() if p in own else 0) for name, p in self._trainable.items()}
        self.spans = self.spans._replace(optimizer=spans)

    def _states(self) -> dict[Tensor, Any]:
        return self._local.state


def _attach(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> ddp.DdpReplica:
    # torch asks for an optimizer's class, but a user's optimizer is only known as an object.
    def local_optimizer(groups: list[dict[str, Any]]) -> Optimizer:
        return retargeted(optimizer, {p: p for group in groups for p in group["params"]})

    groups = [dict(group) for group in optimizer.param_groups]
    sharded = ZeroRedundancyOptimizer(groups, cast(Any, local_optimizer), new_group(options.transport))
    optimizer.state.clear()
    return ddp.attach(model, sharded, options)
