"""The model that `bench.parallelize` returns."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.errors import BadInput, RunFailure
from bench.parallel.engine import EngineConfig
from bench.parallel.wrapper.passes import Connect, Passes, tensors_within
from bench.parallel.wrapper.stepping import StepHook
from bench.probe.private.autograd import is_accumulating
from bench.probe.private.compiler import cutting_graphs, uncompiled, uncompiled_itself
from bench.probe.private.optimizers import takes_step_hooks
from bench.records import CrossBarrier

# Of the gradients in a part of a compiled graph: the size that DDP has, and the least that torch takes.
_USUAL_PART_MB, _LEAST_PART_MB = 25, 1


class Parallelized(DistributedDataParallel):
    """Takes DDP's place around `module`, with its `no_sync()` and the same names in the state dict.

    It is a subclass so that scripts and libraries which ask `isinstance` still unwrap it. It has none of
    DDP's machinery. A copy of it, as for an average of the weights, computes but does not train.
    """

    def __init__(
        self, module: nn.Module, optimizers: Sequence[Optimizer], connect: Connect, options: EngineConfig
    ) -> None:
        nn.Module.__init__(self)
        self.module = module
        self.training = module.training
        # What scripts read off DDP.
        self.process_group: Any = dist.group.WORLD
        self.device = next(module.parameters()).device
        self.device_type = self.device.type
        self.device_ids = self.output_device = None
        self.broadcast_buffers = options.broadcast_buffers
        self.find_unused_parameters = options.find_unused
        self.static_graph = False
        self.bucket_bytes_cap = int(max(options.bucket_mb or _USUAL_PART_MB, _LEAST_PART_MB) * 2**20)
        self.settings: dict[str, Any] = {}  # as given to bench.parallelize, with the defaults
        self.maker = "bench.parallelize"  # or whatever has put it within a DDP wrapper
        self.passes: Passes | None = Passes(module, connect, options)
        self._step_hooks: list[StepHook] = []
        for optimizer in optimizers:
            self.hook(optimizer)

    @uncompiled_itself
    def forward(self, *inputs: Any, **named: Any) -> Any:
        self._before_forward()
        with cutting_graphs(self):  # or a compiled model would give all its gradients at the very end
            output = self.module(*inputs, **named)
        self._after_forward(output)
        return output

    @property
    def require_backward_grad_sync(self) -> bool:
        """DDP's switch, which `no_sync()` turns off and some scripts set themselves."""
        return self.passes.should_exchange if self.passes else False

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, is_required: bool) -> None:
        if self.passes:
            self.passes.should_exchange = bool(is_required)

    @property
    def cross_barrier(self) -> CrossBarrier:
        """How many of this rank's steps have crossed the barrier, and why the others waited if most did."""
        if not self.passes:
            return CrossBarrier(False, 0, "this model does not train")
        watch = self.passes.watch
        return watch.report() if watch else CrossBarrier(False, 0, self.passes.barrier.why_kept)

    def hook(self, optimizer: Optimizer) -> None:
        """Take on one of the model's optimizers, whose updates may then be late."""
        if self.passes and takes_step_hooks(optimizer):
            self._step_hooks.append(StepHook(optimizer, self.passes))

    def retire(self) -> None:
        """Finish what is under way, and let go of the model and the optimizers."""
        if self.passes:
            self.passes.unhook()
        while self._step_hooks:
            self._step_hooks.pop().handle.remove()
        self.passes = None

    def join(self, *_: Any, **__: Any) -> NoReturn:
        raise BadInput(
            "bench.parallelize has no join(): all ranks must make equally many steps. Give them equally many "
            "batches, as DistributedSampler does."
        )

    join_hook = join

    def register_comm_hook(self, *_: Any, **__: Any) -> NoReturn:
        raise BadInput(
            'bench.parallelize takes no communication hook. Pass compression="fp16" to it, or keep DDP.'
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"passes": None, "_step_hooks": [], "process_group": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        nn.Module.__setstate__(self, state)

    @uncompiled
    def _before_forward(self) -> None:
        if self.passes:
            self.passes.before_forward(self.module.training)

    @uncompiled
    def _after_forward(self, output: Any) -> None:
        if self.passes:
            self.passes.follow(output)
        elif any(parameter.requires_grad for parameter in self.parameters()):
            for tensor in tensors_within(output):
                if tensor.grad_fn is not None:
                    tensor.register_hook(_refuse_training)


def _refuse_training(_: object) -> None:
    if is_accumulating():
        raise RunFailure(
            "This is a copy of a parallelized model, or one that has been parallelized again, so its "
            "gradients would not be averaged. To train it, give its .module to bench.parallelize. If it is "
            "not to train, call its requires_grad_(False)."
        )
