"""What engines have in common: a torch optimizer, and hooks on the parameters that autograd sees."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from bench.parallel.engine import Crossing, GradientHook, Holdings, OptimizerState, Settings, Spans
from bench.system.tensors import assign, gradient_hook_keys, is_dense, tensors_among
from bench.system.tensors.norms import total_norm


class BaseEngine:
    """As it stands, every tensor is whole. Make it while the model is still plain."""

    optimizer: Optimizer
    crossing: Crossing | None = None

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._parameters: dict[str, Tensor] = dict(module.named_parameters())
        self._trainable = {name: p for name, p in self._parameters.items() if p.requires_grad}
        self._leaves = self._trainable  # of the autograd graph
        self._leading_hooks = gradient_hook_keys(module.parameters())
        whole = {name: range(parameter.numel()) for name, parameter in self._parameters.items()}
        trained = {name: whole[name] for name in self._trainable}
        self.spans = Spans(whole, trained, trained)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def step(self, settings: Sequence[Settings], clip: float | None) -> None:
        for group, values in zip(self._groups(), settings, strict=True):
            group.update(values)
        self._update(clip)

    def _groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def _update(self, clip: float | None) -> None:
        if clip is not None:
            parameters = list(self._trainable.values())
            nn.utils.clip_grads_with_norm_(parameters, clip, total_norm(p.grad for p in parameters))
        self.optimizer.step()
        self.zero_grad()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self._groups()]

    def register_gradient_hook(
        self, name: str, hook: GradientHook, *, accumulated: bool = False, last: bool = False
    ) -> RemovableHandle:
        def if_present(gradient: Tensor | None) -> Tensor | None:
            return None if gradient is None else hook(gradient)

        parameter = self._leaves[name]
        handle: RemovableHandle
        if accumulated:
            handle = parameter.register_post_accumulate_grad_hook(lambda p: if_present(p.grad))
        else:
            handle = parameter.register_hook(if_present)
        # Hooks run in the order of their insertion, so the backend's go to the back.
        if not last:
            self._leading_hooks.add(handle.id)
        hooks = cast(dict[int, object], handle.hooks_dict_ref())
        for key in [key for key in hooks if key not in self._leading_hooks]:
            hooks[key] = hooks.pop(key)
        return handle

    def local_parameters(self) -> Mapping[str, Tensor]:
        return self._parameters

    def local_gradients(self) -> Mapping[str, Tensor | None]:
        return {name: parameter.grad for name, parameter in self._trainable.items()}

    def local_optimizer_state(self) -> OptimizerState:
        return {name: self._states().get(parameter, {}) for name, parameter in self._trainable.items()}

    def _states(self) -> dict[Tensor, Any]:
        return self.optimizer.state

    @torch.no_grad()
    def load_full_state(self, parameters: Mapping[str, Tensor], optimizer_state: OptimizerState) -> None:
        for name, parameter in self._module.named_parameters():
            if is_dense(parameter):
                assign(parameter, parameters[name])
            if self.spans.optimizer.get(name):
                for key, value in optimizer_state.get(name, {}).items():
                    self._states()[parameter][key] = self._state_beside(parameter, key, value)

    def holdings(self) -> Holdings:
        gradients = (*self.local_gradients().values(), *(leaf.grad for leaf in self._leaves.values()))
        states = (value for state in self.local_optimizer_state().values() for value in state.values())
        return Holdings(
            list(self.local_parameters().values()), tensors_among(gradients), tensors_among(states)
        )

    def evaluating(self) -> AbstractContextManager[Callable[..., Any]]:
        return nullcontext(self._module)

    def residuals(self) -> Sequence[Tensor | None]:
        return ()

    def exchange_state(self) -> Mapping[str, Tensor]:
        return {}

    def attached(self) -> tuple[Any, Optimizer]:
        raise NotImplementedError

    def _state_beside(self, parameter: Tensor, key: str, value: Any) -> Any:
        """Copy a piece of the optimizer's state to where torch's optimizers keep it."""
        if not torch.is_tensor(value):
            return value
        groups = (group for group in self._groups() if any(p is parameter for p in group["params"]))
        counts_on_host = key == "step" and not any(g.get("fused") or g.get("capturable") for g in groups)
        return value.to("cpu" if counts_on_host else parameter.device, copy=True)
