"""What computes on the simulated GPUs: the CPU's kernels, in the place of torch's CUDA kernels.

- bridge.cpp runs an operation's CPU kernel on the GPU's memory, which memory.h shows it. building.py compiles
  the two, and bridge.py registers the result for every operation that has such a kernel.
- attention.py, normalization.py, recurrent.py and assorted.py have the kernels that the CPU lacks. They are
  in Python, and register through table.py.
- substitutes.py answers for GPU code that goes round torch's operations, and interpreter.py for Triton's.

Any other operation raises an error that begins with `GAP`. Importing this package does not import torch.
"""

import os
from importlib import import_module
from pathlib import Path

LIBRARY_VARIABLE = "LOCKSTEP_SIMULATOR_KERNELS"
_IN_PYTHON = ("attention", "normalization", "recurrent", "assorted", "substitutes")


def environment() -> dict[str, str]:
    """Build the bridge if the cache lacks it, and return the variables that `install` needs."""
    from bench.simulator.kernels.building import build_bridge

    return {LIBRARY_VARIABLE: str(build_bridge()), "TRITON_INTERPRET": "1"}


def install() -> None:
    """Replace the CUDA kernels of a process that has just imported torch. It does not initialize CUDA."""
    from bench.simulator.kernels.bridge import KernelBridge

    bridge = KernelBridge(Path(os.environ[LIBRARY_VARIABLE]))
    bridge.take_over_aten()
    bridge.follow_libraries()
    for name in _IN_PYTHON:
        import_module(f"{__name__}.{name}")
