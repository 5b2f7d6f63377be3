"""Take checkpoints during a run, and carry a run on from one. Only rank 0 touches the disk."""

import io
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench import records
from bench.backends.base import Replica
from bench.state.buffers import buffer_slots, named_buffers, set_buffers
from bench.state.tensors import assign, is_dense
from bench.system.collectives import barrier, broadcast_bytes, gather
from bench.training.callback import Callback
from bench.training.checkpoint import Checkpoint
from bench.training.journal import Journal
from bench.training.parts import Parts
from bench.training.rank_state import RankState
from bench.workloads.data import mapped
from bench.workloads.plan import Step
from bench.workloads.workload import Workload

# DDP lays its buckets out again after one step, and PowerSGD sets up its memory in the third.
_STEPS_TO_SETTLE = 3


class Stateful(Protocol):
    """Something else that a resumed run needs. Its state is JSON, and the same on every rank."""

    def state(self) -> Any: ...

    def restore(self, state: Any) -> None: ...


@dataclass(frozen=True)
class RunState:
    model: nn.Module
    replica: Replica
    memory: Callable[[], Mapping[str, Tensor]]  # the backend's, on this rank
    others: Mapping[str, Stateful]
    rank_state: RankState

    def taken(self, step: int) -> Checkpoint:
        """Collective, and whole only on rank 0."""
        of_model = dict(self.model.named_parameters()) | named_buffers(self.model)
        tensors = {f"model/{name}": tensor for name, tensor in of_model.items() if is_dense(tensor)}
        for name, parameter in self.model.named_parameters():
            state = self.replica.optimizer.state.get(parameter, {})
            tensors |= {f"optimizer/{key}/{name}": value for key, value in state.items() if value is not None}
        for name, own in self.memory().items():
            tensors |= {f"rank{rank}/{name}": tensor for rank, tensor in enumerate(gather(own.cpu()))}
        return Checkpoint(step, tensors, {name: other.state() for name, other in self.others.items()})

    @torch.no_grad()
    def restore(self, checkpoint: Checkpoint) -> None:
        own = {f"rank{dist.get_rank()}/{name}": tensor for name, tensor in self.memory().items()}
        for name, tensor in own.items():
            tensor.copy_(checkpoint.tensors[name])
        parameters = dict(self.model.named_parameters())
        self._restore_model(checkpoint, parameters)
        for path, value in checkpoint.tensors.items():
            if path.startswith("optimizer/"):
                _, key, name = path.split("/", 2)
                device = "cpu" if key == "step" else parameters[name].device  # as torch's optimizers keep it
                self.replica.optimizer.state[parameters[name]][key] = value.to(device, copy=True)
        for name, other in self.others.items():
            if name in checkpoint.states:  # an earlier version's has none for what it could not do
                other.restore(checkpoint.states[name])

    def _restore_model(self, checkpoint: Checkpoint, parameters: Mapping[str, Tensor]) -> None:
        saved = {path[6:]: value for path, value in checkpoint.tensors.items() if path.startswith("model/")}
        for name, parameter in parameters.items():
            if is_dense(parameter):
                assign(parameter, saved.pop(name))
        # Since the start, a buffer may have been created or resized.
        slots, device = buffer_slots(self.model), next(self.model.parameters()).device
        for name, value in saved.items():
            if (buffer := slots.get(name)) is None:
                slots[name] = value.to(device, copy=True)
            else:
                assign(buffer, value)
        set_buffers(self.model, slots)


@dataclass(frozen=True)
class Checkpointer(Callback):
    state: RunState
    journal: Journal
    folder: Path
    every: int

    def after_step(self, step: Step) -> None:
        if (step.index + 1) % self.every or step.place.ends_run:
            return
        self.journal.flush()
        if self.journal.diverged:
            return
        checkpoint = self.state.taken(step.index + 1)
        if dist.get_rank() == 0:
            with (self.folder / records.STEPS).open("rb") as steps:
                os.fsync(steps.fileno())  # or a power cut could leave a checkpoint without its steps
            records.write_atomically(self.folder / records.CHECKPOINT, checkpoint.to_bytes())
        barrier()  # so that no rank times its wait for the disk


def carry_on(
    state: RunState, parts: Parts, workload: Workload, folder: Path, beat: Callable[[], None]
) -> None:
    """Collective. The first steps are rehearsed, since the order of a backend's sums depends on them."""
    replica = state.replica
    for step in map(parts.plan.step, range(min(parts.plan.first_step, _STEPS_TO_SETTLE))):
        state.rank_state.before_step(step)
        for batch in step.micro_batches(parts.wiring.ranks):
            workload.seed(batch.seed)
            with replica.accumulating(last=batch.is_last):
                workload.loss(replica.model, workload.on_device(workload.load(batch))).backward()
        replica.finish_gradients()
        state.model.zero_grad()
        beat()
    content = b"" if dist.get_rank() else (folder / records.CHECKPOINT).read_bytes()
    state.restore(Checkpoint.from_bytes(broadcast_bytes(content)))


def save_model(model: nn.Module, folder: Path) -> None:
    content = io.BytesIO()
    torch.save(mapped(Tensor.cpu, model.state_dict()), content)
    records.write_atomically(folder / records.MODEL, content.getvalue())
