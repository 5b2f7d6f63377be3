"""What one rank sees of one checked step. Its hooks exist only during that step, and change nothing."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel

from bench.verify.fingerprints import fingerprint, fingerprints
from bench.verify.watch.backward import PASSES, Loss, described
from bench.verify.watch.subjects import is_ordinary, require_whole_world
from bench.workloads.data import tensors_in

# Smaller inputs may be equal by chance.
_LEAST_ELEMENTS = 16

Hook = Callable[..., Any]


class Witness:
    def __init__(self, model: nn.Module, named: Mapping[str, Tensor]) -> None:
        self.named = {name: parameter for name, parameter in named.items() if parameter.requires_grad}
        # This rank's own gradient since it was last zeroed, and the magnitudes of its terms, on the CPU.
        self.sums: dict[str, Tensor] = {}
        self.magnitudes: dict[str, Tensor] = {}
        self.passes: list[Loss] = []
        # Gradients that were there before the first pass, and whether just as the last update left them.
        self.left_over: dict[str, bool] = {}
        self.buffers: dict[str, int] = {}
        self.inputs: list[list[int | None]] = []
        self.samples = self.elements = 0
        self.random_state: int | None = None  # if the first forward pass drew from it
        self.saw_forward = self.saw_ddp = False
        self._model = model
        self._norms = {layer: name for name, layer in model.named_modules() if hasattr(layer, "running_mean")}
        self._last_gradients = self.gradient_prints()
        self._state_before: int | None = None
        self._coming: Loss | None = None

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

    def gradient_prints(self) -> dict[str, int]:
        """Of the gradients that are not zero."""
        pairs = zip(self.named, self.delivered(), strict=True)
        return {name: fingerprint(grad) for name, grad in pairs if grad is not None and grad.any()}

    def _before_forward(self, module: nn.Module, inputs: Any) -> None:
        # Frameworks hand out the module inside DDP, so the wrapper may show only here.
        if isinstance(module, DistributedDataParallel) and set(module.parameters()) & {*self.named.values()}:
            self.saw_ddp = True
            require_whole_world(module)
        if not (module.training or torch.is_grad_enabled()):
            return
        if module is self._model and not self.saw_forward:
            self.saw_forward, self._state_before = True, self._random_state()
            self._see_buffers(module, "")
        elif hasattr(module, "running_mean") and module in self._norms:
            # Again, since the model itself may have broadcast them by now.
            self._see_buffers(module, self._norms.pop(module))

    def _see_buffers(self, module: nn.Module, prefix: str) -> None:
        named = module.named_buffers(prefix)
        self.buffers |= {name: fingerprint(buffer) for name, buffer in named if is_ordinary(buffer)}

    def _after_forward(self, module: nn.Module, inputs: Any, named: Any, output: Any) -> None:
        if not (module is self._model and torch.is_grad_enabled()):
            return
        if self._state_before not in (None, self._random_state()):
            self.random_state = self._state_before
        self._state_before = None
        tensors = [
            tensor
            for tensor in tensors_in([inputs, named])
            if is_ordinary(tensor) and tensor.layout == torch.strided and tensor.dim()
        ]
        for first in tensors[:1]:
            self.samples, self.elements = self.samples + first.size(0), self.elements + first.numel()
        if sum(tensor.numel() for tensor in tensors) >= _LEAST_ELEMENTS:
            with suppress(RuntimeError):  # under vmap they have no memory of their own
                self.inputs.append(fingerprints(tensors))

    def _random_state(self) -> int:
        device = next(self._model.parameters()).device
        return fingerprint(
            torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
        )

    def _before_backward(self, loss: object, scaler: GradScaler | None) -> None:
        self._coming = described(loss, scaler)
        for name, gradient in zip(self.named, self.delivered(), strict=True):
            if gradient is None or not gradient.any():  # zeroed, perhaps after a step that a scaler skipped
                for seen in (self.sums, self.magnitudes, self.left_over):
                    seen.pop(name, None)
            elif not self.passes:
                self.left_over[name] = fingerprint(gradient) == self._last_gradients.get(name)
        if not self.sums:
            self.passes = []

    def _see_gradient(self, name: str, gradient: Tensor | None) -> None:
        if gradient is None or not PASSES.depth:  # torch.autograd.grad accumulates nothing
            return
        if self._coming:
            self.passes.append(self._coming)
            self._coming = None
        local = gradient.detach().to_dense().to("cpu", torch.promote_types(gradient.dtype, torch.float32))
        self.sums[name] = local + self.sums.get(name, 0)
        self.magnitudes[name] = local.abs() + self.magnitudes.get(name, 0)
