"""The interface between a backend and all else: loops, checks and checkpoints know only an `Engine`.

    with make_engine(model, make_optimizer, options) as engine:
        for batches in steps:
            for batch in batches:
                with engine.accumulating(last=batch is batches[-1]):
                    engine.backward(loss(engine.model, batch))
            engine.finish_gradients()
            engine.step([{"lr": 0.1}], clip=None)

barrier.py shows what such a loop adds in order to let its steps overlap.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, NamedTuple, Protocol, Self, cast

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from bench.parallel.barrier import Barrier
from bench.parallel.cuts import Cuts
from bench.system.collectives import COLLECTIVE_TIMEOUT
from bench.system.devices import Cpu
from bench.system.tensors import assign, gradient_hook_keys, is_dense, tensors_among
from bench.system.tensors.updates import total_norm

OptimizerState = Mapping[str, Mapping[str, Any]]  # by the parameter's name
GradientHook = Callable[[Tensor], Tensor | None]  # what it returns replaces the gradient
Settings = Mapping[str, Any]  # of one parameter group: its lr, and whatever else a schedule sets


@dataclass(frozen=True)
class Sharding:
    """What the ranks divide among them. By default every rank holds everything."""

    stage: int = 0  # as ZeRO counts: 1 is the optimizer's state, 2 the gradients too, 3 the parameters too
    ranks: int = 1  # that hold one copy between them. Rank r has the same shards as rank r + `ranks`
    # A rank receives only its shard of the mean gradient. All must then make equally many passes.
    scatters: bool = False
    each_pass: bool = False  # it exchanges after every micro-batch, and adds up the means

    @property
    def shards_parameters(self) -> bool:
        return self.stage == 3

    @property
    def parameter_ranks(self) -> int:
        return self.ranks if self.shards_parameters else 1

    @property
    def gradient_ranks(self) -> int:
        return self.ranks if self.scatters else 1


class OuterUpdate(NamedTuple):
    """How ranks that train apart come together: after so many updates, by an SGD with Nesterov's momentum."""

    period: int = 16
    lr: float = 1.0
    momentum: float = 0.0


class Stateful(Protocol):
    """What saves and loads its own state, as torch's modules and optimizers do."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class EngineConfig:
    """An engine's options. Only the layout is required; a backend ignores what is meant for another."""

    ranks: range  # those that this process plays: its own, or all of them under `serial`
    ranks_per_node: tuple[int, ...]
    transport: str = "gloo"
    device: Cpu = field(default_factory=Cpu)

    # The model.
    find_unused: bool = False  # it costs an exchange, so a model declares that it needs it
    writes_parameters: bool = False  # in the forward pass
    sparse: Mapping[str, int] = field(default_factory=dict)  # by name, each sparse gradient's sparse axes
    blocks: tuple[str, ...] = ()  # the modules that are gathered or compiled, as a pass calls them

    # The exchange.
    ordered: bool = False  # add in rank order, within each node and then across them, and divide last
    exact_terms: int | None = None  # under reduction=exact, the most micro-batches in a step
    half_precision: bool = False
    powersgd_rank: int = 1
    ratio: float = 0.01  # of each tensor, which top-k sends
    outer: OuterUpdate = OuterUpdate()  # of local SGD
    bucket_mb: float | None = None  # None leaves it to the backend
    sharding: Sharding = Sharding()
    cross_barrier: bool = False  # steps may overlap, if that saves time
    always_cross: bool = False  # and also if it saves none
    # The loop has tried the model and the optimizer beforehand, and itself tells the barrier of its steps.
    # Only in a user's script is it False, and the wrapper must then look out for itself.
    is_supervised: bool = True

    # The network.
    timeout: timedelta = COLLECTIVE_TIMEOUT  # of a wait for another rank
    has_network: bool = False  # real or emulated, and not loopback
    link_bytes_per_second: float | None = None  # of the slowest link, where it is known
    link_delay: float = 0
    server_hosts: tuple[int, ...] = ()  # the nodes are the first hosts

    # Duties of a correct exchange, which an injected fault may switch off.
    average: bool = True  # or else leave the sum
    broadcast_weights: bool = True
    broadcast_buffers: bool = True
    joins_replicas: bool = True  # under hybrid sharding; or else each group averages only within itself

    @property
    def world_size(self) -> int:
        return sum(self.ranks_per_node)

    def why_crossing_is_futile(self, on_gpu: bool) -> str | None:
        """Return why crossing the barrier would gain nothing in this layout, if it would not."""
        if self.world_size == 1:
            return "one rank has no exchange to hide"
        if not (self.has_network or on_gpu):
            return "without a network, the exchange takes the same cores as the passes"
        return None

    @property
    def cuts(self) -> Cuts:
        nodes = len(self.ranks_per_node)
        return Cuts(
            self.bucket_mb, self.has_network, nodes, self.link_bytes_per_second, self.link_delay, self.ordered
        )


def is_ordered(reduction: str, compression: str, unasked: bool) -> bool:
    """Return whether sums are in rank order with these keys, under a backend that may be so `unasked`."""
    if reduction == "native":
        return unasked and compression == "none"
    return reduction == "ordered"


class Spans(NamedTuple):
    """The elements that this rank holds, by the parameter's name and counted in row-major order."""

    parameters: Mapping[str, range]
    gradients: Mapping[str, range]
    optimizer: Mapping[str, range]  # those that it updates


class Holdings(NamedTuple):
    """The tensors whose memory a rank is using."""

    parameters: Sequence[Tensor]
    gradients: Sequence[Tensor]
    optimizer: Sequence[Tensor]


class Engine(ABC):
    """A model and its optimizer under one backend, in one process.

    The methods here suit a torch optimizer on whole tensors; a backend that shards overrides them. The
    `local_` methods give this rank's own memory as plain tensors, by the plain model's names: the whole
    tensor, or the shard that `spans` names. None of those communicates.
    """

    optimizer: Optimizer
    rounds_norm_otherwise = False  # than torch does when it clips
    method: Stateful | None = None  # a lossy one that has this rank's state, such as residuals

    def __init__(self, module: nn.Module, options: EngineConfig) -> None:
        """Note the model's parameters and hooks, before the backend replaces those or adds to them."""
        self._module = module
        self._wrapped: Callable[..., Any] = module  # a backend may put its wrapper here
        self._options = options
        self._local_optimizer: Optimizer | None = None
        self._parameters: dict[str, Tensor] = dict(module.named_parameters())
        self._trainable = {name: p for name, p in self._parameters.items() if p.requires_grad}
        self._leaves = self._trainable  # the tensors into which autograd accumulates
        self._leading_hooks = gradient_hook_keys(module.parameters())
        whole = {name: range(parameter.numel()) for name, parameter in self._parameters.items()}
        trained = {name: whole[name] for name in self._trainable}
        self.spans = Spans(whole, trained, trained)
        self.barrier = Barrier()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None:  # closing may wait for the other ranks, which after an error never come
            self.close()

    def close(self) -> None:  # noqa: B027
        """Release what the backend holds, after the last step."""

    @property
    def model(self) -> Callable[..., Any]:
        """What the forward pass must call."""
        return self._wrapped

    @abstractmethod
    def accumulating(self, *, last: bool) -> AbstractContextManager[object]:
        """Enclose one micro-batch's forward and backward pass.

        The step's first forward pass sees rank 0's buffers. The exchange may begin during the last.
        """

    def backward(self, loss: Tensor) -> None:
        loss.backward()

    @abstractmethod
    def finish_gradients(self) -> None:
        """Leave each gradient the mean over the ranks. A rank that had no micro-batch calls it too.

        A gradient that some ranks lack counts as zero there. One that all lack stays None.
        """

    def step(self, settings: Sequence[Settings], clip: float | None) -> None:
        """Clip to that norm, update with each parameter group's settings, and drop the gradients."""
        for group, values in zip(self._param_groups(), settings, strict=True):
            group.update(values)
        self._update(clip)

    def zero_grad(self) -> None:
        self.optimizer.zero_grad()

    def evaluating(self) -> AbstractContextManager[Callable[..., Any]]:
        """Give what a test must call. Where the parameters are sharded, all ranks must call it alike."""
        return nullcontext(self._module)

    def learning_rates(self) -> list[float]:
        """Return the rates that the last update really had."""
        return [float(group["lr"]) for group in self._param_groups()]

    def register_gradient_hook(
        self, name: str, hook: GradientHook, *, accumulated: bool = False, last: bool = False
    ) -> RemovableHandle:
        """Call `hook` with this rank's gradient of each pass, after the model's hooks, before the backend.

        With `accumulated` it gets the sum over the passes so far. With `last` it runs after all such hooks.
        """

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
        """Return the parameters that the model had when the engine was made, frozen ones too."""
        return self._parameters

    def local_gradients(self) -> Mapping[str, Tensor | None]:
        """Return the gradients of the parameters that were trainable when the engine was made."""
        return {name: parameter.grad for name, parameter in self._trainable.items()}

    def local_optimizer_state(self) -> OptimizerState:
        return {name: self._states().get(parameter, {}) for name, parameter in self._trainable.items()}

    @torch.no_grad()
    def load_full_state(self, parameters: Mapping[str, Tensor], optimizer_state: OptimizerState) -> None:
        """Take this rank's shards of these whole tensors."""
        for name, parameter in self._module.named_parameters():
            if is_dense(parameter):
                assign(parameter, parameters[name])
            if self.spans.optimizer.get(name):
                for key, value in optimizer_state.get(name, {}).items():
                    self._states()[parameter][key] = self._state_beside(parameter, key, value)

    def holdings(self) -> Holdings:
        parameters = list(self.local_parameters().values())
        gradients = (*self.local_gradients().values(), *(leaf.grad for leaf in self._leaves.values()))
        states = (value for state in self.local_optimizer_state().values() for value in state.values())
        return Holdings(parameters, tensors_among(gradients), tensors_among(states))

    def update_only(self, local: Optimizer) -> None:
        """Note that `optimizer` hands this rank's share of the tensors to `local`, which has their state."""
        self._local_optimizer = local
        own = {parameter for group in local.param_groups for parameter in group["params"]}
        spans = {name: range(p.numel() if p in own else 0) for name, p in self._trainable.items()}
        self.spans = self.spans._replace(optimizer=spans)

    def residuals(self) -> Sequence[Tensor | None]:
        """Return what a lossy exchange left out of each gradient, for later. They never change in place."""
        return ()

    def exchange_state(self) -> Mapping[str, Tensor]:
        """Return all that this rank's exchange carries from step to step. A resume writes into it."""
        return {}

    def _update(self, clip: float | None) -> None:
        if clip is not None:
            parameters = list(self._trainable.values())
            nn.utils.clip_grads_with_norm_(parameters, clip, total_norm(p.grad for p in parameters))
        self.optimizer.step()
        self.zero_grad()

    def _param_groups(self) -> list[dict[str, Any]]:
        return self.optimizer.param_groups

    def _states(self) -> dict[Tensor, Any]:
        return (self._local_optimizer or self.optimizer).state

    def _state_beside(self, parameter: Tensor, key: str, value: Any) -> Any:
        """Copy a piece of the optimizer's state to the device on which torch's optimizers keep it."""
        if not torch.is_tensor(value):
            return value
        groups = (group for group in self._param_groups() if any(p is parameter for p in group["params"]))
        counts_on_host = key == "step" and not any(g.get("fused") or g.get("capturable") for g in groups)
        return value.to("cpu" if counts_on_host else parameter.device, copy=True)


# The engine makes the optimizer, since it may first replace the parameters.
OptimizerFactory = Callable[[nn.Module], Optimizer]
EngineFactory = Callable[[nn.Module, OptimizerFactory, EngineConfig], AbstractContextManager[Engine]]
