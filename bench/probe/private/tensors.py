"""DTensors, function modes, operations on many tensors at once, and nested containers of tensors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch._utils import _flatten_dense_tensors
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

# The gamma, beta and Dirichlet distributions draw by these.
DISTRIBUTION_DRAWS = (torch._standard_gamma, torch._sample_dirichlet)
# `Module.to` reads its arguments by this function, which function modes see.
PARSE_TO = torch._C._nn._parse_to
# `torch.load` makes each tensor from its storage by this name.
REBUILD_TENSOR = (torch._utils, "_rebuild_tensor")


def is_dtensor(tensor: Tensor) -> bool:
    """Tell a DTensor by its public attribute, since importing the class is slow."""
    return hasattr(tensor, "placements")


def has_only_shape(tensor: Tensor) -> bool:
    """Return whether a tensor has no values: it is on the meta device, or is one of the compiler's fakes."""
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def local_part(tensor: Any) -> Tensor:
    """Return a DTensor's local shard, with no collective and no autograd node, or else the tensor itself."""
    local: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return local


def first_local_row(dtensor: Any) -> int:
    """Return the row of the whole tensor at which this rank's shard begins."""
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    _, offsets = compute_local_shape_and_global_offset(dtensor.shape, dtensor.device_mesh, dtensor.placements)
    return offsets[0]


def active_modes() -> list[TorchFunctionMode]:
    """Return the function modes that are in force. torch leaves a mode while that handles a call."""
    return list(_get_current_function_mode_stack())


@contextmanager
def plain_operations() -> Iterator[None]:
    """Run operations without autocast, any mode, or a subclass's `__torch_function__`.

    A dispatch mode would count them among a model's, as those of selective checkpointing and of FLOPs do.
    """
    unseen = _disable_current_modes() if torch._C._len_torch_dispatch_stack() else nullcontext()
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), unseen:
        yield


def without_subclasses() -> AbstractContextManager[object]:
    """Return a context in which operations skip a subclass's `__torch_function__`, but not the modes."""
    return torch._C.DisableTorchFunctionSubclass()


def flattened(tensors: list[Tensor]) -> Tensor:
    """Join tensors into one vector, with no Python call for each."""
    joined: Tensor = _flatten_dense_tensors(tensors)
    return joined


def unscale(gradients: list[Tensor], found: Tensor, inverse_scale: Tensor) -> None:
    """Multiply the gradients as a `GradScaler` does, and set `found` to 1 if any is not finite."""
    torch._amp_foreach_non_finite_check_and_unscale_(gradients, found, inverse_scale)


def leaves(tree: Any) -> list[Any]:
    """Return what nested lists, tuples and dicts hold."""
    return pytree.tree_leaves(tree)


def leaves_by_path(tree: Any) -> dict[str, Any]:
    """Return what nested lists, tuples and dicts hold, each under a path such as `[1]['mask']`."""
    return {pytree.keystr(path): leaf for path, leaf in pytree.tree_leaves_with_path(tree)}


def with_leaves(tree: Any, replaced: Mapping[str, Any]) -> Any:
    """Return a copy of nested containers, with other leaves at some paths."""
    return pytree.tree_map_with_path(lambda path, leaf: replaced.get(pytree.keystr(path), leaf), tree)


def map_leaves(function: Callable[..., Any], *trees: Any) -> Any:
    """Combine nested containers of one structure into one, by a function of their corresponding leaves."""
    return pytree.tree_map(function, *trees)
