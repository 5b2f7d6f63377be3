"""DDP with torch's PowerSGD hook, which sends each gradient matrix as the product of two thin ones.

What that approximation leaves out is the residual. It is added to the next step's gradient, so that nothing
is lost for good (error feedback).
"""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState, powerSGD_hook

from bench.parallel.ddp import DdpReplica
from bench.parallel.engine import EngineConfig, OptimizerFactory
from bench.parallel.replica_engine import ReplicaEngine

# DDP lays its buckets out again after the first step, so this is the earliest that torch allows.
_FIRST_COMPRESSED_STEP = 2
# With torch's default of 0, a gradient of zeros comes back as NaN.
_EPSILON = 1e-15
_FAINT = 1e-12


class PowerSgdEngine(ReplicaEngine):
    """The engine of `backend=ddp_powersgd`."""

    replica: DdpReplica

    def __init__(self, model: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(DdpReplica, model, make_optimizer, options)
        self._residuals: dict[Tensor, Tensor] = {}  # by parameter
        self._residuals_before: dict[Tensor, Tensor] = {}
        self._find_unused = options.find_unused
        self._state = PowerSGDState(
            self.replica.model.process_group,
            options.powersgd_rank,
            _FIRST_COMPRESSED_STEP,
            orthogonalization_epsilon=_EPSILON,
        )
        self.replica.model.register_comm_hook(self._state, self._compress)

    def finish_gradients(self) -> None:
        super().finish_gradients()
        if not self._find_unused:
            return
        # The hook spends the residual of a parameter that no rank used, and DDP throws the result away.
        for parameter, residual in self._residuals.items():
            if parameter.grad is None:
                residual.copy_(self._residuals_before.get(parameter, residual.new_zeros(())))
        self._residuals_before = dict(self._residuals)
        # Its factor becomes zero, from which the power iteration would never come back.
        for factor in self._state.q_memory_dict.values():
            noise = torch.randn(len(factor), generator=torch.Generator().manual_seed(0)).to(factor)
            factor.copy_(factor.where(factor != 0, _FAINT * noise))

    def residuals(self) -> list[Tensor | None]:
        return [self._residuals.get(parameter) for parameter in self._trainable.values()]

    def exchange_state(self) -> dict[str, Tensor]:
        kinds = {"residual": self._state.error_dict, "factor": self._state.q_memory_dict}
        return {f"{kind}.{bucket}": tensor for kind, kept in kinds.items() for bucket, tensor in kept.items()}

    def _compress(self, state: PowerSGDState, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
        done = powerSGD_hook(state, bucket)
        # The hook starts collectives from callbacks. With two buckets under way, ranks could start
        # them in different orders and hang.
        done.wait()
        if bucket.index() in state.error_dict:
            pieces = state.error_dict[bucket.index()].split([p.numel() for p in bucket.parameters()])
            self._residuals.update(zip(bucket.parameters(), pieces, strict=True))
        return done
