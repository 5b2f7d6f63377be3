"""torch's SyncBatchNorm refuses the CPU. This is its mathematics in plain operations."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from bench.system.patching import around


def install() -> None:
    around(DistributedDataParallel, "_passing_sync_batchnorm_handle")(lambda *_: None)
    around(nn.SyncBatchNorm, "forward")(_forward)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, values: Tensor, group: Any) -> Tensor:
        context.group = group
        dist.all_reduce(total := values.clone(), group=group)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradients[0].contiguous(), context.group), None


def _forward(_: Callable[..., Tensor], layer: Any, batch: Tensor) -> Tensor:
    if not (layer.training and dist.is_initialized() and dist.get_world_size(layer.process_group) > 1):
        return _BatchNorm.forward(layer, batch)  # the original refuses a group of one rank too
    rows = batch.movedim(1, -1).double()
    flat = rows.flatten(0, -2)
    own = torch.stack([flat.sum(0), flat.square().sum(0), flat.new_full(flat.shape[1:], len(flat))])
    total, squares, count = _SumOverRanks.apply(own, layer.process_group)
    mean = total / count
    variance = squares / count - mean.square()
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked += 1
            momentum = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            layer.running_mean.lerp_(mean.to(layer.running_mean), momentum)
            layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var), momentum)
    result = (rows - mean) * (variance + layer.eps).rsqrt()
    if layer.weight is not None:
        result = result * layer.weight
    if layer.bias is not None:
        result = result + layer.bias
    normalized: Tensor = result.to(batch.dtype).movedim(-1, 1).contiguous()
    return normalized
