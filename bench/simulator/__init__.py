"""Simulated GPUs: a CUDA runtime and an NCCL that work on host memory, below an unchanged torch.

A script, its libraries and torch itself all see GPUs, and so take the paths that they would take on real
ones. Environment variables alone switch it on, so that it reaches every process that a command starts.

- runtime/ is the C library that takes the place of CUDA, NCCL and NVML. building.py compiles it on first use.
- kernels/ computes torch's CUDA operations with the CPU's kernels, and streams.py tells it when it may.
- site/ starts it in a Python process, and nvidia_smi.py answers for the program of that name.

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
# A device pointer is a host address with this bit set. Host code that follows one crashes, as it should.
DEVICE_BIT = 1 << 55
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


def variables(build: Path, gpus: int) -> dict[str, str]:
    """Return the variables that give a process so many simulated GPUs, and hide any real one from it.

    The preloaded libraries come before CUDA's and NCCL's own, and have the names of the driver's, so that
    whoever opens those gets ours. Python must also call `on_start`.
    """

    def before(name: str, *entries: Path) -> str:
        return os.pathsep.join(filter(None, [*map(str, entries), os.environ.get(name)]))

    found = {
        FOLDER_VARIABLE: str(build),
        COUNT_VARIABLE: str(gpus),
        "CUDA_VISIBLE_DEVICES": ",".join(map(str, range(gpus))),
        "LD_LIBRARY_PATH": before("LD_LIBRARY_PATH", build),
        "PATH": before("PATH", build / "bin"),
        "TORCH_DISABLE_NATIVE_JIT": "1",  # or torch compiles some eager operations with Triton
    }
    if " " not in str(build):  # The loader splits that list at spaces. `on_start` then loads them alone.
        found["LD_PRELOAD"] = before("LD_PRELOAD", build / CUDA_LIBRARY, build / NVML_LIBRARY)
    return found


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
    finally:
        sys.path[:] = path
