"""The one way to try the user's code before a run: in a forked child that has taken its device.

The launcher's workers are forked from it later, so it must itself never compute or touch CUDA.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from bench.config.factories import user_code_errors
from bench.config.schema import Config
from bench.harness.recipe import Recipe
from bench.harness.workloads.objective import Model
from bench.harness.workloads.plan import MicroBatch, Plan
from bench.harness.workloads.workload import Workload, take_device
from bench.parallel.registry import Backend
from bench.system.processes import in_child

T = TypeVar("T")


def in_trial(config: Config, workload: Workload, gpu: str | None, function: Callable[[], T]) -> T:
    """Call `function` in a child that has taken its GPU, if any, and has made the user's data and loss."""

    def trial() -> T:
        # Torch renews its thread pool after a fork. Left to them, the GPUs' autograd threads race, and abort.
        torch.set_num_threads(torch.get_num_threads())
        take_device(config, workload, gpu)
        workload.open()
        return function()

    return in_child(trial)


class StartAgain(Exception):
    """The model must be built or run otherwise, in a fresh child. The argument is a dict of its traits."""


@dataclass
class Trial:
    """The run that is being tried. Its workload has all that the trials have found so far."""

    config: Config
    workload: Workload
    backend: Backend
    recipe: Recipe
    plan: Plan

    @cached_property
    def first_batch(self) -> MicroBatch:
        return self.plan.step(0).batches[0]

    @property
    def name(self) -> str:
        """Name the model as the user did."""
        model = self.config.model
        return f"model.factory={model.factory}" if model.factory else f"model={model.name}"

    @property
    def name_with_loss(self) -> str:
        factory = self.config.loss.factory
        return f"{self.name} with loss.factory={factory}" if factory else self.name

    @property
    def backend_gets_model(self) -> bool:
        """Return whether the backend is attached to the model, and not to a stand-in for it."""
        return self.config.reduction != "exact" and not self.config.paced

    def learn(self, **traits: Any) -> None:
        """Note fields of the model's `Architecture`, for the later trials and for the run."""
        self.workload = replace(self.workload, architecture=replace(self.workload.architecture, **traits))

    def learn_of_objective(self, **fields: Any) -> None:
        self.workload = replace(self.workload, objective=replace(self.workload.objective, **fields))

    def loss(self, model: Model) -> Tensor:
        return self.workload.forward(model, self.first_batch)

    def test(self, model: nn.Module, wrapped: Model) -> None:
        """Evaluate the model on two test samples, through `wrapped`, which may be the model itself."""
        model.eval()
        self.workload.accuracy(wrapped, min(2, len(self.workload.data.test)), True, lambda: None)
        model.train()

    def blaming_the_model(self) -> AbstractContextManager[None]:
        """Turn whatever the block raises into bad input that points at the user's line."""
        fix = "Mend that"
        if self.workload.architecture.needs_one_dtype or self.config.dtype != "float32":
            fix += f". Its floating-point parameters and buffers were cast to dtype={self.config.dtype}"
        return user_code_errors(f"{self.name_with_loss} failed on dataset={self.config.dataset.name}", fix)
