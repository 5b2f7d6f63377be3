"""What torch keeps to itself of a GPU."""

import sys
from types import ModuleType

import torch

# Every function of torch's that takes a GPU finds its index by this helper.
DEVICE_INDEX = "_get_device_index"


def modules_that_index_devices() -> list[ModuleType]:
    """Return the modules that have `DEVICE_INDEX` among their own names."""
    names = ("cuda", "cuda.memory", "accelerator", "accelerator.memory", "accelerator.random")
    # torch 2.11 lacks the last.
    return [sys.modules[f"torch.{name}"] for name in names if f"torch.{name}" in sys.modules]


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()
