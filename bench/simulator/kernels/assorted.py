"""The other operations for which a GPU's kernel takes more than the CPU's, or which only a GPU has."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.probe.private.dispatcher import operation
from bench.simulator.kernels.table import around_bridge, kernel, wide
from bench.system.patching import around

# cuDNN samples a grid only in this way: bilinear, with zeros around it, and with its corners aligned.
_CUDNN_SAMPLING = (0, 0, True)


@kernel("native_dropout")
def _dropout(values: Tensor, probability: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
    """The CPU's kernel would draw from the CPU's generator."""
    mask = torch.empty_like(values, dtype=torch.bool)
    if is_training is False:
        return values.clone(), mask.fill_(True)
    mask.bernoulli_(1 - probability)
    return _masked_scale(values, mask, 1 / (1 - probability) if probability < 1 else 0), mask


@kernel("_fused_dropout")
def _fused_dropout(values: Tensor, kept: float, generator: Any = None) -> tuple[Tensor, Tensor]:
    mask = torch.empty_like(values, dtype=torch.uint8).bernoulli_(kept, generator=generator)
    return _masked_scale(values, mask, 1 / kept), mask


@kernel("_masked_scale")
def _masked_scale(values: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (values * mask).mul_(scale)


@around_bridge("_softmax", "_log_softmax")
def _softmax(on_cpu: Callable[..., Tensor], values: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return on_cpu(values.float() if half_to_float else values, dim, False)


@around_bridge("_softmax_backward_data", "_log_softmax_backward_data")
def _softmax_backward(
    on_cpu: Callable[..., Tensor], gradient: Tensor, output: Tensor, dim: int, input_type: torch.dtype
) -> Tensor:
    return on_cpu(gradient, output, dim, gradient.dtype).to(input_type)


@around_bridge("histc")
def _histogram(on_cpu: Callable[..., Tensor], values: Tensor, *rest: Any) -> Tensor:
    """A GPU also counts integers, as a mixture of experts does with its choices."""
    if values.is_floating_point():
        return on_cpu(values, *rest)
    return on_cpu(values.double(), *rest).to(values.dtype)


def _product(name: str, *arguments: Any, out: Tensor | None = None, **factors: Any) -> Tensor:
    """Multiply matrices, for a result of another type than theirs."""
    *tensors, dtype = arguments
    result: Tensor = operation(name)(*map(wide, tensors), **factors).to(dtype)
    return result if out is None else out.resize_(result.shape).copy_(result)


for _name in ("mm", "bmm", "addmm", "baddbmm"):
    kernel(f"{_name}.dtype", f"{_name}.dtype_out")(partial(_product, _name))


@kernel("_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor")
def _use_cudnn_ctc_loss(*_: Any) -> bool:
    """Send CTC to torch's own kernel, of which the CPU has a twin."""
    return False


@kernel("cudnn_grid_sampler")
def _sample_grid(values: Tensor, grid: Tensor) -> Tensor:
    return torch.grid_sampler_2d(values, grid, *_CUDNN_SAMPLING)


@kernel("cudnn_grid_sampler_backward")
def _sample_grid_backward(values: Tensor, grid: Tensor, gradient: Tensor) -> Any:
    return operation("grid_sampler_2d_backward")(gradient, values, grid, *_CUDNN_SAMPLING, [True, True])


def _keep_float32() -> None:
    """Keep what a script allows its GPU from reaching oneDNN, which would take bfloat16 for "medium"."""
    backend: Any = torch.backends.mkldnn
    for kind in (backend.matmul, backend.conv, backend.rnn):
        kind.fp32_precision = "ieee"


@around(torch, "set_float32_matmul_precision")
def _(original: Callable[[str], None], precision: str) -> None:
    original(precision)
    _keep_float32()


_keep_float32()
