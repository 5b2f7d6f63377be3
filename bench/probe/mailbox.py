"""A private folder through which the processes of a launched script and their launcher talk.

A message is a pickle in a file, which appears at once under its name. A listener never uses the script's
process group: it could then hang a script, or hide that the script hangs.
"""

import io
import os
import pickle
import shutil
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bench.system.tensors import host_bytes, is_dense

RELAUNCH = "relaunch"  # the script must be launched in another way, which the message gives
# The names of these end in that of a process, as in `end.rank0`.
GAVE_UP = "gave_up"  # why it cannot follow the script
END = "end"  # how many updates it made
QUIT = "quit"  # how it left its training loop
POSITION, STACK = "position", "stack"  # these end in the rank's number. See positions.py
_LONGEST_SLEEP = 0.02


class Mailbox:
    """The messages in one folder. Those of a step lie in a subfolder with its number."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def post(self, name: str, message: object) -> None:
        """Write a message, whose tensors will be read onto the CPU."""
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        partial = path.with_name(f".{path.name}.{os.urandom(8).hex()}")
        with partial.open("wb") as file:
            _Pickler(file, keeps_device=False).dump(message)
        partial.rename(path)

    def read(self, name: str) -> Any:
        with (self.folder / name).open("rb") as file:
            return pickle.load(file)

    def remove(self, name: str) -> None:
        (self.folder / name).unlink(missing_ok=True)

    def remove_step(self, step: int) -> None:
        """Remove a step's messages, which lets the ranks begin the step after the next."""
        shutil.rmtree(self.folder / str(step))


def wait_until(condition: Callable[[], object]) -> None:
    """Poll a condition with no time limit. The launcher ends a process that waits in vain."""
    started = time.monotonic()
    while not condition():
        time.sleep(min(_LONGEST_SLEEP, 5e-4 + (time.monotonic() - started) / 20))


def dumps(samples: object) -> bytes:
    """Pickle a dataset's samples. One that lay on a rank's GPU is read back onto the reader's own."""
    content = io.BytesIO()
    _Pickler(content, keeps_device=True).dump(samples)
    return content.getvalue()


class _Pickler(pickle.Pickler):
    """Stores only a tensor's own elements. torch would store a sample with the dataset that it views."""

    def __init__(self, file: IO[bytes], keeps_device: bool) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._keeps_device = keeps_device

    def reducer_override(self, value: Any) -> Any:
        if type(value) in (Tensor, nn.Parameter) and is_dense(value):
            device = value.device.type if self._keeps_device else "cpu"
            return _tensor, (host_bytes(value), value.dtype, tuple(value.shape), device)
        return NotImplemented


def _tensor(content: NDArray[np.uint8], dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    if not content.size:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.from_numpy(np.require(content, requirements=["W", "A"])).view(dtype).view(shape).to(device)
