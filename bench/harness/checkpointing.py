"""Take checkpoints during a run, and resume from one. Only rank 0 touches the disk."""

import os
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from bench import records
from bench.harness.callback import Callback
from bench.harness.checkpoint import Checkpoint
from bench.harness.workloads.plan import Step
from bench.system.collectives import all_gather_object, barrier, broadcast_bytes, gather
from bench.system.tensors import assign, is_dense
from bench.system.tensors.buffers import buffer_slots, named_buffers, set_buffers

if TYPE_CHECKING:
    from bench.harness.trainer import Trainer

# DDP lays its buckets out again after one step, and PowerSGD sets up its memory in the third.
_WARM_UP_STEPS = 3
_PARTS = ("parameters", "buffers", "optimizer")
_NOT_TRIED = (
    "With check=none, nothing has shown that the checkpoint holds all the state of your model and data. If "
    "they keep some elsewhere, the weights are not those of an uninterrupted run."
)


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
    if spec.config.check == "none" and workload.is_external:
        trainer.notes.append(_NOT_TRIED)


def _capture(trainer: "Trainer", step: int) -> Checkpoint:
    """Collective, and whole only on rank 0."""
    engine, tensors, numbers = trainer.engine, dict[str, Tensor](), dict[str, float]()
    for part in _PARTS:
        held = _as_checkpoint(trainer, part, keeps_tensors=dist.get_rank() == 0)
        tensors |= held.tensors
        numbers |= held.states["numbers"]
        tensors |= _unlike_rank_0(trainer, part)
    for name, local in engine.exchange_state().items():
        tensors |= {f"rank{rank}/{name}": tensor for rank, tensor in enumerate(gather(local.cpu()))}
    states = {c.checkpoint_key: c.state_dict() for c in trainer.callbacks if c.checkpoint_key}
    states |= {"scaling": trainer.scaling.state_dict(), "loss_scale": trainer.loss_scale.state_dict()}
    return Checkpoint(step, tensors, states | {"numbers": numbers})


def _values(trainer: "Trainer", part: str) -> Iterator[tuple[str, Any]]:
    """Collective. Yield whole tensors and numbers, by their paths in the checkpoint."""
    if part == "optimizer":
        return ((f"optimizer/{key}/{name}", value) for name, key, value in trainer.gatherer.optimizer_state())
    named = trainer.gatherer.parameters() if part == "parameters" else named_buffers(trainer.model).items()
    return ((f"model/{name}", tensor) for name, tensor in named)


def _as_checkpoint(trainer: "Trainer", part: str, keeps_tensors: bool = True) -> Checkpoint:
    tensors, numbers = dict[str, Tensor](), dict[str, float]()
    for path, value in _values(trainer, part):
        if not torch.is_tensor(value):
            numbers |= {} if value is None else {path: value}
        elif keeps_tensors and is_dense(value):
            tensors[path] = value
    return Checkpoint(0, tensors, {"numbers": numbers})


def _unlike_rank_0(trainer: "Trainer", part: str) -> dict[str, Tensor]:
    """Collective. Return that part of each rank which has its own, as under local SGD."""
    spec = trainer.spec
    is_users = bool(spec.config.backend.factory)  # ours replace a rank's buffers with rank 0's in each step
    if spec.sharding.stage or dist.get_world_size() == 1 or (part == "buffers" and not is_users):
        return {}
    own = _as_checkpoint(trainer, part)
    digests = all_gather_object(own.digest())
    if len(set(digests)) == 1:
        return {}
    contents = all_gather_object(b"" if digests[dist.get_rank()] == digests[0] else own.to_bytes())
    return {
        f"rank{rank}/own/{part}": torch.frombuffer(bytearray(content), dtype=torch.uint8)
        for rank, content in enumerate(contents)
        if content
    }


def _for_this_rank(trainer: "Trainer", checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the tensors and numbers by their paths: rank 0's, unless this rank had its own."""
    values: dict[str, Any] = checkpoint.tensors | checkpoint.states.get("numbers", {})
    for part in () if trainer.spec.sharding.stage else _PARTS:
        if (content := values.get(f"rank{dist.get_rank()}/own/{part}")) is not None:
            own = Checkpoint.from_bytes(content.numpy().tobytes())
            if part == "optimizer":  # rank 0 may have state for a parameter that this rank has never used
                values = {path: value for path, value in values.items() if not path.startswith("optimizer/")}
            values |= own.tensors | own.states["numbers"]
    return values


@torch.no_grad()
def _restore(trainer: "Trainer", checkpoint: Checkpoint) -> None:
    for name, tensor in trainer.engine.exchange_state().items():
        tensor.copy_(checkpoint.tensors[f"rank{dist.get_rank()}/{name}"])
    of_model, of_optimizer = {}, defaultdict[str, dict[str, Tensor]](dict)
    for path, tensor in _for_this_rank(trainer, checkpoint).items():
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
