"""The model under the run's backend, on one rank.

DDP, a sharding library or the compiler may each fail on a model that trains by itself. Sharding also needs to
know in which order a pass calls the model's blocks, and whether every pass uses the same parameters.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from bench.config.factories import user_code_errors
from bench.errors import BadInput, Inapplicable, format_error
from bench.harness.preflight.child import StartAgain, Trial
from bench.harness.workloads.models import compile_blocks, find_blocks
from bench.parallel import ddp
from bench.parallel.engine import EngineConfig, EngineFactory
from bench.system.console import discard_output
from bench.system.tensors import is_dense, named_trainable, tensors_in

_PASSES_TO_SEE_USAGE = 6


class _Usage(NamedTuple):
    """Which blocks and parameters a model's passes use."""

    blocks: tuple[str, ...]  # as every pass calls them; none if the passes differ
    sometimes_unused: list[str]
    never_used: list[str]


def try_backend(trial: Trial, model: nn.Module) -> None:
    """Refuse a model that the backend or the compiler cannot take, and learn its blocks."""
    config = trial.config
    backend = trial.backend
    architecture = trial.workload.architecture
    if backend.wraps_ddp and trial.backend_gets_model and architecture.from_factory:
        _try_ddp(trial, model)
    if backend.factory:
        with user_code_errors(f"{backend.factory} failed on one rank", "Mend that"):
            _steps_under(trial, backend.engine, model, find_unused=architecture.sometimes_unused)
    is_sharded = backend.sharding.scatters and trial.backend_gets_model and architecture.is_external
    if not (is_sharded or config.compile):
        return
    usage = _usage_of(trial, model)
    if config.compile:  # This also fills torch's cache, so that no rank compiles against the timeout.
        compiled = _fresh(trial, model)
        with user_code_errors(f"{trial.name} cannot be compiled", "Mend that, or leave compile out"):
            compile_blocks(compiled, usage.blocks)
            trial.loss(compiled).backward()
    if is_sharded:
        _try_sharding(trial, model, usage)
    trial.learn(blocks=usage.blocks)


def _fresh(trial: Trial, model: nn.Module) -> nn.Module:
    """Return a model that no backend has touched, if the factory can give one."""
    return trial.workload.build_model(trial.config.seed) if trial.workload.architecture.builds_anew else model


def _steps_under(trial: Trial, make_engine: EngineFactory, model: nn.Module, **options: Any) -> None:
    """Make two steps and a test under an engine, since DDP complains of a step only in the next."""
    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

    def optimizer(plain: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.SGD(named_trainable(plain).values(), lr=0)

    on_one_rank = EngineConfig(range(1), (1,), sparse=trial.workload.architecture.sparse, **options)
    with make_engine(model, optimizer, on_one_rank) as engine:
        for _ in range(2):
            with engine.accumulating(last=True):
                engine.backward(trial.loss(engine.model))
            engine.finish_gradients()
            engine.zero_grad()
        with engine.evaluating() as wrapped:
            trial.test(model, wrapped)


def _first_sentence(error: Exception) -> str:
    return format_error(error).removeprefix("RuntimeError: ").partition(". ")[0]


def _try_ddp(trial: Trial, model: nn.Module) -> None:
    """Refuse a model that fails under DDP, and say whether the other `find_unused` would mend that."""

    def failure(find_unused: bool) -> str | None:
        try:
            _steps_under(trial, ddp.DdpEngine, _fresh(trial, model), find_unused=find_unused)
        except RuntimeError as error:
            return _first_sentence(error)
        return None

    discard_output(2)  # DDP's advice on speed is for the ranks' logs.
    find_unused = trial.config.model.find_unused
    said = failure(find_unused)
    if said is None:
        return
    if failure(not find_unused):
        fix = "Use backend=bucketed"
    elif find_unused:
        fix = "It hides from DDP what it uses, as reentrant checkpoints do. Use model.find_unused=false"
    else:
        fix = "It leaves parameters unused. Use model.find_unused=true"
    raise BadInput(f"{trial.name} trains by itself, but not under torch's DDP ({said}). {fix}.")


def _try_sharding(trial: Trial, model: nn.Module, usage: _Usage) -> None:
    """Refuse a model that cannot be sharded, after trying it whole if it fails block by block."""
    key = f"backend={trial.config.backend.name}"
    for reason in _obstacles_to_sharding(trial, model, usage):
        raise Inapplicable(f"{key} cannot take {trial.name}: it {reason}. backend=zero can.")
    sharding = replace(trial.backend.sharding, ranks=1)
    blocks = usage.blocks if sharding.shards_parameters else ()
    for stream in (1, 2):  # What the library says is for the ranks' logs.
        discard_output(stream)
    try:
        _steps_under(trial, trial.backend.engine, _fresh(trial, model), sharding=sharding, blocks=blocks)
    except Exception as error:
        if blocks:
            raise StartAgain({"has_blocks": False}) from error
        raise Inapplicable(
            f"{trial.name} trains by itself, but not under {key} ({_first_sentence(error)}). "
            "Use backend=zero."
        ) from error
    if usage.sometimes_unused:
        trial.learn(sometimes_unused=True)


def _obstacles_to_sharding(trial: Trial, model: nn.Module, usage: _Usage) -> Iterator[str]:
    backend = trial.backend
    if trial.workload.architecture.writes_parameters:
        yield "writes to its parameters in the forward pass, which the shards would not keep"
    memory = {id(p): range(p.data_ptr(), p.data_ptr() + p.nbytes) for p in model.parameters() if is_dense(p)}
    for path, value in trial.workload.attributes_of(model).objects.items():
        address = value.data_ptr() if isinstance(value, Tensor) and is_dense(value) else 0
        if any(address in span for key, span in memory.items() if key != id(value)):
            view = path.removeprefix("model.")
            yield f"keeps {view} as a view of a parameter, whose memory sharding replaces"
    yield from backend.obstacles(model, backend.sharding)
    if usage.sometimes_unused and not backend.takes_unused:
        yield f"uses {usage.sometimes_unused[0]} only in some passes, and all ranks must send the same"
    if usage.never_used and backend.zeros_for_unused and trial.recipe.moves_on_zero_gradient:
        yield f"never uses {usage.never_used[0]}, which would get zeros and so decay. Freeze it"


def _usage_of(trial: Trial, model: nn.Module) -> _Usage:
    """Trace the run's first passes and a test."""
    tracer = _BlockTracer(model, find_blocks(model) if trial.workload.architecture.has_blocks else ())
    named = named_trainable(model)
    orders = set()
    used = []
    for batch in trial.plan.first_batches(_PASSES_TO_SEE_USAGE):
        model.zero_grad()
        with tracer.tracing():
            loss = trial.workload.forward(model, batch)
        loss.backward()
        orders.add(tuple(tracer.calls))
        used.append({name for name, parameter in named.items() if parameter.grad is not None})
    model.zero_grad()
    with tracer.tracing():
        trial.test(model, model)
    ever, always = set.union(*used), set.intersection(*used)
    return _Usage(
        blocks=tuple(path for path in orders.pop() if path not in tracer.leaky) if len(orders) == 1 else (),
        sometimes_unused=[name for name in named if name in ever and name not in always],
        never_used=[name for name in named if name not in ever],
    )


class _BlockTracer(TorchFunctionMode):
    """Lists the blocks that a pass calls, and finds those whose parameters are used from outside them."""

    def __init__(self, model: nn.Module, blocks: Sequence[str]) -> None:
        super().__init__()
        self.calls: list[str] = []  # of the latest pass
        self.leaky: set[str] = set()
        self._running: str | None = None
        self._blocks = {path: model.get_submodule(path) for path in blocks}
        self._homes = {id(p): path for path, block in self._blocks.items() for p in block.parameters()}

    @contextmanager
    def tracing(self) -> Iterator[None]:
        self.calls = []
        with ExitStack() as hooks, self:
            for path, block in self._blocks.items():
                hooks.enter_context(block.register_forward_pre_hook(partial(self._enter, path), prepend=True))
                hooks.enter_context(block.register_forward_hook(self._leave))
            yield

    def _enter(self, path: str, *_: object) -> None:
        self.calls.append(path)
        self._running = path

    def _leave(self, *_: object) -> None:
        self._running = None

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if list(tensors_in(result)):  # To ask for a weight's type or shape is no use of it.
            homes = {self._homes.get(id(tensor)) for tensor in tensors_in([args, kwargs])}
            self.leaky |= {home for home in homes if home and home != self._running}
        return result
