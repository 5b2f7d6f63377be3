"""The machine's GPUs, and how a process takes one.

CUDA does not work in a fork of a process that has touched it. So the launcher asks only through a child, and
on a machine with GPUs it never runs the user's code, which may touch CUDA even when it is imported.
"""

import ctypes
import os
import re
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch

from bench.system.processes import in_child

# A run on the CPU must see no GPU, or torch's PowerSGD hook, for one, fails.
NO_GPUS = {"CUDA_VISIBLE_DEVICES": ""}
# cuBLAS is deterministic only with a fixed workspace.
FIXED_WORKSPACE = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8"}
# These are from the driver's cuda.h.
_COMPUTE_MODE = 20
_PROHIBITED = 2
_EXCLUSIVE_PROCESS = 3


class Gpu(NamedTuple):
    """A GPU as the launcher knows it. Its index may differ between processes, but its UUID does not."""

    uuid: str
    name: str
    obstacle: str = ""  # why torch cannot use it, and the fix
    is_exclusive: bool = False  # it takes one process at a time


def visible_gpus() -> Sequence[Gpu]:
    return _visible(os.environ.get("CUDA_VISIBLE_DEVICES"))


@cache
def _visible(chosen: str | None) -> Sequence[Gpu]:
    def ask() -> list[Gpu]:
        return list(map(_describe, range(torch.cuda.device_count() if torch.cuda.is_available() else 0)))

    return in_child(ask) if torch.version.cuda and chosen != "" else []


def _describe(index: int) -> Gpu:
    """Describe a GPU without making a context on it, which one that is busy or exclusive might refuse."""
    found = torch.cuda.get_device_properties(index)
    mode = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, index)
    obstacle = ""
    if not has_kernels(found.major, found.minor, torch.cuda.get_arch_list()):
        obstacle = (
            f"torch {torch.__version__} has no kernels for {found.name} (sm_{found.major}{found.minor}). "
            "Install a build that has, from pytorch.org"
        )
    elif mode.value == _PROHIBITED:
        obstacle = f"{found.name}'s compute mode is prohibited. Have root run nvidia-smi -c DEFAULT"
    return Gpu(str(found.uuid), found.name, obstacle, mode.value == _EXCLUSIVE_PROCESS)


def has_kernels(major: int, minor: int, architectures: Sequence[str]) -> bool:
    """Return whether a build of torch for these architectures runs on a GPU of this capability.

    Machine code runs on later GPUs of its major version, and PTX on all later ones.
    """
    capability = 10 * major + minor
    for kind, number, suffix in re.findall(r"(sm|compute)_(\d+)([a-z]?)", " ".join(architectures)):
        is_ptx = kind == "compute" and not suffix
        last = int(number) if suffix == "a" else int(number) // 10 * 10 + 9
        if int(number) <= capability and (is_ptx or capability <= last):
            return True
    return False


def use_gpu(uuid: str | None) -> None:
    """Make this the process's current GPU, or with None hide all GPUs from it."""
    if uuid is None:
        os.environ.update(NO_GPUS)
        return
    os.environ.update(FIXED_WORKSPACE | os.environ)
    visible = [str(torch.cuda.get_device_properties(n).uuid) for n in range(torch.cuda.device_count())]
    torch.cuda.set_device(visible.index(uuid))


def choose_kernels(*, deterministic: bool, strictly: bool, tf32: bool) -> None:
    """Tell torch which GPU kernels it may use.

    Attention is deterministic only with `strictly`, but then an operation that has no such kernel raises.
    """
    torch.backends.cudnn.benchmark = not deterministic
    # These set convolutions and RNNs alike, and leave both of torch's sets of flags readable.
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = tf32
    torch.use_deterministic_algorithms(deterministic, warn_only=not strictly)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def is_strictly_deterministic() -> bool:
    is_lenient = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled() and not is_lenient
