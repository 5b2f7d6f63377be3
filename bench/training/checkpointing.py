"""Take checkpoints during a run, and resume from one. Only rank 0 touches the disk."""

import itertools
import os
from collections import defaultdict
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench import records
from bench.state.buffers import buffer_slots, named_buffers, set_buffers
from bench.state.tensors import assign, is_dense
from bench.system.collectives import barrier, broadcast_bytes, gather
from bench.training.callback import Callback
from bench.training.checkpoint import Checkpoint
from bench.workloads.plan import Step

if TYPE_CHECKING:
    from bench.training.trainer import Trainer

# DDP lays its buckets out again after one step, and PowerSGD sets up its memory in the third.
_WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Checkpointer(Callback):
    """It goes last, so that the other callbacks have seen the step."""

    trainer: "Trainer"
    every: int

    def needs_barrier(self, step: int) -> bool:
        return not (step + 1) % self.every

    def after_step(self, step: Step) -> None:
        if not self.needs_barrier(step.index) or step.place.ends_run:
            return
        journal, folder = self.trainer.journal, self.trainer.folder
        journal.flush()
        if journal.diverged:
            return
        checkpoint = _capture(self.trainer, step.index + 1)
        if dist.get_rank() == 0:
            with (folder / records.STEPS).open("rb") as steps:
                os.fsync(steps.fileno())  # or a power cut could leave a checkpoint without its steps
            records.write_atomically(folder / records.CHECKPOINT, checkpoint.to_bytes())
        barrier()  # so that no rank times its wait for the disk


def resume(trainer: "Trainer") -> None:
    """Collective. It repeats the first steps' passes, on which the order of a backend's sums depends."""
    spec, engine, workload = trainer.spec, trainer.engine, trainer.spec.workload
    for step in map(spec.plan.step, range(min(spec.plan.first_step, _WARM_UP_STEPS))):
        trainer.rank_state.before_step(step)
        for batch in spec.passes(step):
            workload.seed(batch.seed)
            with engine.accumulating(last=batch.is_last):
                engine.backward(workload.loss(engine.model, workload.on_device(workload.load(batch))))
        engine.finish_gradients()
        engine.zero_grad()
        trainer.reporter()
    content = b"" if dist.get_rank() else (trainer.folder / records.CHECKPOINT).read_bytes()
    _restore(trainer, Checkpoint.from_bytes(broadcast_bytes(content)))


def _capture(trainer: "Trainer", step: int) -> Checkpoint:
    """Collective, and whole only on rank 0."""
    engine, tensors, numbers = trainer.engine, dict[str, Tensor](), dict[str, float]()
    of_model = itertools.chain(trainer.gatherer.parameters(), named_buffers(trainer.model).items())
    of_optimizer = trainer.gatherer.optimizer_state()
    for path, tensor in itertools.chain(
        ((f"model/{name}", tensor) for name, tensor in of_model),
        ((f"optimizer/{key}/{name}", value) for name, key, value in of_optimizer),
    ):
        if not torch.is_tensor(tensor):
            numbers |= {} if tensor is None else {path: tensor}
        elif dist.get_rank() == 0 and is_dense(tensor):
            tensors[path] = tensor
    for name, local in engine.exchange_state().items():
        tensors |= {f"rank{rank}/{name}": tensor for rank, tensor in enumerate(gather(local.cpu()))}
    states = {c.checkpoint_key: c.state_dict() for c in trainer.callbacks if c.checkpoint_key}
    states |= {"scaling": trainer.scaling.state_dict(), "loss_scale": trainer.loss_scale.state_dict()}
    return Checkpoint(step, tensors, states | {"numbers": numbers})


@torch.no_grad()
def _restore(trainer: "Trainer", checkpoint: Checkpoint) -> None:
    for name, tensor in trainer.engine.exchange_state().items():
        tensor.copy_(checkpoint.tensors[f"rank{dist.get_rank()}/{name}"])
    of_model, of_optimizer = {}, defaultdict[str, dict[str, Tensor]](dict)
    for path, tensor in (checkpoint.tensors | checkpoint.states.get("numbers", {})).items():
        owner, name = path.split("/", 1)
        if owner == "model":
            of_model[name] = tensor
        elif owner == "optimizer":
            key, name = name.split("/", 1)
            of_optimizer[name][key] = tensor
    trainer.engine.load_full_state(of_model, of_optimizer)
    parameters = dict(trainer.model.named_parameters())
    _restore_buffers(trainer.model, {name: t for name, t in of_model.items() if name not in parameters})
    # An earlier version's checkpoint has no state for what that version could not do.
    if "scaling" in checkpoint.states:
        trainer.scaling.load_state_dict(checkpoint.states["scaling"])
    if "loss_scale" in checkpoint.states:
        trainer.loss_scale.load_state_dict(checkpoint.states["loss_scale"])
    for callback in trainer.callbacks:
        if callback.checkpoint_key in checkpoint.states:
            callback.load_state_dict(checkpoint.states[callback.checkpoint_key])


def _restore_buffers(model: nn.Module, saved: dict[str, Tensor]) -> None:
    """Since the start, a buffer may have been created or resized."""
    slots, device = buffer_slots(model), next(model.parameters()).device
    for name, value in saved.items():
        if (buffer := slots.get(name)) is None:
            slots[name] = value.to(device, copy=True)
        else:
            assign(buffer, value)
    set_buffers(model, slots)
