"""Who else holds a tensor or its memory, and how a module's parameters are looked up."""

import sys
from collections.abc import Mapping, MutableMapping
from types import FrameType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge

# The operations on lists of tensors that torch's clipping and `zero_grad` use, with their single forms.
ON_EACH = {
    torch._foreach_norm: torch.linalg.vector_norm,
    torch._foreach_mul_: Tensor.mul_,
    torch._foreach_zero_: Tensor.zero_,
}


def tensors_on_memory(tensor: Tensor) -> int:
    """Return how many tensors lie in this one's memory: itself, and views, aliases and arrays of it."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1  # `storage` counts too


def is_held_outside_python(parameter: Tensor) -> bool:
    """Return whether C++ code holds a trainable parameter, as TorchScript or a retained graph does."""
    with torch.inference_mode(False):
        accumulator = get_gradient_edge(parameter)  # a graph may or may not have kept it alive
    holders: int = cast(Any, parameter)._use_count()
    del accumulator
    return holders > 2  # the Python object, and the accumulator


def is_held(table: Mapping[Any, Any], key: object) -> bool:
    """Return whether Python code keeps that value of the table anywhere else."""
    return sys.getrefcount(table[key]) > 2  # the table, and the argument


def _references_to_gradient(parameter: Tensor) -> int:
    return sys.getrefcount(parameter.grad)


def _references_to_a_new_gradient() -> int:
    parameter = torch.zeros(1, device="cpu")
    parameter.grad = torch.zeros(1, device="cpu")
    return _references_to_gradient(parameter)


_UNHELD = _references_to_a_new_gradient()


def is_gradient_held(parameter: Tensor) -> bool:
    """Return whether Python code keeps the very tensor that is the parameter's `grad`."""
    return _references_to_gradient(parameter) > _UNHELD


def parameter_table(module: nn.Module) -> MutableMapping[str, Any]:
    """Return the very table in which `module.weight` is looked up."""
    return module._parameters


def set_parameter_table(module: nn.Module, table: MutableMapping[str, Any]) -> None:
    vars(module)["_parameters"] = table


def without_memory(tensor: Tensor, message: str) -> Tensor:
    """Return a tensor of this one's shape and type, on which any read raises an error with that message."""
    empty = tensor.detach()
    torch._C._set_storage_access_error_msg(empty, message)
    return empty


def who_lists(caller: FrameType) -> str | None:
    """Return the Python module for which parameters are listed, or None if torch will read no value."""
    while caller.f_globals.get("__name__") == nn.Module.__module__ and caller.f_back:
        if caller.f_code.co_name in ("zero_grad", "requires_grad_"):
            return None
        caller = caller.f_back
    return str(caller.f_globals.get("__name__"))
