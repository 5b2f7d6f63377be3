"""glibc's allocator: the settings that every worker gives it, and its count of the bytes in use.

A process's resident size would not do for that count. It also has all the freed memory between the pieces in
use, which under FSDP can be twice as much.
"""

import ctypes
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

_LIBC = ctypes.CDLL(None)
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# These are the largest that glibc takes.
_TRIM_BYTES = 2**31 - 1
_MMAP_BYTES = 2**25
# They do what `keep_freed_memory` does, for a process that is yet to start.
MALLOC_VARIABLES = {"MALLOC_TRIM_THRESHOLD_": str(_TRIM_BYTES), "MALLOC_MMAP_THRESHOLD_": str(_MMAP_BYTES)}
_SECONDS_BETWEEN_SAMPLES = 0.001
_TRIAL_BYTES = 1 << 22


class _MallInfo(ctypes.Structure):
    _NAMES = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _NAMES.split()]


def keep_freed_memory() -> None:
    """Keep glibc from returning each freed gradient to the kernel, only to fault it in a step later.

    By default that depends on what a process has freed before, so it adds a cost that differs between
    backends and between launches.
    """
    with suppress(AttributeError):  # The C library is not glibc.
        _LIBC.mallopt(_M_TRIM_THRESHOLD, _TRIM_BYTES)
        _LIBC.mallopt(_M_MMAP_THRESHOLD, _MMAP_BYTES)


def allocated() -> int:
    _LIBC.mallinfo2.restype = _MallInfo
    info = _LIBC.mallinfo2()
    return int(info.uordblks + info.hblkhd)


def peak_resident_bytes() -> int:
    """Return the most bytes that this process has had resident."""
    status = Path("/proc/self/status").read_text()
    return 1024 * max(map(int, re.findall(r"Vm(?:HWM|RSS):\s*(\d+)", status)))


def is_counted() -> bool:
    """Return whether `allocated` sees tensors. It does not before glibc 2.33, or under another allocator."""
    if not hasattr(_LIBC, "mallinfo2"):
        return False
    before = allocated()
    trial = torch.empty(_TRIAL_BYTES, dtype=torch.uint8)
    return allocated() - before > trial.nbytes / 2


def mapped_files() -> list[range]:
    """Return the ranges of addresses at which this process has mapped files."""
    found = re.findall(rb"^(\w+)-(\w+) .* /", Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    return [range(int(start, 16), int(end, 16)) for start, end in found]


@contextmanager
def sampling(peaks: list[int]) -> Iterator[None]:
    """Append to `peaks` the most that was allocated during the block.

    It may miss a tensor that lives for less than a millisecond, but a large one takes longer to fill.
    """
    done = threading.Event()

    def sample() -> None:
        most = 0
        while not done.wait(_SECONDS_BETWEEN_SAMPLES):
            most = max(most, allocated())
        peaks.append(most)

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
