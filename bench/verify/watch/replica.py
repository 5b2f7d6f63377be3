"""One optimizer and the models that it trains, as this rank holds them: whole, or as shards."""

import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.system.tensors.fingerprints import fingerprint
from bench.verify.evidence import Evidence
from bench.verify.twin.models import SEPARATOR, Model
from bench.verify.twin.shards import Shard, shard_of, shards_of
from bench.verify.watch.rendezvous import DESTROYED, Unwatchable
from bench.verify.watch.unwrap import held_by, is_ordinary, require_common_update, require_whole_world

GATHERED = "an optimizer holds shards that its model does not, as when FSDP keeps them gathered."
_NO_MODEL = (
    "an optimizer holds none of a model's parameters. It may hold flat shards or master copies, as under "
    "DeepSpeed, or belong to another model."
)


@dataclass(frozen=True)
class Replica:
    optimizer: Optimizer
    models: list[Model]  # one that the script has passed has no name

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Each with the prefix of its tensors' names."""
        for model in self.models:
            yield from ((prefix.removeprefix(SEPARATOR), module) for prefix, module in model.modules())

    def parameters(self) -> dict[str, Shard]:
        """With the optimizer's that are no model's, such as a head that was left outside DDP."""
        self._require_readable()
        named: dict[str, Shard] = {}
        seen: set[int] = set()
        for model in self.models:
            shards = {n: s for n, s in shards_of(model).items() if not (s.is_buffer or id(s.held) in seen)}
            named |= {name.removeprefix(SEPARATOR): shard for name, shard in shards.items()}
            seen |= {id(shard.held) for shard in shards.values()}
        for number, group in enumerate(self.optimizer.param_groups):
            for place, parameter in enumerate(group["params"]):
                if id(parameter) not in seen and is_ordinary(parameter):
                    name = f"optimizer.param_groups[{number}]['params'][{place}]"
                    named[name] = shard_of(parameter, name)
        for name, shard in named.items():
            if shard.held.requires_grad and shard.held.is_complex():
                raise Unwatchable(f"{name} is complex, and only real gradients can be checked.")
        return named

    def optimized(self) -> dict[str, Shard]:
        """In the optimizer's order."""
        places = held_by(self.optimizer)
        named = {name: shard for name, shard in self.parameters().items() if id(shard.held) in places}
        if len({id(shard.held) for shard in named.values()}) < len(places):
            raise Unwatchable(GATHERED)
        if all(name.startswith("optimizer.param_groups[") for name in named):
            raise Unwatchable(_NO_MODEL)
        return dict(sorted(named.items(), key=lambda item: places[id(item[1].held)]))

    def weights(self, step: int) -> Evidence:
        named = self.parameters()
        trained = (shard.weights.values for shard in named.values() if shard.held.requires_grad)
        return Evidence(
            step,
            weights={name: fingerprint(shard.weights.values) for name, shard in named.items()},
            spans={n: (s.weights.start, s.weights.values.numel()) for n, s in named.items() if s.is_sharded},
            may_differ=[name for name, shard in named.items() if not shard.held.requires_grad],
            layout=layout(named),
            has_nan_weights=any(bool(values.isnan().any()) for values in trained),
        )

    def mixed_precision(self) -> set[torch.dtype]:
        """The types in which FSDP is told to compute and to exchange gradients."""
        policies = [group.mp_policy for group in self._fsdp_groups()]
        policies += [module.mixed_precision for _, module in self.modules() if _is_fsdp_wrapper(module)]
        return {dtype for policy in policies for dtype in (policy.param_dtype, policy.reduce_dtype) if dtype}

    def gathered(self) -> dict[int, Tensor | None]:
        """What FSDP's second version computes with, by the id of its shard."""
        parameters = (parameter for group in self._fsdp_groups() for parameter in group.fsdp_params)
        return {id(p.sharded_param): getattr(p, "_unsharded_param", None) for p in parameters}

    def _fsdp_groups(self) -> Iterator[Any]:
        for _, module in self.modules():
            if get_state := getattr(type(module), "_get_fsdp_state", None):
                state = get_state(module)
                # Older releases of torch have one at most.
                yield from filter(None, vars(state).get("_fsdp_param_groups") or [state._fsdp_param_group])

    def _require_readable(self) -> None:
        if not dist.is_initialized():
            raise Unwatchable(DESTROYED)
        require_common_update(self.optimizer)
        for prefix, module in self.modules():
            if isinstance(module, DistributedDataParallel):
                require_whole_world(module)
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and nn.parameter.is_lazy(tensor):
                    raise Unwatchable(f"{prefix}{name} is not initialised. Run it once before the block.")


def _is_fsdp_wrapper(module: nn.Module) -> bool:
    return "_fsdp_wrapped_module" in module._modules


def layout(named: Mapping[str, Shard], *more: int) -> int:
    described = [(name, s.weights.shape, s.weights.values.dtype, s.is_sharded) for name, s in named.items()]
    return zlib.crc32(repr([described, more]).encode())
