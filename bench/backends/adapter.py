"""The Engine for any `Replica`. Each rank has whole tensors already, so nothing needs gathering."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from bench.backends.engine import Engine, EngineConfig, EngineFactory, OptimizerFactory, OptimizerState
from bench.backends.exact import exactly
from bench.backends.replica import Attach, ErrorFeedback, Replica
from bench.backends.tensors import trainable
from bench.state.norms import total_norm
from bench.state.tensors import assign, gradient_hook_keys, is_dense


def replicated(attach: Attach) -> EngineFactory:
    @contextmanager
    def engine(model: nn.Module, make_optimizer: OptimizerFactory, options: EngineConfig) -> Iterator[Engine]:
        parameters, models_hooks = dict(model.named_parameters()), gradient_hook_keys(model.parameters())
        chosen = exactly(attach, options.exact_terms) if options.exact_terms else attach
        with chosen(model, make_optimizer(trainable(model)), options) as replica:
            yield ReplicaEngine(replica, model, parameters, models_hooks)

    return engine


class ReplicaEngine:
    def __init__(
        self, replica: Replica, module: nn.Module, parameters: Mapping[str, Tensor], models_hooks: set[int]
    ) -> None:
        self.optimizer = replica.optimizer
        self._replica = replica
        self._module = module
        self._parameters = parameters
        self._trainable = {name: p for name, p in parameters.items() if p.requires_grad}
        self._leading_hooks = models_hooks

    @property
    def model(self) -> Callable[..., Any]:
        return self._replica.model

    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        return self._replica.accumulating(last=last)

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    def finish_gradients(self) -> None:
        self._replica.finish_gradients()

    def step(self, rates: Sequence[float], clip: float | None) -> None:
        groups = self.optimizer.param_groups
        if clip is not None:
            parameters = [parameter for group in groups for parameter in group["params"]]
            nn.utils.clip_grads_with_norm_(parameters, clip, total_norm(p.grad for p in parameters))
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
        self.optimizer.step()
        self.zero_grad()

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def learning_rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def register_gradient_hook(
        self, name: str, hook: Callable[[Tensor], None], *, accumulated: bool = False
    ) -> RemovableHandle:
        def if_present(gradient: Tensor | None) -> None:
            if gradient is not None:
                hook(gradient)

        parameter = self._trainable[name]
        handle: RemovableHandle
        if accumulated:
            handle = parameter.register_post_accumulate_grad_hook(lambda p: if_present(p.grad))
        else:
            handle = parameter.register_hook(if_present)
        # Hooks run in the order of their insertion, so the backend's go to the back.
        self._leading_hooks.add(handle.id)
        hooks = cast(dict[int, object], handle.hooks_dict_ref())
        for key in [key for key in hooks if key not in self._leading_hooks]:
            hooks[key] = hooks.pop(key)
        return handle

    def full_parameters(self) -> Mapping[str, Tensor]:
        return self._parameters

    def full_gradients(self) -> Mapping[str, Tensor | None]:
        return {name: parameter.grad for name, parameter in self._trainable.items()}

    def full_optimizer_state(self) -> OptimizerState:
        return {name: self.optimizer.state.get(parameter, {}) for name, parameter in self._trainable.items()}

    def full_model(self) -> nn.Module:
        return self._module

    @torch.no_grad()
    def load_full_state(self, parameters: Mapping[str, Tensor], optimizer_state: OptimizerState) -> None:
        for name, parameter in self._module.named_parameters():
            if is_dense(parameter):
                assign(parameter, parameters[name])
            for key, value in optimizer_state.get(name, {}).items():
                device = "cpu" if key == "step" else parameter.device  # as torch's optimizers keep it
                self.optimizer.state[parameter][key] = value.to(device, copy=True)

    def residuals(self) -> Sequence[Tensor | None]:
        return self._replica.residuals() if isinstance(self._replica, ErrorFeedback) else ()

    def exchange_state(self) -> Mapping[str, Tensor]:
        return self._replica.exchange_state() if isinstance(self._replica, ErrorFeedback) else {}
