"""Reading, writing, copying and hashing a tensor of any type and layout that a model may hold.

Models keep sparse, quantized, complex, expanded and empty tensors, on which torch's plain methods often
raise. `mapped` and `tensors_in` reach the tensors in a batch or an output, however those are nested.

    buffers        snapshots of a model's buffers
    updates        gradient norms, and optimizers that update only some tensors
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeGuard, TypeVar

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

from bench.probe.private.autograd import hook_tables
from bench.probe.private.sparse import stored_parts

T = TypeVar("T")


def mapped(function: Callable[[Tensor], Tensor], batch: Any) -> Any:
    """Return a copy of nested dicts, lists and tuples, with `function` applied to each tensor in them."""
    if isinstance(batch, Tensor):
        return function(batch)
    if isinstance(batch, Mapping):
        return {key: mapped(function, value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        items = [mapped(function, item) for item in batch]
        return batch._make(items) if hasattr(batch, "_make") else type(batch)(items)
    return batch


def tensors_in(batch: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested dicts, lists and tuples."""
    if isinstance(batch, Tensor):
        yield batch
    elif isinstance(batch, Mapping | list | tuple):
        for item in batch.values() if isinstance(batch, Mapping) else batch:
            yield from tensors_in(item)


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    return [value for value in values if torch.is_tensor(value)]


def is_dense(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_quantized


def coalesced(tensor: Tensor) -> Tensor:
    """Return a sparse tensor with each of its rows listed once and in order, and a dense one as it is."""
    return tensor.coalesce() if tensor.is_sparse else tensor


def row_numbers(sparse: Tensor) -> Tensor:
    """Return the position, in row-major order, of each row that a sparse tensor stores."""
    indices, _ = stored_parts(sparse)
    numbers = indices[0]
    for axis in range(1, len(indices)):
        numbers = numbers * sparse.shape[axis] + indices[axis]
    return numbers


def dense_parts(tensor: Tensor) -> tuple[Tensor, ...]:
    """Return the tensors whose memory this one is made of: a sparse one's indices and values."""
    return stored_parts(tensor) if tensor.is_sparse else (tensor,)


def stored_bytes(tensor: Tensor) -> int:
    return sum(part.nbytes for part in dense_parts(tensor))


def is_plain(value: object) -> TypeGuard[Tensor]:
    """Return whether this is a dense tensor with a storage, and not of a subclass such as DTensor."""
    return isinstance(value, Tensor) and type(value) in (Tensor, torch.nn.Parameter) and is_dense(value)


def is_freed(tensor: Tensor) -> bool:
    """Return whether its storage is gone, as FSDP leaves a parameter. To read it would crash the process."""
    return is_plain(tensor) and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def as_bytes(tensor: Tensor) -> Tensor:
    """Return the bytes of its elements in row-major order, on its device, and as a view if possible."""
    tensor = tensor.detach()
    if tensor.is_quantized:
        return as_bytes(tensor.dequantize())
    if tensor.layout != torch.strided:
        sparse = tensor.to_sparse().coalesce()
        return torch.cat([as_bytes(sparse.indices()), as_bytes(sparse.values())])
    tensor = tensor.resolve_conj().resolve_neg().contiguous()
    # A tensor of one element or none is contiguous with any strides, which a view as bytes refuses.
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def host_bytes(tensor: Tensor) -> NDArray[Any]:
    """Return its bytes as an array. After `Tensor.numpy`, a buffer could never be resized again."""
    return np.from_dlpack(as_bytes(tensor).cpu())


def fingerprint(tensor: Tensor) -> int:
    """Return a 64-bit hash of every bit of the tensor, taken on the host."""
    return xxhash.xxh3_64_intdigest(host_bytes(tensor).data)


def fingerprints(tensors: Iterable[Tensor | None]) -> list[int | None]:
    return [None if tensor is None else fingerprint(tensor) for tensor in tensors]


def by_name(tensors: Mapping[str, Tensor]) -> dict[str, int]:
    return {name: fingerprint(tensor) for name, tensor in tensors.items()}


def differing(left: Mapping[str, int], right: Mapping[str, int]) -> list[str]:
    """Return the names that only one side has, or whose fingerprints differ."""
    return [] if left == right else [name for name in {**left, **right} if left.get(name) != right.get(name)]


def narrowed(tensor: Tensor, held: range, wanted: range) -> Tensor:
    """Return the `wanted` elements of a shard that has the elements `held`, as a view if possible."""
    if held == wanted:
        return tensor
    return tensor.reshape(-1)[wanted.start - held.start :][: len(wanted)]


def flatten(tensors: Iterable[Tensor]) -> tuple[Tensor, Callable[[Tensor], None]]:
    """Return dense tensors as one run of bytes, and a function that writes such a run back into them."""
    # The widest come first, so that each tensor's bytes stay aligned.
    ordered = sorted((tensor for tensor in tensors if tensor.numel()), key=Tensor.element_size, reverse=True)

    def write_back(flat: Tensor) -> None:
        for tensor, piece in zip(ordered, flat.split([tensor.nbytes for tensor in ordered]), strict=True):
            assign(tensor, piece.view(tensor.dtype).view(tensor.shape))

    if not ordered:
        return torch.empty(0, dtype=torch.uint8), lambda flat: None
    return torch.cat([as_bytes(tensor) for tensor in ordered]), write_back


@torch.no_grad()
def assign(target: Tensor, value: Tensor) -> None:
    """Give `target` this value, in place if it fits, so that views of `target` follow."""
    if (target.shape, target.dtype) != (value.shape, value.dtype):
        target.data = value.to(target.device, copy=True)
    elif not is_dense(target):
        target.copy_(value)
    elif 0 in target.stride():  # It is expanded, and torch refuses to write an element twice.
        once = tuple(slice(None if stride else 1) for stride in target.stride())
        target.data[once].copy_(value[once])
    else:
        target.data.copy_(value)


class _Detaching(TorchFunctionMode):
    """Has `deepcopy` leave a tensor's graph behind, and only refer to a tensor that is freed."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.__deepcopy__, Tensor.clone) and is_freed(args[0]):
            return args[0]
        if function is Tensor.__deepcopy__:
            return args[0].detach().clone().requires_grad_(args[0].is_leaf and args[0].requires_grad)
        return function(*args, **kwargs or {})


def deep_copy(value: T, memo: dict[int, Any]) -> T:
    """Do what `copy.deepcopy` does, which by itself refuses a tensor that has a graph."""
    with _Detaching():
        return copy.deepcopy(value, memo)


def named_trainable(model: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def gradient_hook_keys(parameters: Iterable[Tensor]) -> set[int]:
    """Return the ids of the hooks that run before or after these parameters' gradients accumulate."""
    return {key for parameter in parameters for table in hook_tables(parameter) for key in table}
