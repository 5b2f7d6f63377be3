"""A model, its data and its loss."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from bench.config.factories import factory_of
from bench.config.schema import Config
from bench.errors import BadInput, not_one_of
from bench.harness.state.attributes import Attributes
from bench.harness.workloads.blocks import find_blocks
from bench.harness.workloads.compiling import compile_blocks
from bench.harness.workloads.custom_data import CustomData
from bench.harness.workloads.data import Batch, Data
from bench.harness.workloads.external_models import architecture_of
from bench.harness.workloads.images import Images
from bench.harness.workloads.models import Architecture
from bench.harness.workloads.objective import Objective
from bench.harness.workloads.paced import PacedModel
from bench.harness.workloads.plan import MicroBatch
from bench.harness.workloads.text import Text
from bench.records.timeline import Layer, Timeline
from bench.system.devices import Cpu, Cuda
from bench.system.gpus import choose_kernels, use_gpu
from bench.system.randomness import seed_everything
from bench.system.tensors.batches import mapped, tensors_in

_TEST_BATCH = 64


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    data: Data
    dtype: torch.dtype
    objective: Objective = field(default_factory=Objective)
    augment: str = "none"
    device: Cpu = field(default_factory=Cpu)
    autocast: torch.dtype | None = None
    compiles: bool = False
    # With one, the model only stands in for compute: it has no loss or accuracy to speak of.
    timeline: Timeline | None = None

    @classmethod
    def of(cls, config: Config, data: Data, on_gpu: bool = False) -> Self:
        dtype, device = getattr(torch, config.dtype), Cuda() if on_gpu else Cpu()
        architecture, autocast = architecture_of(config.model), getattr(torch, config.autocast, None)
        if config.augment != "none" and not isinstance(data, Images):
            raise BadInput(
                f"augment={config.augment} is for our own sets of images. Leave it out, or do it in yours."
            )
        workload = cls(
            architecture, data, dtype, _objective(config), config.augment, device, autocast, config.compile
        )
        if config.model.name != "payload":
            _refuse_a_misfit(config, architecture, data)
            return workload
        size = max(1, round(1e6 * (config.model.mb or 0) / dtype.itemsize))
        if config.paced_speed:
            return workload.paced(Timeline.even(size, config.batch_size).at(config.paced_speed))
        return workload.paced(Timeline(1, (Layer("payload", (size,)),)))

    @property
    def is_external(self) -> bool:
        """Whether any of it is code that is not ours."""
        ignores_labels = self.objective.declared_ignore_index is not None  # which only a trial follows
        return self._is_users or ignores_labels or not isinstance(self.data, Images)

    @property
    def _is_users(self) -> bool:
        return self.architecture.is_external or self.objective.factory is not None

    def open(self) -> None:
        """Make the user's data and loss, in a process that has taken its device and will use them."""
        if isinstance(self.data, CustomData):
            self.data.open()
        self.objective.open()

    def paced(self, timeline: Timeline, in_blocks: bool = False) -> Self:
        stand_in = Architecture(lambda shape, classes: PacedModel(timeline, self.dtype, in_blocks))
        return replace(self, architecture=stand_in, timeline=timeline)

    def unpaced(self, model: nn.Module) -> nn.Module:
        """`model`, giving the same gradients without waiting."""
        if isinstance(model, PacedModel):
            model.waits = False
        return model

    def seed(self, seed: int) -> None:
        if self.is_external:
            seed_everything(seed)
        self.device.seed(seed)

    def build_model(self, seed: int) -> nn.Module:
        shape = self.data.shape
        seed_everything(seed)  # ours are built on the CPU, so that every device gets the same weights
        model = self.architecture.build(shape, self.data.classes or 0)
        is_cast = self.architecture.needs_one_dtype or any(
            parameter.dtype != self.dtype for parameter in model.parameters() if parameter.requires_grad
        )
        self._move(model, is_cast)
        if isinstance(self.objective.custom_loss, nn.Module):  # it may hold class weights
            self._move(self.objective.custom_loss, is_cast=True)
        model.train()
        return model

    def blocks(self, model: nn.Module) -> tuple[str, ...]:
        """As a pass calls them."""
        return find_blocks(model) if self.architecture.blocks is None else self.architecture.blocks

    def compile(self, model: nn.Module) -> None:
        """If it is to be. Only after its attributes were taken as they were built."""
        if self.compiles and not self.timeline:
            compile_blocks(model, self.blocks(model))

    @property
    def may_keep_state(self) -> bool:
        """Outside its buffers, or in buffers that come and go."""
        return self.architecture.from_factory or bool(self.objective.factory and not self.timeline)

    def attributes_of(self, model: nn.Module) -> Attributes:
        loss = None if self.timeline else self.objective.custom_loss
        return Attributes(model, loss, of_model=self.architecture.from_factory)

    def load(self, batch: MicroBatch) -> Batch:
        return self.data.batch(
            batch.indices, test=False, seed=batch.seed, dtype=self.dtype, augment=self.augment
        )

    def load_as_one(self, batches: Sequence[MicroBatch]) -> tuple[Batch, bool]:
        """Their very samples, and whether collating them drew random numbers."""
        if isinstance(self.data, CustomData):
            return self.data.as_one([(batch.indices, batch.seed) for batch in batches], self.dtype)
        return tuple(map(torch.cat, zip(*map(self.load, batches), strict=True))), False

    def on_device(self, batch: Batch) -> Batch:
        return mapped(lambda tensor: tensor.to(self.device.name, non_blocking=True), batch)

    def loss(self, model: Callable[..., Any], batch: Batch) -> Tensor:
        # TorchScript would switch to other kernels after a few calls, and so at other steps on each rank.
        with self._precision(), torch.jit.optimized_execution(False) if self._is_users else nullcontext():
            return model(next(tensors_in(batch))) if self.timeline else self.objective.loss(model, batch)

    @torch.no_grad()
    def accuracy(
        self, model: Callable[..., Any], samples: int, test: bool, on_batch: Callable[[], None]
    ) -> float | None:
        """On the first `samples` of the test or the training set. The model must be in eval mode."""
        correct = labels = 0
        for start in range(0, samples, _TEST_BATCH):
            indices = np.arange(start, min(samples, start + _TEST_BATCH))
            batch = self.data.batch(indices, test=test, seed=start, dtype=self.dtype, augment="none")
            with self._precision():
                hits, tries = self.objective.hits(model, self.on_device(batch))
            correct, labels = correct + hits, labels + tries
            on_batch()
        return correct / labels if labels else None

    def _move(self, module: nn.Module, is_cast: bool) -> None:
        # Not to(dtype), which would also cast complex tensors, and drop their imaginary parts.
        if is_cast and self.dtype == torch.float64:
            module.double()
        elif is_cast:
            module.float()
        module.to(self.device.name)

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.name, self.autocast) if self.autocast else nullcontext()


def _objective(config: Config) -> Objective:
    is_ours = config.loss.name == "cross_entropy"
    if not ((factory := factory_of("loss", config.loss, built_in=is_ours)) or is_ours):
        raise not_one_of("loss", config.loss.name, ("cross_entropy", "custom"))
    return Objective(factory, config.seed, config.loss.ignore_index)


def _refuse_a_misfit(config: Config, architecture: Architecture, data: Data) -> None:
    name = config.model.name
    if not architecture.takes_images:
        return
    if isinstance(data, Text):
        if not architecture.takes_text:
            raise BadInput(f"model={name} takes images, which dataset=text has not. Use model=transformer.")
        return
    if len(data.shape) != 3:
        raise BadInput(
            f"model={name} takes images, but a sample of dataset={config.dataset.name} begins with a tensor "
            f"of shape {list(data.shape)}. Return (image, label) with [channels,height,width], or use "
            f"model=custom."
        )
    if not data.classes:
        raise BadInput(f"model={name} needs the number of classes. Add dataset.classes=N.")
    if min(data.shape[1:]) < (side := architecture.smallest_side):
        raise BadInput(
            f"dataset.shape={list(data.shape)} is too small for model={name}. Use at least {side} pixels a "
            f"side."
        )
    if architecture.batch_norm and min(config.batch_size, len(data.train)) == 1:
        key = "batch_size" if config.batch_size == 1 else "dataset.samples"
        raise BadInput(f"{key}=1 is too few for the batch norm in model={name}. Use {key}=2 or more.")


def take_device(config: Config, workload: Workload, uuid: str | None) -> None:
    """In a process that is about to compute, before any of the user's code runs there."""
    use_gpu(uuid)
    if uuid is None:
        return
    # Of our own models, only those with attention gain anything by strictness.
    strictly = (
        workload.is_external or workload.architecture.has_attention
    ) and not workload.architecture.nondeterministic_op
    choose_kernels(deterministic=config.deterministic, strictly=strictly, tf32=config.tf32)
