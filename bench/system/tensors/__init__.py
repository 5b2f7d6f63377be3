"""Reading and writing a tensor of any type and layout that a model may hold."""

import copy
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if torch.is_tensor(value)]


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def is_freed(tensor: Tensor) -> bool:
    """As FSDP leaves a gathered parameter between passes. To read it would crash the process."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and is_dense(tensor)
    return is_plain and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def as_bytes(tensor: Tensor) -> Tensor:
    """Its elements in row-major order, on its device. A view, where they already lie that way."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        return as_bytes(tensor.dequantize())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return torch.cat([as_bytes(sparse.indices()), as_bytes(sparse.values())])
    # A tensor of one element or none is contiguous with any strides, which a view as bytes refuses.
    return (
        tensor.resolve_conj().resolve_neg().contiguous().as_strided([tensor.numel()], [1]).view(torch.uint8)
    )


def host_bytes(tensor: Tensor) -> NDArray[Any]:
    """Not by `Tensor.numpy`, after which a buffer could never be resized again."""
    return np.from_dlpack(as_bytes(tensor).cpu())


def flatten(tensors: Iterable[Tensor]) -> tuple[Tensor, Callable[[Tensor], None]]:
    """Dense tensors as one run of bytes, and a function that writes such a run back into them."""
    # The widest first, so that each tensor's bytes stay aligned.
    ordered = sorted((tensor for tensor in tensors if tensor.numel()), key=Tensor.element_size, reverse=True)

    def write_back(flat: Tensor) -> None:
        for tensor, piece in zip(ordered, flat.split([tensor.nbytes for tensor in ordered]), strict=True):
            assign(tensor, piece.view(tensor.dtype).view(tensor.shape))

    if not ordered:
        return torch.empty(0, dtype=torch.uint8), lambda flat: None
    return torch.cat([as_bytes(tensor) for tensor in ordered]), write_back


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """In place where it fits, so that views of `target` follow."""
    if (target.shape, target.dtype) != (value.shape, value.dtype):
        target.data = value.to(target.device, copy=True)
    elif not is_dense(target):
        target.copy_(value)
    elif 0 in target.stride():  # expanded: each element of its memory may be written only once
        once = tuple(slice(None if stride else 1) for stride in target.stride())
        target.data[once].copy_(value[once])
    else:
        target.data.copy_(value)


class _Detaching(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.__deepcopy__, Tensor.clone) and is_freed(args[0]):
            return args[0]
        if function is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].is_leaf and args[0].requires_grad)
        return function(*args, **kwargs or {})


def deep_copy(value: T, memo: dict[int, Any]) -> T:
    """`copy.deepcopy`, which by itself refuses a tensor that has a graph."""
    with _Detaching():
        return copy.deepcopy(value, memo)


def gradient_hook_keys(parameters: Iterable[Tensor]) -> set[int]:
    """The ids of their hooks of both kinds."""
    tables = (table for p in parameters for table in (p._backward_hooks, p._post_accumulate_grad_hooks))
    return {key for table in tables for key in table or ()}
