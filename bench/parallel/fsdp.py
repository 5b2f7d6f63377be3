"""torch's `fully_shard` (FSDP2): each rank stores a slice of every parameter, gradient and optimizer state.

Each block, and then the rest of the model, is a unit. A unit's weights are all-gathered just before it
computes and freed afterwards, and its gradients are reduce-scattered to the ranks that store them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from bench.errors import Inapplicable, RunFailure
from bench.parallel.distributed import BlockGuard, DistributedEngine
from bench.parallel.engine import EngineConfig, OptimizerFactory, OptimizerState, Sharding, Spans
from bench.parallel.rank_order import summed_together
from bench.parallel.transport import TorchTransport, divide, ordered_among
from bench.system.collectives import new_group
from bench.system.tensors import gradient_hook_keys, narrowed

TAKES_UNUSED = hasattr(FSDPModule, "set_reduce_scatter_unused_params")


def obstacles(model: nn.Module, sharding: Sharding) -> Iterator[str]:
    """Yield what the model has that FSDP cannot take."""
    if gradient_hook_keys(model.parameters()):
        yield "has hooks on its parameters, which sharding replaces"
    if not all(parameter.dim() for parameter in model.parameters()):
        yield "has a parameter without an axis, along which to cut it"


def refuse_another_order(ranks_per_node: Sequence[int], shard: int) -> None:
    """Refuse groups of `shard` ranks whose sums, added in turn, are not the reference's."""
    world = sum(ranks_per_node)
    if shard not in (1, world) and summed_together(ranks_per_node) != (shard,) * (world // shard):
        raise Inapplicable(
            f"backend.shard={shard} adds up each {shard} ranks first, and reduction=ordered each node's. Use "
            f"nodes={world // shard} nproc_per_node={shard}, or leave one of the two keys out."
        )


class FsdpEngine(DistributedEngine):
    """The engine of `backend=fsdp`. It shards the model in place, and only then makes the optimizer."""

    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(module, options, TorchTransport(options))
        whole = list(self._parameters.values())
        if options.broadcast_weights:
            for parameter in whole:  # one at a time, since a flat copy of all might not fit
                self._transport.broadcast_all([parameter], "weight")
        units: list[Any] = [*map(module.get_submodule, dict.fromkeys(options.blocks)), module]
        mesh = _mesh(whole[0].device.type, options)
        policy = MixedPrecisionPolicy(reduce_dtype=torch.float16 if options.half_precision else None)
        for unit in units:
            fully_shard(unit, mesh=mesh, mp_policy=policy)
        if options.ordered:
            _OrderedReduceScatter(options).serve(units)
        for parameter in whole:  # whatever still refers to one must not keep its memory
            parameter.data = parameter.new_empty(0)
        self._guard = BlockGuard(module, options.blocks)
        self.optimizer = make_optimizer(module)
        self._parameters = dict(module.named_parameters())
        self._trainable = {name: self._parameters[name] for name in self._trainable}
        spans = {name: _span(p, options.sharding.ranks) for name, p in self._parameters.items()}
        trained = {name: spans[name] for name in self._trainable}
        self.spans = Spans(spans, trained, trained)
        self._gathered: dict[str, Tensor] = {}
        for unit in units:  # FSDP computes with other parameters than it stores, and keeps those for good
            unit.unshard()
            self._gathered |= {name: p for name, p in module.named_parameters() if not isinstance(p, DTensor)}
            unit.reshard()
        self._leaves = {name: self._gathered[name] for name in self._trainable}
        self._syncs = True
        self._used: set[str] = set()  # by this rank, in this step
        if options.find_unused:
            for name, leaf in self._leaves.items():
                leaf.register_post_accumulate_grad_hook(partial(self._see_use, name))
            if TAKES_UNUSED:  # or else a rank that lacks a gradient sends too little
                units[-1].set_reduce_scatter_unused_params(True)

    def _see_use(self, name: str, _: Tensor) -> None:
        self._used.add(name)

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        self._guard.begin_forward()
        if last != self._syncs:
            self._syncs = last
            cast(FSDPModule, self._module).set_requires_gradient_sync(last)
        return super().accumulating(last=last)

    def backward(self, loss: Tensor) -> None:
        self._guard.end_forward()
        for name, parameter in self._gathered.items():
            if parameter.requires_grad != (name in self._leaves):
                did = "unfroze" if parameter.requires_grad else "froze"
                raise RunFailure(
                    f"the model {did} {name} in mid-run, which FSDP would undo. Use backend=zero"
                )
        loss.backward()

    def _exchange(self) -> None:
        """FSDP has made it in the last backward pass, but with zeros for what no rank used."""
        if self._options.find_unused:
            used = [name in self._used for name in self._trainable]
            self._drop_unused(torch.tensor(used, dtype=torch.int32))
            self._used = set()

    def _update(self, clip: float | None) -> None:
        if clip is not None:  # torch's own clipping sums the norm over the shards
            nn.utils.clip_grad_norm_(self._trainable.values(), clip)
        super()._update(None)

    def zero_grad(self) -> None:
        for parameter in self._trainable.values():
            parameter.grad = None

    def local_parameters(self) -> Mapping[str, Tensor]:
        return _local(self._parameters)

    def local_gradients(self) -> Mapping[str, Tensor | None]:
        return _local(super().local_gradients())

    def local_optimizer_state(self) -> OptimizerState:
        return {name: _local(state) for name, state in super().local_optimizer_state().items()}

    @torch.no_grad()
    def load_full_state(self, parameters: Mapping[str, Tensor], optimizer_state: OptimizerState) -> None:
        def take_shard(target: Any, name: str, whole: Tensor) -> Any:
            shard = narrowed(whole, range(whole.numel()), self.spans.parameters[name])
            target.to_local().copy_(shard.view_as(target.to_local()))
            return target

        for name, parameter in self._parameters.items():
            take_shard(parameter, name, parameters[name])
            for key, value in optimizer_state.get(name, {}).items():
                if torch.is_tensor(value) and value.dim():
                    value = take_shard(torch.zeros_like(parameter, dtype=value.dtype), name, value)
                else:
                    value = self._state_beside(parameter, key, value)
                self.optimizer.state[parameter][key] = value

    @contextmanager
    def evaluating(self) -> Iterator[Callable[..., Any]]:
        yield self._module
        cast(FSDPModule, self._module).reshard()  # the root waits for a backward pass to do so


class _OrderedReduceScatter:
    """Takes the place of FSDP's reduce-scatter, and under hybrid sharding of its all-reduce between groups.

    A reduce-scatter is just the first leg of an ordered sum. So it sends each byte once, also over gloo,
    whose own is made of all-reduces.
    """

    def __init__(self, options: EngineConfig) -> None:
        world, size, rank = options.world_size, options.sharding.ranks, dist.get_rank()
        groups = [ordered_among(options, range(first, first + size)) for first in range(0, world, size)]
        self._group = groups[rank // size]
        self._replicas = None
        if size < world and options.joins_replicas:
            replicas = [ordered_among(options, range(first, world, size)) for first in range(size)]
            self._replicas = replicas[rank % size]
        self._divisor = world if self._replicas else size

    def serve(self, units: Sequence[Any]) -> None:
        for unit in units:
            unit.set_custom_reduce_scatter(self)
            unit.set_all_reduce_hook(self._finish)
            # By itself FSDP would divide, for some types before the sum.
            unit.set_force_sum_reduction_for_comms(True)
            unit.set_gradient_divide_factor(1)

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(tuple(size), dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: object) -> None:
        """Give this rank the group's sum of its shard. FSDP has padded the shards to one length."""
        assert self._group.owner is not None
        self._group.start_reducing(input_tensor).wait()
        own = self._group.slices(len(input_tensor))[self._group.owner]
        output_tensor.copy_(input_tensor[own.start : own.stop])

    def _finish(self, shard: Tensor) -> None:
        if self._replicas:
            self._replicas.start_sum(shard, "shard", self._divisor).wait()
        else:
            divide(shard, self._divisor)


@torch.no_grad()
def _local(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value.to_local() if isinstance(value, DTensor) else value for key, value in values.items()}


def _span(parameter: Tensor, ranks: int) -> range:
    """Return this rank's elements of a parameter. FSDP cuts along the first axis, as `torch.chunk` does."""
    whole = range(parameter.numel())
    size = -(-len(parameter) // ranks) * (len(whole) // max(1, len(parameter)))
    return whole[dist.get_rank() % ranks * size :][:size]


def _mesh(device: str, options: EngineConfig) -> DeviceMesh:
    """Arrange the ranks so that neighbours share one copy, and those with the same shard average it."""
    world, size, rank = options.world_size, options.sharding.ranks, dist.get_rank()
    shards = [new_group(options.transport, range(first, first + size)) for first in range(0, world, size)]
    if size == world or not options.joins_replicas or options.ordered:  # an ordered sum joins them itself
        return DeviceMesh.from_group(shards[rank // size], device)
    replicas = [new_group(options.transport, range(first, world, size)) for first in range(size)]
    groups = [replicas[rank % size], shards[rank // size]]
    ranks = torch.arange(world).view(-1, size)
    return DeviceMesh.from_group(groups, device, ranks, mesh_dim_names=("replicate", "shard"))
