"""What one rank sees of one checked step. Its hooks exist only during that step, and change nothing."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from bench.system.tensors.batches import tensors_in
from bench.system.tensors.fingerprints import by_name, fingerprint
from bench.verify.evidence import LEAST_ELEMENTS as LEAST_ELEMENTS  # moved
from bench.verify.evidence import Evidence, Loss
from bench.verify.twin.shards import Shard
from bench.verify.watch.backward import PASSES, describe_loss
from bench.verify.watch.forward import listening_to_calls
from bench.verify.watch.gradients import Gradients, LocalGradients
from bench.verify.watch.rendezvous import Unwatchable
from bench.verify.watch.replica import GATHERED, Replica, layout
from bench.verify.watch.unwrap import has_ddp, is_ordinary, require_whole_world, unwrapped_model

Hook = Callable[..., Any]


class ScriptProbe:
    def __init__(self, replica: Replica, guarded: Callable[[Hook], Hook], cleanup: ExitStack) -> None:
        self.replica, self._guarded, self._cleanup = replica, guarded, cleanup
        self.named = {name: shard for name, shard in replica.optimized().items() if shard.held.requires_grad}
        self._held = {shard.held for shard in self.named.values()}
        self.is_late = False  # it began inside the optimizer's step
        self._models = [unwrapped_model(model.outermost) for model in replica.models]
        self._first_called: nn.Module | None = None
        self._is_under_ddp = False
        self._local = LocalGradients(self.named)
        self._seen = Evidence(0)
        self._losses: list[Loss] = []
        self._next_loss: Loss | None = None
        self._prefixes = {module: prefix for prefix, module in replica.modules()}
        self._unseen = {*self._models, *(layer for layer in self._prefixes if hasattr(layer, "running_mean"))}
        self._sharded_within = _sharded_within(replica, self.named)
        self._hooked = WeakIdKeyDictionary()
        self._state_before: int | None = None

    def attach(self) -> None:
        guarded, cleanup = self._guarded, self._cleanup
        cleanup.enter_context(listening_to_calls(guarded(self._before_forward), guarded(self._after_forward)))
        for name, shard in self.named.items():
            if not shard.is_sharded:
                self._hook(name, shard.held)
        cleanup.enter_context(
            PASSES.listening(guarded(self._before_backward), guarded(self._local.after_pass))
        )

    def evidence(self, before: Evidence) -> tuple[Evidence, Gradients]:
        """Once the gradients have reached the optimizer. `before` has the weights."""
        optimizer, now = self.replica.optimizer, self.replica.parameters()
        named = {name: now[name] for name in self.named}
        if any(shard.is_sharded and shard.held is not self.named[name].held for name, shard in named.items()):
            raise Unwatchable(GATHERED)
        loss, buffers = self._losses[-1] if self._losses else Loss(), self._seen.buffers or {}
        # A fused optimizer unscales by itself. After an overflow it is called too, but does nothing.
        if getattr(optimizer, "grad_scale", None) is not None and not getattr(optimizer, "found_inf", False):
            loss = loss._replace(by_scaler=1)
        # DDP and FSDP keep buffers as they were told to, and only a norm's are known to be meant as one.
        is_wrapped = self._is_under_ddp or before.spans or any(map(has_ddp, self._prefixes))
        shared = () if is_wrapped else ("running_mean", "running_var")
        rates = [float(group.get("lr") or 0) for group in optimizer.param_groups]
        delivered = (
            (name, s.gradient.detach().to_dense()) for name, s in named.items() if s.gradient is not None
        )
        evidence = replace(
            self._seen,
            step=before.step,
            weights=before.weights,
            spans=before.spans,
            has_nan_weights=before.has_nan_weights,
            layout=layout(named, before.layout, len(rates)),
            may_differ=before.may_differ + [name for name in buffers if not name.endswith(shared)],
            gradients={name: fingerprint(gradient) for name, gradient in delivered if gradient.any()},
            rates=rates,
            passes=len(self._losses),
            missed_passes=self.is_late and not self._losses,
            loss=loss,
            local_gradients=by_name(self._local.sums),
            left_over=self._local.left_over,
            is_finite=all(bool(magnitude.isfinite().all()) for magnitude in self._local.magnitudes.values()),
        )
        return evidence, self._local.beside(named, self.replica.mixed_precision())

    def _before_forward(self, module: nn.Module) -> None:
        if PASSES.depth:
            return
        # Frameworks hand out the module inside DDP, so the wrapper may show only here.
        if isinstance(module, DistributedDataParallel) and self._held.intersection(module.parameters()):
            self._is_under_ddp = True
            require_whole_world(module)
        if not (module.training or torch.is_grad_enabled()):
            return
        is_model = any(module is model for model in self._models)
        if is_model and not self._seen.saw_forward:
            self._seen.saw_forward, self._state_before = True, self._random_state()
        # A norm's again, since the model itself may have broadcast them by now.
        if (is_model or hasattr(module, "running_mean")) and module in self._unseen:
            self._unseen.remove(module)
            self._see_buffers(module)

    def _see_buffers(self, module: nn.Module) -> None:
        hashes = {
            self._prefixes[member] + name: fingerprint(buffer)
            for member in module.modules()
            for name, buffer in member.named_buffers(recurse=False)
            if member in self._prefixes and is_ordinary(buffer)
        }
        self._seen.buffers = (self._seen.buffers or {}) | hashes

    def _after_forward(self, module: nn.Module, given: Any) -> None:
        if not torch.is_grad_enabled():
            return
        # This runs before FSDP's own hook, while the module still has its gathered parameters.
        for name, owner, attribute in self._sharded_within.get(id(module), ()):
            if (gathered := getattr(owner, attribute, None)) is not self.named[name].held:
                self._hook(name, gathered)
        if not PASSES.depth and any(module is model for model in self._models):
            self._see_inputs(module, given)

    def _see_inputs(self, model: nn.Module, given: Any) -> None:
        if self._state_before is not None and self._state_before != self._random_state():
            self._seen.random_states = [(dist.get_rank(), self._state_before)]
            self._seen.uses_randomness = True
        self._state_before = None
        tensors = [t for t in tensors_in(given) if is_ordinary(t) and t.layout == torch.strided and t.dim()]
        if self._first_called is None:
            self._first_called = model
        if tensors and model is self._first_called:  # the others get the same samples again
            self._seen.input_samples += tensors[0].size(0)
            self._seen.input_elements += tensors[0].numel()
        if sum(tensor.numel() for tensor in tensors) >= LEAST_ELEMENTS:
            with suppress(RuntimeError):  # under vmap they have no memory of their own
                self._seen.inputs.append(tuple(map(fingerprint, tensors)))

    def _random_state(self) -> int:
        device = next(self._models[0].parameters()).device
        return fingerprint(
            torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
        )

    def _hook(self, name: str, tensor: Tensor | None) -> None:
        if tensor is not None and tensor.requires_grad and is_ordinary(tensor) and tensor not in self._hooked:
            self._hooked[tensor] = None
            self._cleanup.enter_context(
                tensor.register_hook(self._guarded(partial(self._see_gradient, name)))
            )

    def _before_backward(self, loss: object, scaler: GradScaler | None) -> None:
        self._next_loss = describe_loss(loss, scaler)
        gathered = self.replica.gathered()  # a compiled module has run no hook
        for name, shard in self.named.items():
            self._hook(name, gathered.get(id(shard.held)))
        self._local.before_pass(is_first=not self._losses)
        if not self._local.sums:
            self._losses = []

    def _see_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is None or not PASSES.depth:  # torch.autograd.grad accumulates nothing
            return
        if self._next_loss:
            self._losses.append(self._next_loss)
            self._next_loss = None
        self._local.add(name, gradient)


def _sharded_within(replica: Replica, named: dict[str, Shard]) -> dict[int, list[tuple[str, nn.Module, str]]]:
    """By a module's id: each sharded parameter at any depth, since its own module may never be called."""
    owners = dict(replica.modules())  # a wrapper comes first, and gives way to what it wraps
    places = defaultdict(list)
    for name in (name for name, shard in named.items() if shard.is_sharded):
        ends = [0, *(index + 1 for index, character in enumerate(name) if character in ".:")]
        for prefix in (name[:end] for end in ends if name[:end] in owners):
            places[id(owners[prefix])].append((name, owners[name[: ends[-1]]], name[ends[-1] :]))
    return places
