"""Checkpoints: the file, what goes into it, and when one is taken. Only rank 0 touches the disk.

A checkpoint has whole tensors under the plain model's names, so that a run can go on under another backend
or number of ranks. It holds no pickle, and so is safe to send to another host. See docs/records.md.
"""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
import torch.distributed as dist
import xxhash
from torch import Tensor, nn

from bench.errors import BadInput, listed
from bench.harness.callback import Callback
from bench.harness.gathering import Gatherer
from bench.harness.journal import Journal
from bench.harness.spec import TrainSpec
from bench.harness.state.encoding import decode, encode
from bench.harness.workloads.plan import Step
from bench.records import CHECKPOINT, STEPS, may_drift, write_atomically
from bench.records.formats import CHECKPOINT_FORMAT
from bench.system.collectives import all_gather_object, barrier, broadcast_bytes, gather
from bench.system.tensors import assign, dense_parts, host_bytes, is_dense
from bench.system.tensors.buffers import buffer_slots, named_buffers, set_buffers

BACKEND = "backend"  # the key of the state of a user's backend
FROM_THE_START = f"To start from step 0, delete {CHECKPOINT} and resume"
_HEADER = "header.json"
_PARTS = ("parameters", "buffers", "optimizer")
_SPARSE_PARTS = ("indices", "values")
# Those that every version of safetensors takes.
_PLAIN_TYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


@dataclass(frozen=True)
class Checkpoint:
    """The content of a checkpoint file: safetensors, one of which is a JSON header with a checksum."""

    step: int  # the next one to take
    tensors: dict[str, Tensor]
    states: dict[str, Any]

    def to_bytes(self) -> bytes:
        tensors = {}
        encoded = {}  # those of other types, which go into the header
        storages = set()
        dense, sparse = _taken_apart(self.tensors)
        for name, tensor in dense.items():
            if tensor.dtype not in _PLAIN_TYPES:
                encoded[name] = encode(tensor.detach().cpu(), {}, [])
                continue
            tensor = tensor.detach().cpu().contiguous()
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses to share
            storages.add(storage)
        header = CHECKPOINT_FORMAT.stamp({"step": self.step, "states": self.states, "tensors": encoded})
        header |= {"sparse": sparse} if sparse else {}
        text = json.dumps(header | {"xxh3": _digest(header, tensors)}).encode()
        return safetensors.torch.save(tensors | {_HEADER: _as_tensor(text)})

    def digest(self) -> str:
        return _digest(self.states, self.tensors)

    @classmethod
    def from_bytes(cls, content: bytes) -> Self:
        tensors = safetensors.torch.load(content)
        header = json.loads(tensors.pop(_HEADER).numpy().tobytes())
        is_intact = header.pop("xxh3", None) == _digest(header, tensors)
        header = CHECKPOINT_FORMAT.migrate(header, "The checkpoint")  # a newer one may have another checksum
        if not is_intact:
            raise ValueError("its checksum is wrong")
        for name, encoded in header["tensors"].items():
            tensors[name] = decode(encoded, {}, torch.device("cpu"))
        for name, (shape, is_coalesced) in header.get("sparse", {}).items():
            indices, values = (tensors.pop(f"{name}/{part}") for part in _SPARSE_PARTS)
            tensors[name] = torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
            )
        return cls(header["step"], tensors, header["states"])


def first_step(folder: Path) -> int:
    """Return the step at which the folder's run goes on: its checkpoint's, or 0 if it has none."""
    path = folder / CHECKPOINT
    try:
        found = Checkpoint.from_bytes(path.read_bytes()) if path.exists() else Checkpoint(0, {}, {})
    except (OSError, ValueError, KeyError, TypeError, RuntimeError, safetensors.SafetensorError) as error:
        raise BadInput(
            f"{path} is damaged: {error}. Restore it, or delete it to start from step 0."
        ) from error
    unsaved = found.states.get(BACKEND, {}).get("unsaved")
    if unsaved:
        raise BadInput(f"{why_unsaved(unsaved)} {FROM_THE_START} {folder}.")
    return found.step


def why_unsaved(names: list[str]) -> str:
    """Explain why a run cannot be resumed whose backend has these objects."""
    return (
        f"The backend may keep state in {listed(names[:3])}, which a checkpoint cannot hold, so the run "
        "cannot be resumed to the same weights. Keep state in numbers, tensors, lists or dicts, and make "
        "views and other objects in __init__."
    )


@dataclass(frozen=True)
class Checkpointer(Callback):
    """Saves all that a run carries from one step to the next, every so many steps, and restores it.

    All ranks must call its methods together.
    """

    spec: TrainSpec
    model: nn.Module
    gatherer: Gatherer
    stateful: Mapping[str, Any]  # by its key in the checkpoint, each part that has a `state_dict`
    journal: Journal
    folder: Path

    def needs_barrier(self, step: int) -> bool:
        every = self.spec.config.checkpoint_every
        return (step + 1) % every == 0 if every else False

    def after_step(self, step: Step) -> None:
        if not self.needs_barrier(step.index) or step.place.ends_run:
            return
        self.journal.flush()
        if self.journal.diverged:
            return
        checkpoint = self._capture(step.index + 1)
        if dist.get_rank() == 0:
            with (self.folder / STEPS).open("rb") as steps:
                os.fsync(steps.fileno())  # or a power cut could leave a checkpoint without its steps
            write_atomically(self.folder / CHECKPOINT, checkpoint.to_bytes())
        barrier()  # so that no rank times its wait for the disk

    def _capture(self, step: int) -> Checkpoint:
        """Return the checkpoint from before that step, which is whole only on rank 0."""
        tensors: dict[str, Tensor] = {}
        numbers: dict[str, float] = {}
        for part in _PARTS:
            held = self._part(part, keeps_tensors=dist.get_rank() == 0)
            tensors |= held.tensors | self._unlike_rank_0(part)
            numbers |= held.states["numbers"]
        for name, local in self.gatherer.engine.exchange_state().items():
            tensors |= {f"rank{rank}/{name}": tensor for rank, tensor in enumerate(gather(local.cpu()))}
        states = {key: holder.state_dict() for key, holder in self.stateful.items()}
        return Checkpoint(step, tensors, states | {"numbers": numbers})

    @torch.no_grad()
    def restore(self) -> None:
        """Load the checkpoint in rank 0's folder into every rank."""
        content = b"" if dist.get_rank() else (self.folder / CHECKPOINT).read_bytes()
        checkpoint = Checkpoint.from_bytes(broadcast_bytes(content))
        for name, tensor in self.gatherer.engine.exchange_state().items():
            tensor.copy_(checkpoint.tensors[f"rank{dist.get_rank()}/{name}"])
        of_model = {}
        of_optimizer = defaultdict[str, dict[str, Tensor]](dict)
        for path, value in self._for_this_rank(checkpoint).items():
            owner, name = path.split("/", 1)
            if owner == "model":
                of_model[name] = value
            elif owner == "optimizer":
                key, name = name.split("/", 1)
                of_optimizer[name][key] = value
        self.gatherer.engine.load_full_state(of_model, of_optimizer)
        parameters = dict(self.model.named_parameters())
        self._restore_buffers({name: value for name, value in of_model.items() if name not in parameters})
        for key, holder in self.stateful.items():
            if key in checkpoint.states:  # an earlier version saved no state for what it could not do
                holder.load_state_dict(checkpoint.states[key])

    def _values(self, part: str) -> Iterator[tuple[str, Any]]:
        """Yield whole tensors and numbers, by their paths in the checkpoint."""
        if part == "optimizer":
            return (
                (f"optimizer/{key}/{name}", value) for name, key, value in self.gatherer.optimizer_state()
            )
        named = self.gatherer.parameters() if part == "parameters" else named_buffers(self.model).items()
        return ((f"model/{name}", tensor) for name, tensor in named)

    def _part(self, part: str, keeps_tensors: bool = True) -> Checkpoint:
        """Return this rank's parameters, buffers or optimizer state, as a checkpoint of its own."""
        tensors, numbers = {}, {}
        for path, value in self._values(part):
            if torch.is_tensor(value):
                is_momentum = part == "optimizer" and value.is_sparse  # as SGD keeps for a sparse gradient
                if keeps_tensors and (is_dense(value) or is_momentum):
                    tensors[path] = value
            elif value is not None:
                numbers[path] = value
        return Checkpoint(0, tensors, {"numbers": numbers})

    def _unlike_rank_0(self, part: str) -> dict[str, Tensor]:
        """Return that part of each rank that has its own, as under local SGD."""
        if self.spec.sharding.stage or dist.get_world_size() == 1:
            return {}
        backend = self.spec.config.backend
        if part == "buffers" and not (backend.factory or may_drift(vars(backend))):
            return {}  # our other backends replace a rank's buffers with rank 0's in each step
        own = self._part(part)
        digests = all_gather_object(own.digest())
        if len(set(digests)) == 1:
            return {}
        contents = all_gather_object(b"" if digests[dist.get_rank()] == digests[0] else own.to_bytes())
        return {f"rank{n}/own/{part}": _as_tensor(content) for n, content in enumerate(contents) if content}

    def _for_this_rank(self, checkpoint: Checkpoint) -> dict[str, Any]:
        """Return the tensors and numbers by their paths: rank 0's, unless this rank had its own."""
        values: dict[str, Any] = checkpoint.tensors | checkpoint.states.get("numbers", {})
        for part in _PARTS:
            content = values.get(f"rank{dist.get_rank()}/own/{part}")
            if content is None or self.spec.sharding.stage:
                continue
            if part == "optimizer":  # rank 0 may have state for a parameter that this rank has never used
                values = {path: value for path, value in values.items() if not path.startswith("optimizer/")}
            own = Checkpoint.from_bytes(content.numpy().tobytes())
            values |= own.tensors | own.states["numbers"]
        return values

    def _restore_buffers(self, saved: Mapping[str, Tensor]) -> None:
        slots = buffer_slots(self.model)
        for name, value in saved.items():
            buffer = slots.get(name)
            if buffer is None:  # it was created in mid-run
                slots[name] = value.to(next(self.model.parameters()).device, copy=True)
            else:
                assign(buffer, value)
        set_buffers(self.model, slots)


def _taken_apart(tensors: Mapping[str, Tensor]) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return them with each sparse one as two dense ones, and what else is needed to put those together.

    It is not coalesced, since that would change how it rounds from then on.
    """
    dense: dict[str, Tensor] = {}
    sparse = {}
    for name, tensor in tensors.items():
        if tensor.is_sparse:
            dense |= {
                f"{name}/{key}": part for key, part in zip(_SPARSE_PARTS, dense_parts(tensor), strict=True)
            }
            sparse[name] = [list(tensor.shape), tensor.is_coalesced()]
        else:
            dense[name] = tensor
    return dense, sparse


def _as_tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _digest(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64(json.dumps(header).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(host_bytes(tensors[name]).data)
    return digest.hexdigest()
