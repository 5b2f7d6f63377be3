"""The checkpoint file. It holds no pickle, so it is safe to send to another host. See docs/records.md."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from bench.errors import BadInput, listed
from bench.harness.state.encoding import decode, encode
from bench.records import CHECKPOINT
from bench.records.formats import CHECKPOINT_FORMAT
from bench.system.tensors import host_bytes

BACKEND = "backend"  # the key of the state of a user's backend
FROM_THE_START = f"To start from step 0, delete {CHECKPOINT} and resume"
_HEADER = "header.json"
# Those that every version of safetensors takes.
_PLAIN_TYPES = {
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64),
}


@dataclass(frozen=True)
class Checkpoint:
    step: int  # the next one to take
    tensors: dict[str, Tensor]
    states: dict[str, Any]

    def to_bytes(self) -> bytes:
        tensors, encoded, storages = {}, {}, set[int]()
        for name, tensor in self.tensors.items():
            if tensor.dtype not in _PLAIN_TYPES:
                encoded[name] = encode(tensor.detach().cpu(), {}, [])
                continue
            tensor = tensor.detach().cpu().contiguous()
            storage = tensor.untyped_storage().data_ptr()
            tensors[name] = tensor.clone() if storage in storages else tensor  # safetensors refuses to share
            storages.add(storage)
        header = CHECKPOINT_FORMAT.stamp({"step": self.step, "states": self.states, "tensors": encoded})
        text = json.dumps(header | {"xxh3": _digest(header, tensors)}).encode()
        return safetensors.torch.save(
            tensors | {_HEADER: torch.frombuffer(bytearray(text), dtype=torch.uint8)}
        )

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
        return cls(header["step"], tensors, header["states"])


def first_step(folder: Path) -> int:
    """Where the folder's run goes on: at its checkpoint, or else from the start."""
    path = folder / CHECKPOINT
    try:
        found = Checkpoint.from_bytes(path.read_bytes()) if path.exists() else Checkpoint(0, {}, {})
    except (OSError, ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
        raise BadInput(
            f"{path} is damaged: {error}. Restore it, or delete it to start from step 0."
        ) from error
    if unsaved := found.states.get(BACKEND, {}).get("unsaved"):
        raise BadInput(f"{why_unsaved(unsaved)} {FROM_THE_START} {folder}.")
    return found.step


def why_unsaved(names: list[str]) -> str:
    return (
        f"The backend may keep state in {listed(names[:3])}, which a checkpoint cannot hold, so the run "
        "cannot be resumed to the same weights. Keep state in numbers, tensors, lists or dicts, and make "
        "views and other objects in __init__."
    )


def _digest(header: dict[str, Any], tensors: dict[str, Tensor]) -> str:
    digest = xxhash.xxh3_64(json.dumps(header).encode())
    for name in sorted(tensors):
        digest.update(name.encode())
        digest.update(host_bytes(tensors[name]).data)
    return digest.hexdigest()
