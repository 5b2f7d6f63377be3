"""A model with its data and its loss, on one kind of device.

The launcher makes the `Workload`, and every process that computes inherits it. Such a process calls
`take_device` and `open`, builds its own model, and then turns the plan's micro-batches into losses.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from bench.config.schema import Config
from bench.errors import BadInput
from bench.harness.state.attributes import Attributes
from bench.harness.workloads.data import Batch, CustomData, Data, Images, Text
from bench.harness.workloads.models import Architecture, architecture_of, compile_blocks, find_blocks
from bench.harness.workloads.objective import Model, Objective, with_labels
from bench.harness.workloads.paced import PacedModel
from bench.harness.workloads.plan import MicroBatch
from bench.records.timeline import Layer, Timeline
from bench.system.devices import Cpu, Cuda, seed_everything
from bench.system.gpus import choose_kernels, use_gpu
from bench.system.processes import die_with_parent
from bench.system.tensors import mapped, tensors_in

_TEST_BATCH = 64


@dataclass(frozen=True)
class Workload:
    """All that is needed to compute a micro-batch's loss, with the same bits in any process."""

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
        dtype = getattr(torch, config.dtype)
        architecture = architecture_of(config.model)
        if config.augment != "none" and not isinstance(data, Images):
            raise BadInput(
                f"augment={config.augment} is for our own sets of images. Leave it out, or do it in yours."
            )
        workload = cls(
            architecture,
            data,
            dtype,
            Objective.of(config),
            config.augment,
            device=Cuda() if on_gpu else Cpu(),
            autocast=None if config.autocast == "none" else getattr(torch, config.autocast),
            compiles=config.compile,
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
        """Return whether only the preflight can tell how it behaves, as for any code that is not ours."""
        ignores_labels = self.objective.declared_ignore_index is not None
        return self._has_external_loss or ignores_labels or not isinstance(self.data, Images)

    @property
    def _has_external_loss(self) -> bool:
        """Return whether computing the loss runs a model or a loss function that is not ours."""
        return self.architecture.is_external or self.objective.factory is not None

    def open(self) -> None:
        """Make the user's data and loss, in a process that has taken its device and will use them."""
        if isinstance(self.data, CustomData):
            self.data.open()
        self.objective.open()

    def paced(self, timeline: Timeline, in_blocks: bool = False) -> Self:
        """Return the workload with a model that waits out this timeline in place of computing."""
        stand_in = Architecture(partial(_stand_in, timeline, self.dtype, in_blocks))
        return replace(self, architecture=stand_in, timeline=timeline)

    def unpaced(self, model: nn.Module) -> nn.Module:
        """Have a paced model give its gradients without waiting, and return it."""
        if isinstance(model, PacedModel):
            model.waits = False
        return model

    def seed(self, seed: int) -> None:
        """Seed a pass. Our own code draws only from torch, which saves seeding the other generators."""
        if self.is_external:
            seed_everything(seed)
        self.device.seed(seed)

    def build_model(self, seed: int) -> nn.Module:
        """Build the model in training mode, and move it to the device, so that all get the same weights."""
        seed_everything(seed)
        model = self.architecture.build(self.data.shape, self.data.classes or 0)
        is_cast = self.architecture.needs_one_dtype or any(
            parameter.dtype != self.dtype for parameter in model.parameters() if parameter.requires_grad
        )
        self._move(model, is_cast)
        if isinstance(self.objective.custom_loss, nn.Module):  # It may hold class weights.
            self._move(self.objective.custom_loss, is_cast=True)
        model.train()
        return model

    def blocks(self, model: nn.Module) -> tuple[str, ...]:
        """Name the model's blocks in the order in which a pass calls them."""
        return find_blocks(model) if self.architecture.blocks is None else self.architecture.blocks

    def compile(self, model: nn.Module) -> None:
        """Compile the model if the config asks for that. Take its `Attributes` before this."""
        if self.compiles and not self.timeline:
            compile_blocks(model, self.blocks(model))

    @property
    def may_keep_state(self) -> bool:
        """Return whether it may keep state outside its buffers, or in buffers that come and go."""
        return self.architecture.from_factory or bool(self.objective.factory and not self.timeline)

    def attributes_of(self, model: nn.Module) -> Attributes:
        """Begin to follow the state that a model which was just built, and the loss, may keep."""
        loss = None if self.timeline else self.objective.custom_loss
        return Attributes(model, loss, of_model=self.architecture.from_factory)

    def load(self, batch: MicroBatch) -> Batch:
        """Return a micro-batch's tensors, on the host."""
        return self.data.batch(
            batch.indices, test=False, seed=batch.seed, dtype=self.dtype, augment=self.augment
        )

    def load_as_one(self, batches: Sequence[MicroBatch]) -> tuple[Batch, bool]:
        """Return their very samples as one batch, and whether collating them drew random numbers."""
        if isinstance(self.data, CustomData):
            return self.data.as_one([(batch.indices, batch.seed) for batch in batches], self.dtype)
        return tuple(map(torch.cat, zip(*map(self.load, batches), strict=True))), False

    def on_device(self, batch: Batch) -> Batch:
        return mapped(lambda tensor: tensor.to(self.device.name, non_blocking=True), batch)

    def loss(self, model: Model, batch: Batch) -> Tensor:
        """Run the forward pass on tensors that are on the device."""
        # TorchScript would switch to other kernels after a few calls, and so at other steps on each rank.
        unoptimized = torch.jit.optimized_execution(False) if self._has_external_loss else nullcontext()
        with self._precision(), unoptimized:
            return model(next(tensors_in(batch))) if self.timeline else self.objective.loss(model, batch)

    def forward(self, model: Model, batch: MicroBatch, labels: Tensor | None = None) -> Tensor:
        """Load a micro-batch, perhaps give it other labels, and return its loss under its seed."""
        tensors = self.load(batch)
        if labels is not None:
            tensors = with_labels(tensors, labels)
        elif self.objective.targets:
            tensors = self.objective.targets.with_finite_loss(tensors)
        tensors = self.on_device(tensors)
        self.seed(batch.seed)
        return self.loss(model, tensors)

    @torch.no_grad()
    def accuracy(self, model: Model, samples: int, test: bool, on_batch: Callable[[], None]) -> float | None:
        """Test a model that is in eval mode on the first `samples` of the test or the training set."""
        correct = labels = 0
        for start in range(0, samples, _TEST_BATCH):
            indices = np.arange(start, min(samples, start + _TEST_BATCH))
            batch = self.data.batch(indices, test=test, seed=start, dtype=self.dtype, augment="none")
            with self._precision():
                hits, tries = self.objective.hits(model, self.on_device(batch))
            correct += hits
            labels += tries
            on_batch()
        return correct / labels if labels else None

    def _move(self, module: nn.Module, is_cast: bool) -> None:
        # `to(dtype)` would also cast complex tensors, and drop their imaginary parts.
        if is_cast and self.dtype == torch.float64:
            module.double()
        elif is_cast:
            module.float()
        module.to(self.device.name)

    def _precision(self) -> AbstractContextManager[object]:
        return torch.autocast(self.device.name, self.autocast) if self.autocast else nullcontext()


def _stand_in(timeline: Timeline, dtype: torch.dtype, in_blocks: bool, *_: object) -> nn.Module:
    return PacedModel(timeline, dtype, in_blocks)


def _refuse_a_misfit(config: Config, architecture: Architecture, data: Data) -> None:
    """Refuse data that one of our models, or of torchvision's, cannot take."""
    name = config.model.name
    if architecture.from_factory:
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
    if min(data.shape[1:]) < architecture.smallest_side:
        raise BadInput(
            f"dataset.shape={list(data.shape)} is too small for model={name}. Use at least "
            f"{architecture.smallest_side} pixels a side."
        )
    if architecture.batch_norm and min(config.batch_size, len(data.train)) == 1:
        key = "batch_size" if config.batch_size == 1 else "dataset.samples"
        raise BadInput(f"{key}=1 is too few for the batch norm in model={name}. Use {key}=2 or more.")


def take_device(config: Config, workload: Workload, uuid: str | None) -> None:
    """Give this process its GPU, or none, and choose its kernels, before any of the user's code runs."""
    use_gpu(uuid)
    if uuid is None:
        return
    # Of our own models, only those with attention gain anything by strictness.
    may_gain = workload.is_external or workload.architecture.has_attention
    strictly = may_gain and not workload.architecture.nondeterministic_op
    choose_kernels(deterministic=config.deterministic, strictly=strictly, tf32=config.tf32)


class _Batches(Dataset[Batch]):
    """Lets a `DataLoader` take micro-batches for its indices."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload

    def __getitem__(self, index: MicroBatch) -> Batch:
        return self._workload.load(index)


def feed(
    workload: Workload, batches: Iterable[MicroBatch], workers: int, pin_memory: bool
) -> Iterator[Batch]:
    """Load a rank's micro-batches in order, on the host, with a `DataLoader` if its options are wanted."""
    if not workers and not pin_memory:
        return map(workload.load, batches)
    loader = DataLoader(
        _Batches(workload),
        sampler=batches,
        batch_size=None,
        num_workers=workers,
        pin_memory=pin_memory,
        multiprocessing_context="fork" if workers else None,
        worker_init_fn=lambda _: die_with_parent(),
        generator=torch.Generator(),
    )
    return iter(loader)
