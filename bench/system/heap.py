"""The bytes that this process has allocated, as glibc counts them.

Its resident size would not do: that also has all the freed memory between the pieces in use, which under
FSDP can be twice as much.
"""

import ctypes
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

_SECONDS_BETWEEN_SAMPLES = 0.001
_TRIAL_BYTES = 1 << 22


class _MallInfo(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    ]


@cache
def _mallinfo() -> Any:
    function = ctypes.CDLL(None).mallinfo2
    function.restype = _MallInfo
    return function


def allocated() -> int:
    info = _mallinfo()()
    return int(info.uordblks + info.hblkhd)


def mapped_files() -> list[range]:
    """Their addresses."""
    found = re.findall(rb"^(\w+)-(\w+) .* /", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


def is_counted() -> bool:
    """Not before glibc 2.33, nor where tensors come from another allocator."""
    if not hasattr(ctypes.CDLL(None), "mallinfo2"):
        return False
    before, trial = allocated(), torch.empty(_TRIAL_BYTES, dtype=torch.uint8)
    return allocated() - before > trial.nbytes / 2


@contextmanager
def sampling(samples: list[int]) -> Iterator[None]:
    """It may miss a tensor that lives for less than a millisecond, but a large one takes longer to fill."""
    done = threading.Event()

    def sample() -> None:
        most = 0
        while not done.wait(_SECONDS_BETWEEN_SAMPLES):
            most = max(most, allocated())
        samples.append(most)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
