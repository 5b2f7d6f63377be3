"""Lets our builds of Horovod and BytePS, which know only the host's memory, take tensors that lie on a GPU.

Each operation gets copies on the host, and its results are copied back when the script waits for it. That is
also what Horovod itself does when it is built without NCCL.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from bench.system.patching import Wrapper, around


def stage_through_host(operations: Any, starters: Iterable[str], works_in_place: bool) -> None:
    """Patch a library's module of `operations`: the functions that start one, and `synchronize`.

    Each of the `starters` takes the input first, and returns a handle, or a tuple that begins with one. If
    the library `works_in_place` only, the output that follows the input shares its copy.
    """
    staged: dict[int, list[tuple[Tensor, Tensor]]] = {}  # by handle, each tensor with its copy

    def start(original: Wrapper, *arguments: Any, **named: Any) -> Any:
        pairs: list[tuple[Tensor, Tensor]] = []
        if works_in_place and arguments[0].is_cuda:
            copy = arguments[0].detach().cpu()
            pairs += [(arguments[1], copy), (arguments[0], copy)]
        result = original(*(_on_host(argument, pairs) for argument in arguments), **named)
        if pairs:
            staged[result[0] if isinstance(result, tuple) else result] = pairs
        return result

    for name in starters:
        around(operations, name)(start)

    @around(operations, "synchronize")
    def _(original: Wrapper, handle: int) -> Any:
        pairs = staged.pop(handle, [])
        return _back_on_gpu(original(handle), pairs)


def _on_host(value: Any, pairs: list[tuple[Tensor, Tensor]]) -> Any:
    """Return an argument with copies in the place of its GPU tensors, and add those to `pairs`."""
    if type(value) in (list, tuple):
        return [_on_host(item, pairs) for item in value]
    if not (isinstance(value, Tensor) and value.is_cuda):
        return value
    for tensor, copy in pairs:
        if tensor is value:
            return copy
    pairs.append((value, value.detach().cpu()))
    return pairs[-1][1]


def _back_on_gpu(result: Any, pairs: list[tuple[Tensor, Tensor]]) -> Any:
    if isinstance(result, tuple):
        return tuple(_back_on_gpu(item, pairs) for item in result)
    for tensor, copy in pairs:
        if copy is result:
            if tensor.shape != copy.shape:  # a gather sizes its own output
                tensor.resize_(copy.shape)
            tensor.data.copy_(copy)  # unknown to autograd, as the library's own write would be
            return tensor
    return result
