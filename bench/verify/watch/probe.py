"""What one rank sees of one checked step. Its hooks exist only during that step, and change nothing."""

import zlib
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from bench.verify.evidence import Evidence, Loss
from bench.verify.fingerprints import by_name, fingerprint
from bench.verify.watch.backward import PASSES, describe_loss
from bench.verify.watch.unwrap import (
    has_ddp,
    is_ordinary,
    optimized,
    require_replica,
    require_whole_world,
    unwrapped_model,
)
from bench.workloads.data import tensors_in

# Smaller inputs may be equal by chance.
LEAST_ELEMENTS = 16

Hook = Callable[..., Any]


def weights_evidence(step: int, model: nn.Module, optimizer: Optimizer) -> Evidence:
    require_replica(model, optimizer)
    model = unwrapped_model(model)
    named = dict(model.named_parameters()) | optimized(model, optimizer)
    return Evidence(
        step,
        weights=by_name(named),
        may_differ=[name for name, parameter in named.items() if not parameter.requires_grad],
        layout=_layout(named),
        has_nan_weights=any(bool(p.isnan().any()) for p in named.values() if p.requires_grad),
    )


def _layout(named: Mapping[str, Tensor], *more: int) -> int:
    return zlib.crc32(repr([[(name, t.shape, t.dtype) for name, t in named.items()], more]).encode())


class ScriptProbe:
    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        require_replica(model, optimizer)
        self._is_under_ddp, self._wrapped = False, model
        self._model = model = unwrapped_model(model)
        self._optimizer = optimizer
        self.named = {name: p for name, p in optimized(model, optimizer).items() if p.requires_grad}
        # This rank's own gradient since it was last zeroed, and the magnitudes of its terms, on the CPU.
        self.sums: dict[str, Tensor] = {}
        self.magnitudes: dict[str, Tensor] = {}
        self._seen = Evidence(0)
        self._losses: list[Loss] = []
        self._next_loss: Loss | None = None
        self._norms = {layer: name for name, layer in model.named_modules() if hasattr(layer, "running_mean")}
        self._last_gradients = self._gradient_hashes()
        self._state_before: int | None = None

    def evidence(self, before: Evidence) -> Evidence:
        """Once the gradients have reached the optimizer. `before` has the weights."""
        loss, buffers = self._losses[-1] if self._losses else Loss(), self._seen.buffers or {}
        if getattr(self._optimizer, "grad_scale", None) is not None:  # a fused one unscales by itself
            loss = loss._replace(by_scaler=1)
        # DDP keeps buffers as it was told to, and only a norm's statistics are known to be meant as one.
        shared = () if self._is_under_ddp or has_ddp(self._wrapped) else ("running_mean", "running_var")
        rates = [float(group.get("lr") or 0) for group in self._optimizer.param_groups]
        return replace(
            self._seen,
            step=before.step,
            weights=before.weights,
            has_nan_weights=before.has_nan_weights,
            layout=_layout(self.named, before.layout, len(rates)),
            may_differ=before.may_differ + [name for name in buffers if not name.endswith(shared)],
            gradients=self._gradient_hashes(),
            rates=rates,
            passes=len(self._losses),
            loss=loss,
            local_gradients=by_name(self.sums),
            is_finite=all(bool(magnitude.isfinite().all()) for magnitude in self.magnitudes.values()),
        )

    def attach(self, guarded: Callable[[Hook], Hook], cleanup: ExitStack) -> None:
        def outside_graphs(hook: Hook) -> Hook:
            def unless_traced(*seen: Any) -> Any:
                # A compiler or a tracer must find nothing here to record.
                is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
                return None if is_traced or PASSES.depth else hook(*seen)

            return unless_traced

        # Hooks for all modules, since one on the model would be copied and pickled with it.
        cleanup.enter_context(register_module_forward_pre_hook(outside_graphs(guarded(self._before_forward))))
        after = register_module_forward_hook(outside_graphs(guarded(self._after_forward)), with_kwargs=True)
        cleanup.enter_context(after)
        # The handle leaves this entry, which makes torch take its slow path for every module.
        cleanup.callback(nn.modules.module._global_forward_hooks_with_kwargs.pop, after.id, None)
        for name, parameter in self.named.items():
            cleanup.enter_context(parameter.register_hook(guarded(partial(self._see_gradient, name))))
        PASSES.listen(listener := guarded(self._before_backward))
        cleanup.callback(PASSES.forget, listener)

    def delivered(self) -> list[Tensor | None]:
        return [None if p.grad is None else p.grad.detach().to_dense() for p in self.named.values()]

    def _gradient_hashes(self) -> dict[str, int]:
        """Of the gradients that are not zero."""
        pairs = zip(self.named, self.delivered(), strict=True)
        return {name: fingerprint(grad) for name, grad in pairs if grad is not None and grad.any()}

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        # Frameworks hand out the module inside DDP, so the wrapper may show only here.
        if isinstance(module, DistributedDataParallel) and set(module.parameters()) & {*self.named.values()}:
            self._is_under_ddp = True
            require_whole_world(module)
        if not (module.training or torch.is_grad_enabled()):
            return
        if module is self._model and not self._seen.saw_forward:
            self._seen.saw_forward, self._state_before = True, self._random_state()
            self._see_buffers(module, "")
        elif hasattr(module, "running_mean") and module in self._norms:
            # Again, since the model itself may have broadcast them by now.
            self._see_buffers(module, self._norms.pop(module))

    def _see_buffers(self, module: nn.Module, prefix: str) -> None:
        named = module.named_buffers(prefix)
        hashes = {name: fingerprint(buffer) for name, buffer in named if is_ordinary(buffer)}
        self._seen.buffers = (self._seen.buffers or {}) | hashes

    def _after_forward(self, module: nn.Module, inputs: Any, named: Any, output: Any) -> None:
        if not (module is self._model and torch.is_grad_enabled()):
            return
        if self._state_before is not None and self._state_before != self._random_state():
            self._seen.random_states = [(dist.get_rank(), self._state_before)]
            self._seen.uses_randomness = True
        self._state_before = None
        tensors = [
            tensor
            for tensor in tensors_in([inputs, named])
            if is_ordinary(tensor) and tensor.layout == torch.strided and tensor.dim()
        ]
        for first in tensors[:1]:
            self._seen.input_samples += first.size(0)
            self._seen.input_elements += first.numel()
        if sum(tensor.numel() for tensor in tensors) >= LEAST_ELEMENTS:
            with suppress(RuntimeError):  # under vmap they have no memory of their own
                self._seen.inputs.append(tuple(map(fingerprint, tensors)))

    def _random_state(self) -> int:
        device = next(self._model.parameters()).device
        return fingerprint(
            torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
        )

    def _before_backward(self, loss: object, scaler: GradScaler | None) -> None:
        self._next_loss = describe_loss(loss, scaler)
        for name, gradient in zip(self.named, self.delivered(), strict=True):
            if gradient is None or not gradient.any():  # zeroed, perhaps after a step that a scaler skipped
                for seen in (self.sums, self.magnitudes, self._seen.left_over):
                    seen.pop(name, None)
            elif not self._losses:
                self._seen.left_over[name] = fingerprint(gradient) == self._last_gradients.get(name)
        if not self.sums:
            self._losses = []

    def _see_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is None or not PASSES.depth:  # torch.autograd.grad accumulates nothing
            return
        if self._next_loss:
            self._losses.append(self._next_loss)
            self._next_loss = None
        local = gradient.detach().to_dense().to("cpu", torch.promote_types(gradient.dtype, torch.float32))
        self.sums[name] = local + self.sums.get(name, 0)
        self.magnitudes[name] = local.abs() + self.magnitudes.get(name, 0)
