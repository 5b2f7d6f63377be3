"""One optimizer and the models that it trains, as this rank holds them: whole, or as shards.

Whatever is not one data-parallel model on all ranks raises `Unwatchable` here.
"""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.probe.hooks import Unwatchable
from bench.probe.models import Model, parameter_places
from bench.probe.parallelized import is_parallelized
from bench.probe.private import fsdp
from bench.probe.private.modules import own_buffers, own_parameters
from bench.probe.private.optimizers import is_zero_redundancy
from bench.probe.shards import Shard, is_ordinary, shard_of, shards_of
from bench.system.tensors import fingerprint
from bench.verify.evidence import WatchEvidence
from bench.verify.watch.meeting import DESTROYED

NEEDS_REPLICAS = "watch needs the same model on every rank, whole or sharded by FSDP."
GATHERED = "an optimizer holds shards that its model does not, as when FSDP keeps them gathered."
_NO_MODEL = (
    "an optimizer holds none of a model's parameters. It may hold flat shards or master copies, as under "
    "DeepSpeed, or belong to another model."
)
_GROUPS = "optimizer.param_groups"


@dataclass(frozen=True)
class Trainee:
    """Reads the tensors of an optimizer's models anew each time, since the script may change them."""

    optimizer: Optimizer
    models: list[Model]  # one that the script has passed has no name

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield each module with the prefix of its tensors' names."""
        for model in self.models:
            yield from model.modules()

    def parameters(self) -> dict[str, Shard]:
        """Return the models' parameters and the optimizer's others, such as a head that is outside DDP."""
        self._require_readable()
        named = {name: shard for name, shard in shards_of(*self.models).items() if not shard.is_buffer}
        seen = {id(shard.held) for shard in named.values()}
        for number, group in enumerate(self.optimizer.param_groups):
            for place, parameter in enumerate(group["params"]):
                if id(parameter) not in seen and is_ordinary(parameter):
                    name = f"{_GROUPS}[{number}]['params'][{place}]"
                    named[name] = shard_of(parameter, name)
        for name, shard in named.items():
            if shard.held.requires_grad and shard.held.is_complex():
                raise Unwatchable(f"{name} is complex, and only real gradients can be checked.")
        return named

    def optimized(self) -> dict[str, Shard]:
        """Return the optimizer's parameters, in its order."""
        places = parameter_places(self.optimizer)
        named = {name: shard for name, shard in self.parameters().items() if id(shard.held) in places}
        if len({id(shard.held) for shard in named.values()}) < len(places):
            raise Unwatchable(GATHERED)
        if all(name.startswith(f"{_GROUPS}[") for name in named):
            raise Unwatchable(_NO_MODEL)
        return dict(sorted(named.items(), key=lambda item: places[id(item[1].held)]))

    def weights(self, step: int) -> WatchEvidence:
        """Return the evidence of the weights as they are now."""
        named = self.parameters()
        trained = (shard.weights.values for shard in named.values() if shard.held.requires_grad)
        return WatchEvidence(
            step,
            weights={name: fingerprint(shard.weights.values) for name, shard in named.items()},
            spans={n: (s.weights.start, s.weights.values.numel()) for n, s in named.items() if s.is_sharded},
            may_differ=[name for name, shard in named.items() if not shard.held.requires_grad],
            layout=layout(named),
            has_nan_weights=any(bool(values.isnan().any()) for values in trained),
        )

    def mixed_precision(self) -> set[torch.dtype]:
        """Return the types in which FSDP is told to compute and to exchange gradients."""
        return {dtype for _, module in self.modules() for dtype in fsdp.mixed_precision(module)}

    def _require_readable(self) -> None:
        if not dist.is_initialized():
            raise Unwatchable(DESTROYED)
        require_common_update(self.optimizer)
        for prefix, module in self.modules():
            if isinstance(module, DistributedDataParallel):
                require_whole_world(module)
            for name, tensor in (own_parameters(module) | own_buffers(module)).items():
                if nn.parameter.is_lazy(tensor):
                    raise Unwatchable(f"{prefix}{name} is not initialised. Run it once before the block.")


def layout(named: Mapping[str, Shard], *more: int) -> int:
    """Return a digest of some parameters' names, shapes and types, and of any further numbers."""
    described = [(name, s.weights.shape, s.weights.values.dtype, s.is_sharded) for name, s in named.items()]
    return zlib.crc32(repr([described, more]).encode())


def require_common_update(optimizer: Optimizer) -> None:
    """Refuse those of torch's distributed optimizers that let the replicas differ."""
    for kind in type(optimizer).__mro__:
        if kind.__module__.startswith("torch.distributed.") and not is_zero_redundancy(optimizer):
            raise Unwatchable(f"{kind.__name__} gives each rank an update of its own. {NEEDS_REPLICAS}")


def require_whole_world(ddp: DistributedDataParallel) -> None:
    """Refuse a DDP that leaves out some ranks or some parameters."""
    if is_parallelized(ddp):  # which can do neither
        return
    if ddp.process_group.size() != dist.get_world_size():
        raise Unwatchable("DDP runs on a subgroup, and watch compares all ranks.")
    ignored = ddp.parameters_to_ignore & {name for name, _ in ddp.module.named_parameters()}
    if ignored:
        raise Unwatchable(f"DDP is told to ignore {min(ignored)}. {NEEDS_REPLICAS}")
