"""Simulated GPUs: a CUDA runtime and an NCCL that work on host memory, below an unchanged torch.

A script, its libraries and torch itself all see GPUs, and so take the paths that they would take on real
ones. Environment variables alone switch it on, so that it reaches every process that a command starts.

- runtime/ is the C library that takes the place of CUDA, NCCL and NVML. building.py compiles it on first use.
- kernels/ computes torch's CUDA operations with the CPU's kernels.
- deepspeed_ops.py does so for DeepSpeed's own.
- __main__.py runs a command on it, and site/ then starts it in each of the command's Python processes.

Every simulated process imports this module as it starts, so it imports next to nothing.
"""

import os
import sys
from functools import cache
from pathlib import Path

# These begin the messages of three kinds of error. runtime/simulator.h has the same words.
GAP = "The simulated GPUs cannot run"  # the script is not at fault
MISMATCH = "The ranks are out of step"
PEER_GONE = "Connection closed by peer"

GPU_NAME = "Simulated GPU"
MOST_GPUS = 256
COUNT_VARIABLE = "LOCKSTEP_SIMULATED_GPUS"
FOLDER_VARIABLE = "LOCKSTEP_SIMULATOR"
CUDA_LIBRARY = "libcuda.so.1"
NVML_LIBRARY = "libnvidia-ml.so.1"

# A sentence for each place where other code ran than the script chose, such as another kind of attention.
replaced: set[str] = set()


def is_on() -> bool:
    """Return whether this process's GPUs are simulated."""
    return FOLDER_VARIABLE in os.environ


def folder() -> Path:
    """Return the folder of the build that this process runs on."""
    return Path(os.environ[FOLDER_VARIABLE])


def showing(gpus: int) -> dict[str, str]:
    """Return the variables that show a process so many GPUs. `building.prepare` gives all the others."""
    return {COUNT_VARIABLE: str(gpus), "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus)))}


@cache
def on_start() -> None:
    """Prepare a Python process that has just started, if it has the simulator's variables."""
    if not is_on():
        return
    import ctypes

    from bench.system.patching import once_imported

    # A shell script may have set LD_PRELOAD anew. Libraries that are loaded before torch's still come first.
    for library in (CUDA_LIBRARY, NVML_LIBRARY):
        ctypes.CDLL(str(folder() / library), ctypes.RTLD_GLOBAL)
    once_imported("torch", _install_kernels)


def _install_kernels(torch: object) -> None:
    from importlib import import_module

    # The script's folder comes first on the path, and may have a module with the name of one that we need.
    path = sys.path[:]
    del sys.path[0]
    try:
        import_module("bench.simulator.kernels").install()
        import_module("bench.simulator.deepspeed_ops").install()
    finally:
        sys.path[:] = path
