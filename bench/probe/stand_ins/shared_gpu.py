"""Lets all of a script's ranks compute on the first GPU over gloo, since NCCL refuses that."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from bench.probe.private.cuda import DEVICE_INDEX, modules_that_index_devices
from bench.probe.private.distributed import FUNCTIONAL_COLLECTIVES
from bench.system.patching import around, mend_staged_reduce_scatter, once_imported

_GATHERS = ("all_gather_single", "all_gather_into_tensor")
_SCATTERS = ("reduce_scatter_single", "reduce_scatter_tensor")
# DTensor's collectives. Given a GPU's tensor, gloo takes its address for the host's and dies of SIGSEGV.
_FUNCTIONAL = (
    *("all_gather_into_tensor", "all_gather_into_tensor_coalesced"),
    *("reduce_scatter_tensor", "reduce_scatter_tensor_coalesced"),
    "all_reduce_coalesced",
)
_libraries: list[torch.library.Library] = []  # torch takes a library's kernels back when it is freed


def share_the_first_gpu() -> None:
    """Send every rank to the first GPU, and make gloo take the collectives that NCCL would have."""
    for module in modules_that_index_devices():
        # Every function of torch's that takes a GPU finds its index through this. A negative one is no GPU.
        around(module, DEVICE_INDEX)(lambda original, *args, **named: min(original(*args, **named), 0))
    for name in (name for name in (*_GATHERS, *_SCATTERS) if hasattr(dist, name)):
        around(distributed_c10d, name, dist)(_with_flat_tensors)
    library = torch.library.Library(FUNCTIONAL_COLLECTIVES, "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        for name in _FUNCTIONAL:
            library.impl(name, _through_the_host(name), "CUDA")
    once_imported("deepspeed.runtime.engine", lambda _: mend_staged_reduce_scatter())


def _with_flat_tensors(original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    """Flatten a collective's tensors. NCCL asks only for their sizes to fit, and gloo also their shapes."""

    def flat(value: Any) -> Any:
        return value.view(-1) if isinstance(value, Tensor) else value

    tensors = [value for value in (*arguments, *named.values()) if isinstance(value, Tensor)]
    if not all(tensor.is_contiguous() for tensor in tensors):
        return original(*arguments, **named)
    return original(*map(flat, arguments), **{key: flat(value) for key, value in named.items()})


def _through_the_host(name: str) -> Callable[..., Any]:
    """Return a CUDA kernel for a functional collective, which runs it on copies in host memory."""

    def kernel(given: Tensor | list[Tensor], *arguments: Any) -> Any:
        operations = getattr(torch.ops, FUNCTIONAL_COLLECTIVES)
        collective = getattr(operations, name)
        if isinstance(given, Tensor):
            return operations.wait_tensor(collective(given.cpu(), *arguments)).to(given.device)
        results = collective([tensor.cpu() for tensor in given], *arguments)
        return [operations.wait_tensor(result).to(given[0].device) for result in results]

    return kernel
