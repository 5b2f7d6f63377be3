"""The model under the backend, on one rank."""

import itertools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench.config.factories import user_code_errors
from bench.config.schema import Config
from bench.errors import BadInput, Inapplicable, format_error
from bench.harness.preflight.usage import Usage, usage_of
from bench.harness.recipe import Recipe
from bench.harness.workloads.compiling import compile_blocks
from bench.harness.workloads.plan import MicroBatch, Plan
from bench.harness.workloads.workload import Workload
from bench.parallel import ddp
from bench.parallel.adapter import replicated
from bench.parallel.backend import Backend
from bench.parallel.engine import EngineConfig, EngineFactory
from bench.parallel.tensors import trainable
from bench.system.tensors import is_dense

_PASSES_TO_SEE_USAGE = 6


@dataclass(frozen=True)
class BackendTrial:
    config: Config
    workload: Workload
    backend: Backend
    recipe: Recipe
    name: str  # of the model, in messages
    plan: Plan

    def traits(self, model: nn.Module, arrivals: Counter[str]) -> dict[str, Any]:
        """`arrivals` is the most gradients that each parameter got in one backward pass."""
        config, backend, architecture = self.config, self.backend, self.workload.architecture
        is_attached_to_it = config.reduction != "exact" and not config.paced
        needs_one_arrival = self.recipe.needs_norms or (backend.overlaps and is_attached_to_it)
        if needs_one_arrival and (twice := [name for name, count in arrivals.items() if count > 1]):
            who = (
                f"lr_scaling={config.lr_scaling}"
                if self.recipe.needs_norms
                else f"backend={config.backend.name}"
            )
            raise BadInput(
                f"{self.name} gives {twice[0]} its gradient in several parts, and {who} would take the "
                "first for the whole. Checkpoint the layers that share it with use_reentrant=False."
            )
        if backend.wraps_ddp and is_attached_to_it and architecture.from_factory:
            self._try_ddp(model)
        if backend.factory:
            with user_code_errors(f"{backend.factory} failed on one rank", "Mend that"):
                self._steps_under(backend.engine, model, find_unused=architecture.sometimes_unused)
        is_sharded = backend.sharding.scatters and is_attached_to_it and architecture.is_external
        if not (is_sharded or config.compile):
            return {}
        batches = itertools.chain.from_iterable(step.batches for step in self.plan.steps())
        some = list(itertools.islice(batches, _PASSES_TO_SEE_USAGE))
        usage = usage_of(
            model,
            some,
            partial(self._loss, model),
            partial(self._test, model, model),
            architecture.has_blocks,
        )
        if config.compile:
            self._try_compiling(self._fresh(model), usage.blocks)
        if not is_sharded:
            return {"blocks": usage.blocks}
        if reason := next(self._obstacles(model, usage), None):
            raise Inapplicable(
                f"backend={config.backend.name} cannot take {self.name}: it {reason}. backend=zero can."
            )
        return self._try_sharding(model, usage)

    def _try_compiling(self, model: nn.Module, blocks: tuple[str, ...]) -> None:
        """This also fills torch's cache, so that no rank compiles against the timeout."""
        with user_code_errors(f"{self.name} cannot be compiled", "Mend that, or leave compile out"):
            compile_blocks(model, blocks)
            self._loss(model, self.plan.step(0).batches[0]).backward()

    def _try_ddp(self, model: nn.Module) -> None:
        def failure(find_unused: bool) -> str | None:
            try:
                self._steps_under(replicated(ddp.attach), self._fresh(model), find_unused=find_unused)
            except RuntimeError as error:
                return _first_sentence(error)
            return None

        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # DDP's advice on speed is for the ranks' logs
        find_unused = self.config.model.find_unused
        if (said := failure(find_unused)) is None:
            return
        if failure(not find_unused):
            fix = "Use backend=bucketed"
        elif find_unused:
            fix = "It hides from DDP what it uses, as reentrant checkpoints do. Use model.find_unused=false"
        else:
            fix = "It leaves parameters unused. Use model.find_unused=true"
        raise BadInput(f"{self.name} trains by itself, but not under torch's DDP ({said}). {fix}.")

    def _obstacles(self, model: nn.Module, usage: Usage) -> Iterator[str]:
        backend = self.backend
        if self.workload.architecture.writes_parameters:
            yield "writes to its parameters in the forward pass, which the shards would not keep"
        if view := _view_of_a_parameter(model, self.workload.attributes_of(model).objects):
            yield f"keeps {view} as a view of a parameter, whose memory sharding replaces"
        yield from backend.obstacles(model, backend.sharding)
        if usage.sometimes_unused and not backend.takes_unused:
            yield f"uses {usage.sometimes_unused[0]} only in some passes, and all ranks must send the same"
        if usage.never_used and backend.zeros_for_unused and self.recipe.moves_on_zero_gradient:
            yield f"never uses {usage.never_used[0]}, which would get zeros and so decay. Freeze it"

    def _try_sharding(self, model: nn.Module, usage: Usage) -> dict[str, Any]:
        sharding = replace(self.backend.sharding, ranks=1)
        blocks = usage.blocks if sharding.shards_parameters else ()
        for stream in (1, 2):  # what the library says is for the ranks' logs
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        try:
            self._steps_under(self.backend.engine, self._fresh(model), sharding=sharding, blocks=blocks)
        except Exception as error:
            if blocks:
                return {"has_blocks": False}
            raise Inapplicable(
                f"{self.name} trains by itself, but not under backend={self.config.backend.name} "
                f"({_first_sentence(error)}). Use backend=zero."
            ) from error
        return {"blocks": usage.blocks} | ({"sometimes_unused": True} if usage.sometimes_unused else {})

    def _loss(self, model: Callable[..., Any], batch: MicroBatch) -> Tensor:
        tensors = self.workload.on_device(self.workload.load(batch))
        self.workload.seed(batch.seed)
        return self.workload.loss(model, tensors)

    def _test(self, model: nn.Module, call: Callable[..., Any]) -> None:
        model.eval()
        self.workload.accuracy(call, min(2, len(self.workload.data.test)), True, lambda: None)
        model.train()

    def _fresh(self, model: nn.Module) -> nn.Module:
        return (
            self.workload.build_model(self.config.seed) if self.workload.architecture.builds_anew else model
        )

    def _steps_under(self, make_engine: EngineFactory, model: nn.Module, **options: Any) -> None:
        if not dist.is_initialized():
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)

        def optimizer(plain: nn.Module) -> torch.optim.Optimizer:
            return torch.optim.SGD(trainable(plain), lr=0)

        with make_engine(model, optimizer, EngineConfig(range(1), (1,), **options)) as engine:
            for _ in range(2):  # DDP complains of a step only in the next
                with engine.accumulating(last=True):
                    engine.backward(self._loss(engine.model, self.plan.step(0).batches[0]))
                engine.finish_gradients()
                engine.zero_grad()
            with engine.evaluating() as tested:
                self._test(model, tested)


def _view_of_a_parameter(model: nn.Module, objects: Mapping[str, object]) -> str | None:
    memory = {id(p): range(p.data_ptr(), p.data_ptr() + p.nbytes) for p in model.parameters() if is_dense(p)}
    for path, value in objects.items():
        address = value.data_ptr() if isinstance(value, Tensor) and is_dense(value) else 0
        if any(address in span for key, span in memory.items() if key != id(value)):
            return path.removeprefix("model.")
    return None


def _first_sentence(error: Exception) -> str:
    return format_error(error).removeprefix("RuntimeError: ").partition(". ")[0]
