"""What torch keeps to itself of a GPU."""

from types import ModuleType

import torch

# Every function of torch's that takes a GPU finds its index by this helper.
DEVICE_INDEX = "_get_device_index"


def modules_that_index_devices() -> list[ModuleType]:
    """Return the modules that have `DEVICE_INDEX` among their own names."""
    return [
        torch.cuda,
        torch.cuda.memory,
        torch.accelerator,
        torch.accelerator.memory,
        torch.accelerator.random,
    ]


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()
