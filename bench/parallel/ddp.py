"""torch's DistributedDataParallel."""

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
from bench.parallel.replica import Replica
from bench.parallel.tensors import broadcast, hooks_suspended, loss_with_gradients, trainable
from bench.system.process_groups import new_group
from bench.system.tensors import is_dense

_BROADCAST_TYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.complex128),
    *(torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64),
}


class _Joinable(nn.Module):
    """DDP exchanges only in a backward pass. Called with nothing, this gives one that adds nothing."""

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


def _refused_by_ddp(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor.dtype not in _BROADCAST_TYPES or not is_dense(tensor) or 0 in tensor.stride()
    }


class DdpReplica:
    def __init__(self, model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> None:
        known = inspect.signature(DistributedDataParallel).parameters
        sync_buffers = "forward_sync_buffers" if "forward_sync_buffers" in known else "broadcast_buffers"
        settings: dict[str, Any] = {
            sync_buffers: options.broadcast_buffers,
            "bucket_cap_mb": options.bucket_mb,
        }
        self.model = DistributedDataParallel(
            _Joinable(model),
            process_group=new_group(options.transport),
            find_unused_parameters=options.find_unused,
            gradient_as_bucket_view=True,
            init_sync=options.broadcast_weights,
            **settings,
        )
        self.optimizer = optimizer
        self._options = options
        self._in_step = self._exchanged = False
        if options.broadcast_weights:
            self._broadcast(_refused_by_ddp(dict(self.model.module.named_parameters())).values())

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        self._begin_step()
        self._exchanged = last
        return nullcontext() if last else self.model.no_sync()

    def finish_gradients(self) -> None:
        self._begin_step()
        if not self._exchanged:
            with hooks_suspended(self.model.parameters()):
                self.model().backward()
        self._in_step = self._exchanged = False

    def _begin_step(self) -> None:
        """DDP cannot send every buffer, and sends none if the model had none when it was wrapped."""
        is_due = not self._in_step and self._options.broadcast_buffers
        if is_due and (buffers := dict(self.model.module.named_buffers())):
            unsent = _refused_by_ddp(buffers) if self.model.modules_buffers else buffers
            self.model.parameters_to_ignore.update(unsent)
            self._broadcast(unsent.values())
        self._in_step = True

    def _broadcast(self, tensors: Iterable[Tensor]) -> None:
        broadcast(tensors, lambda flat: dist.broadcast(flat, src=0, group=self.model.process_group))


def _sum_hook(group: dist.ProcessGroup, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    work: Any = dist.all_reduce(bucket.buffer(), group=group, async_op=True)
    return work.get_future().then(lambda done: done.value()[0])  # type: ignore[no-any-return]


@contextmanager
def attach(model: nn.Module, optimizer: Optimizer, options: EngineConfig) -> Iterator[Replica]:
    replica = DdpReplica(model, optimizer, options)
    if not options.average:
        replica.model.register_comm_hook(replica.model.process_group, _sum_hook)
    elif options.half_precision:
        replica.model.register_comm_hook(replica.model.process_group, fp16_compress_hook)
    yield replica
