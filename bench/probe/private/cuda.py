"""What torch keeps to itself of a GPU."""

import sys
from types import ModuleType

import torch

# Every function of torch's that takes a GPU finds its index by this helper.
DEVICE_INDEX = "_get_device_index"
# `torch.compile` hands each graph to its default backend by this method.
COMPILE_BY_INDUCTOR = (torch._TorchCompileInductorWrapper, "__call__")
# This lets TorchScript compile elementwise operations into one CUDA kernel, as it does by default.
ALLOW_FUSING = (torch._C, "_jit_override_can_fuse_on_gpu")
# Whoever chooses among the kernels of `scaled_dot_product_attention` switches the plain one by this.
ALLOW_PLAIN_ATTENTION = (torch._C, "_set_sdp_use_math")


def modules_that_index_devices() -> list[ModuleType]:
    """Return the modules that have `DEVICE_INDEX` among their own names."""
    names = ("cuda", "cuda.memory", "accelerator", "accelerator.memory", "accelerator.random")
    # torch 2.11 lacks the last.
    return [sys.modules[f"torch.{name}"] for name in names if f"torch.{name}" in sys.modules]


def clear_cublas_workspaces() -> None:
    torch._C._cuda_clearCublasWorkspaces()
