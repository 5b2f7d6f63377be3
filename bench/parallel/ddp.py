"""torch's DistributedDataParallel, which is the baseline, held to the contract of a replica.

DDP does the broadcasts and the exchange itself. What is added here lets a rank without a micro-batch take
part in a step, and sends the tensors that DDP cannot.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.parallel.engine import EngineConfig
from bench.parallel.gradients import loss_with_gradients, trainable
from bench.parallel.transport import TorchTransport
from bench.system.tensors import is_dense

_BROADCAST_TYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
}


class DdpReplica:
    """DDP without a communication hook. The backends that build on it register their own on `model`."""

    def __init__(self, model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> None:
        self._transport = TorchTransport(options)
        known = inspect.signature(DistributedDataParallel).parameters  # torch has renamed this argument
        sync_buffers = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        renamed: dict[str, Any] = {sync_buffers: options.broadcast_buffers}
        self.model = DistributedDataParallel(
            _Joinable(model),
            process_group=self._transport.group,
            bucket_cap_mb=options.bucket_mb,
            find_unused_parameters=options.find_unused,
            gradient_as_bucket_view=True,
            init_sync=options.broadcast_weights,
            **renamed,
        )
        self.optimizer = optimizer
        self._options = options
        self._in_step = self._exchanged = False
        if options.broadcast_weights:
            unsent = _refused_by_ddp(dict(self.model.module.named_parameters()))
            self._transport.broadcast_all(unsent.values(), "weights")

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        self._begin_step()
        self._exchanged = last
        return nullcontext() if last else self.model.no_sync()

    def finish_gradients(self) -> None:
        self._begin_step()
        if not self._exchanged:
            with _hooks_suspended(self.model.parameters()):
                self.model().backward()
        self._in_step = self._exchanged = False

    def _begin_step(self) -> None:
        if not self._in_step and self._options.broadcast_buffers:
            self._broadcast_other_buffers()
        self._in_step = True

    def _broadcast_other_buffers(self) -> None:
        """Send the buffers that DDP cannot. That is all of them, if the model had none when wrapped."""
        buffers = dict(self.model.module.named_buffers())
        if buffers:
            unsent = _refused_by_ddp(buffers) if self.model.modules_buffers else buffers
            self.model.parameters_to_ignore.update(unsent)
            self._transport.broadcast_all(unsent.values(), "buffers")


def attach(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> DdpReplica:
    """Make the replica of `backend=ddp`, with a hook if the options ask for a sum or for float16."""
    replica = DdpReplica(model, optimizer, options)
    if not options.average:
        replica.model.register_comm_hook(replica.model.process_group, _sum_hook)
    elif options.half_precision:
        replica.model.register_comm_hook(replica.model.process_group, fp16_compress_hook)
    return replica


class _Joinable(nn.Module):
    """DDP exchanges only in a backward pass. Called with nothing, this module gives one that adds nothing."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        tensors = dict(self.named_parameters()) | dict(self.named_buffers())
        self._ddp_params_and_buffers_to_ignore = list(_refused_by_ddp(tensors))

    def forward(self, *inputs: Any, **named: Any) -> Any:
        if inputs or named:
            return self.model(*inputs, **named)
        parameters = trainable(self.model)
        return loss_with_gradients(parameters, [None] * len(parameters))


@contextmanager
def _hooks_suspended(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Keep the model's gradient hooks out of that empty pass, in which they would be handed None."""
    kinds = (hooks for p in parameters for hooks in (p._backward_hooks, p._post_accumulate_grad_hooks))
    suspended = [(hooks, dict(hooks)) for hooks in kinds if hooks]
    for hooks, _ in suspended:
        hooks.clear()
    yield
    for hooks, items in suspended:
        hooks.update(items)


def _refused_by_ddp(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.dtype not in _BROADCAST_TYPES or not is_dense(tensor) or 0 in tensor.stride()
    }


def _sum_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    work: Any = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]
