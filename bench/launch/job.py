"""From a config to a job that can start. All bad input is found here, before any worker exists."""

import platform
from collections.abc import Callable
from dataclasses import dataclass

import torch

from bench.backends.base import Backend, Wiring
from bench.backends.exact import exactly
from bench.backends.registry import backend_for
from bench.config.schema import Config, DatasetConfig
from bench.errors import BadInput
from bench.faults.catalogue import injection
from bench.training.parts import Parts
from bench.training.recipe import Recipe
from bench.workloads.datasets import load_images
from bench.workloads.images import Images
from bench.workloads.plan import Plan
from bench.workloads.workload import Workload


@dataclass(frozen=True)
class Job:
    config: Config
    backend: Backend
    workload: Workload
    plan: Plan
    recipe: Recipe
    inject: Callable[[Parts], Parts]

    @property
    def processes(self) -> int:
        return 1 if self.backend.single_process else self.config.world_size

    @property
    def servers(self) -> int:
        if self.backend.runtime is None:
            return 0
        return self.config.servers or (len(self.config.ranks_per_node) if self.config.backend.colocate else 1)

    @property
    def headline(self) -> str:
        config, ranks = self.config, self.config.world_size
        what = f"{config.model.name} on {config.dataset.name}"
        return f"{what} under {config.backend.name}, {ranks} CPU rank{'s' * (ranks > 1)}"

    def parts(self, process: int) -> Parts:
        config = self.config
        wiring = Wiring(
            ranks=range(config.world_size) if self.backend.single_process else range(process, process + 1),
            ranks_per_node=config.ranks_per_node,
            sometimes_unused=self.workload.architecture.sometimes_unused,
            half_precision=config.backend.compression == "fp16",
            bucket_mb=config.backend.bucket_mb,
            powersgd_rank=config.backend.powersgd_rank,
        )
        attach = self.backend.attach
        if config.reduction == "exact":
            attach = exactly(attach, self.plan.divisor)
        return self.inject(Parts(self.plan, self.recipe.rate, attach, wiring))


def prepare(config: Config, load: Callable[[DatasetConfig, str | None], Images] = load_images) -> Job:
    if platform.system() != "Linux":
        raise BadInput(f"Lockstep trains on Linux, and this is {platform.system()}. Use a container or WSL.")
    _refuse_cuda(config)
    workload = Workload.of(config, load(config.dataset, config.data_dir))
    backend = backend_for(config, workload.architecture.sometimes_unused)
    plan = Plan.of(config, len(workload.images.train))
    recipe = Recipe.of(config, plan.total_steps)
    return Job(config, backend, workload, plan, recipe, injection(config, backend, workload, plan, recipe))


def _refuse_cuda(config: Config) -> None:
    if config.gpus or config.device == "cuda":
        asked, fix = (f"gpus={config.gpus}", "gpus=0") if config.gpus else ("device=cuda", "device=cpu")
        reason = "this version trains on the CPU only" if torch.cuda.device_count() else "torch finds no GPU"
        raise BadInput(f"{asked} cannot be used: {reason}. Use {fix}.")
