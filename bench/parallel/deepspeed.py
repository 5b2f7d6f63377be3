"""DeepSpeed's engine, at ZeRO stages 1 to 3. It owns the backward pass, the clipping and the update.

DeepSpeed flattens each parameter group into one tensor, of which every rank updates a slice. So a rank holds
a fragment of some parameters and nothing of others. Most of this module finds those fragments.
"""

import importlib
import math
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from importlib import metadata
from types import ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.errors import BadInput
from bench.parallel.distributed import BlockGuard, DistributedEngine
from bench.parallel.engine import EngineConfig, Holdings, OptimizerFactory, OptimizerState, Sharding, Spans
from bench.parallel.transport import TorchTransport
from bench.probe.private.autograd import hook_tables
from bench.system.collectives import calm_event_threads
from bench.system.patching import mend_staged_reduce_scatter
from bench.system.tensors import narrowed, tensors_among

# Its partitions have no public interface, so only the releases that were tried are taken.
SERIES = "0.20."
# Its engine imports these. We do so earlier, or they would count as a rank's memory.
_IMPORTED_LATE = ("module_inject.auto_ep_layer", "runtime.zero.muon.muon_optimizer")
_BUCKET_MB = 25  # as DDP's. Its own default is 2 GB


def require_installed() -> None:
    found = next((d.version for d in metadata.distributions(name="deepspeed")), None)
    if not (found and found.startswith(SERIES)):
        raise BadInput(
            f"backend=deepspeed needs DeepSpeed {SERIES}x, and {found or 'none'} is installed. "
            f"Run: python -m pip install 'deepspeed=={SERIES}*'"
        )


def obstacles(model: nn.Module, sharding: Sharding) -> Iterator[str]:
    """Yield what the model has that DeepSpeed cannot take."""
    if any(hook_tables(parameter).after_accumulation for parameter in model.parameters()):
        yield "has hooks that change an accumulated gradient, which a rank never holds"
    if sharding.shards_parameters and not all(parameter.numel() for parameter in model.parameters()):
        yield "has an empty parameter, which stage 3 cannot gather"


def library(device: str) -> ModuleType:
    """Import DeepSpeed. Where there are GPUs, only a process that has taken its device may do so."""
    with mock.patch.dict(os.environ, DS_ACCELERATOR=device):
        import deepspeed

        for name in _IMPORTED_LATE:
            with suppress(ImportError):
                importlib.import_module(f"deepspeed.{name}")
    mend_staged_reduce_scatter()
    return deepspeed  # type: ignore[no-any-return]


class _InAutocast(nn.Module):
    """Runs the model under the caller's autocast, which DeepSpeed's engine would turn off."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, autocast: tuple[str, torch.dtype, bool], /, *inputs: Any, **named: Any) -> Any:
        with torch.autocast(*autocast):
            return self.model(*inputs, **named)


class _Fragment(NamedTuple):
    """Where a parameter's shard lies in one of the flat tensors that the optimizer updates."""

    flat: Tensor
    offset: int
    span: range

    def of(self, like_flat: Tensor) -> Tensor:
        return like_flat.detach()[self.offset :][: len(self.span)]


class DeepSpeedEngine(DistributedEngine):
    def __init__(self, module: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> None:
        super().__init__(module, options, TorchTransport(options))
        self._stage = options.sharding.stage
        self._device = next(module.parameters()).device
        self._shapes = {name: parameter.shape for name, parameter in self._parameters.items()}
        self._deepspeed = library(self._device.type)
        os.environ["LOCAL_RANK"] = str(self._device.index or 0)
        os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)  # it would insist on that
        optimizer = make_optimizer(module)
        elements = sum(shape.numel() for shape in self._shapes.values())
        self._all_groups = list(optimizer.param_groups)  # it drops those that are empty
        # On the CPU it would spend minutes on compiling an all-reduce that goes round the links.
        with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
            self._engine, self._zero, *_ = self._deepspeed.initialize(
                model=_InAutocast(module), optimizer=optimizer, config=_config(options, elements)
            )
        calm_event_threads()
        self._guard = BlockGuard(module, options.blocks)
        self._wrapped = self._forward
        self.optimizer = self._zero.optimizer
        found = {name: self._fragment(parameter) for name, parameter in self._trainable.items()}
        self._fragments = {name: fragment for name, fragment in found.items() if fragment}
        trained = {name: fragment.span if fragment else range(0) for name, fragment in found.items()}
        held = {name: _span_at_stage_3(p) for name, p in self._parameters.items() if self._stage == 3}
        self.spans = Spans(held or self.spans.parameters, trained, trained)
        self._has_gradients = False

    def _fragment(self, parameter: Any) -> _Fragment | None:
        """Find the part of a parameter that this rank updates, if there is one."""
        if self._stage == 3:
            group, offset, _ = self._zero.grad_position[self._zero.get_param_id(parameter)]
            span = _span_at_stage_3(parameter)
            return _Fragment(self._zero.fp32_partitioned_groups_flat[group], offset, span) if span else None
        mapping = parameter._hp_mapping
        if mapping is None:
            return None
        flat = self._zero.single_partition_of_fp32_groups[mapping.param_group_index]
        place = mapping.lp_fragment_address
        span = range(place.start, place.start + place.numel)
        return _Fragment(flat, mapping.hp_fragment_address.start, span)

    def _forward(self, *inputs: Any, **named: Any) -> Any:
        device = self._device.type
        autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        return self._engine(autocast, *inputs, **named)

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        self._guard.begin_forward()
        # Stage 1 sends nothing until the backward pass is over, so it may as well wait to be told.
        self._engine.set_gradient_accumulation_boundary(last and self._stage > 1)
        return super().accumulating(last=last)

    def backward(self, loss: Tensor) -> None:
        self._guard.end_forward()
        self._engine.backward(loss)

    def _exchange(self) -> None:
        if self._stage == 1:
            self._engine.set_gradient_accumulation_boundary(True)
            self._engine.allreduce_gradients()
        self._has_gradients = True

    def _param_groups(self) -> list[dict[str, Any]]:
        return self._all_groups

    def _update(self, clip: float | None) -> None:
        self._zero.clip_grad = clip or 0.0
        self._engine.step()
        self._has_gradients = False

    def zero_grad(self) -> None:
        """Fake an overflow: DeepSpeed drops its gradients only in a step, and then skips the update."""
        if self._has_gradients:
            for gradient in tensors_among(self.local_gradients().values()):
                gradient.fill_(math.inf)
            self._update(None)

    def local_parameters(self) -> Mapping[str, Tensor]:
        if self._stage < 3:
            return self._parameters
        held: Mapping[str, Any] = self._parameters
        return {
            name: held[name].ds_tensor.detach()[: len(span)] for name, span in self.spans.parameters.items()
        }

    def local_gradients(self) -> Mapping[str, Tensor | None]:
        return {name: self._gradient(name) if self._has_gradients else None for name in self._trainable}

    def _gradient(self, name: str) -> Tensor:
        parameter: Any = self._trainable[name]
        span = self.spans.gradients[name]
        if not span:
            return parameter.new_empty(0)  # type: ignore[no-any-return]
        if self._stage == 3:
            return self._deepspeed.utils.safe_get_local_grad(parameter)[: len(span)]  # type: ignore[no-any-return]
        found: Tensor = parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group).view(-1)
        return found if len(found) == len(span) else found[span.start : span.stop]

    def local_optimizer_state(self) -> OptimizerState:
        states: dict[str, dict[str, Any]] = {name: {} for name in self._trainable}
        for name, fragment in self._fragments.items():
            for key, value in self.optimizer.state.get(fragment.flat, {}).items():
                states[name][key] = fragment.of(value) if torch.is_tensor(value) and value.dim() else value
        return states

    @torch.no_grad()
    def load_full_state(self, parameters: Mapping[str, Tensor], optimizer_state: OptimizerState) -> None:
        def shard(whole: Tensor, span: range) -> Tensor:
            return narrowed(whole, range(whole.numel()), span).reshape(-1)

        for name, held in self.local_parameters().items():
            held.copy_(shard(parameters[name], self.spans.parameters[name]).view_as(held))
        for name, fragment in self._fragments.items():
            flat = fragment.flat
            state = self.optimizer.state[flat]
            fragment.of(flat).copy_(shard(parameters[name], fragment.span))
            for key, value in optimizer_state.get(name, {}).items():
                if key == "step" or not torch.is_tensor(value) or value.shape != self._shapes[name]:
                    state[key] = self._state_beside(flat, key, value)
                    continue
                if key not in state:
                    state[key] = torch.zeros_like(flat, dtype=value.dtype)
                fragment.of(state[key]).copy_(shard(value, fragment.span))

    def holdings(self) -> Holdings:
        """Add the second copy of the rank's weights that DeepSpeed updates, even of float32 ones."""
        parameters, gradients, optimizer = super().holdings()
        masters = [fragment.flat for fragment in self._fragments.values()]
        return Holdings([*parameters, *self._parameters.values()], gradients, [*optimizer, *masters])

    @contextmanager
    def evaluating(self) -> Iterator[Callable[..., Any]]:
        yield self.model if self._stage == 3 else self._module
        if self._stage == 3:
            self._engine.empty_partition_cache()


def _span_at_stage_3(parameter: Any) -> range:
    size = parameter.ds_tensor.ds_numel
    return range(parameter.ds_numel)[dist.get_rank() * size :][:size]


def _config(options: EngineConfig, elements: int) -> dict[str, Any]:
    bucket = min(elements, math.ceil((options.bucket_mb or _BUCKET_MB) * 2**20 / 4))
    zero = {"stage": options.sharding.stage, "reduce_bucket_size": bucket}
    if options.sharding.shards_parameters:
        # By default it would keep a billion gathered elements, and every tensor of under 100,000, for good.
        zero |= {"stage3_max_reuse_distance": 0, "stage3_param_persistence_threshold": 0}
        zero |= {"stage3_prefetch_bucket_size": bucket}
        # Or it replaces `F.linear` in the whole process, with one that rounds otherwise, for the replay too.
        zero |= {"memory_efficient_linear": False}
    return {
        "train_micro_batch_size_per_gpu": 1,  # only for its own reports
        "communication_data_type": "fp16" if options.half_precision else "fp32",
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero,
    }
