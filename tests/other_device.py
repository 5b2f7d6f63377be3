"""A device that is not the CPU, for machines without a GPU. It says nothing of CUDA's kernels or streams.

Its tensors compute on the CPU, but as on a GPU they refuse numpy and refuse to mix with CPU tensors.
Reading one back is noted, since a GPU would have to wait. As with CUDA, a norm rounds otherwise where its
tensor is not aligned.
"""

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from bench.system.devices import Cpu

aten = torch.ops.aten
waits = []
read_bytes = [0]
_NORMS = (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar)
operations = []  # those that would be kernels


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(cls, held.shape, dtype=held.dtype, device="meta", **layout)
        self.held = held
        return self

    def tolist(self):
        return self.cpu().tolist()

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


class _Mode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _run(operation, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    wrappers = {id(tensor.held): tensor for tensor in tensors if isinstance(tensor, Elsewhere)}
    stays = torch.device(kwargs["device"]).type == "meta" if kwargs.get("device") else bool(wrappers)
    if operation is aten.copy_.default:
        stays = isinstance(args[0], Elsewhere)
    elif wrappers and any(not isinstance(tensor, Elsewhere) and tensor.dim() for tensor in tensors):
        raise RuntimeError(f"{operation} expected all tensors to be on the same device")
    if wrappers and (not stays or operation is aten._local_scalar_dense.default):
        waits.append(operation)
        read_bytes[0] += sum(tensor.nbytes for tensor in wrappers.values())
    if wrappers and not operation.is_view and "empty" not in operation.__name__:
        operations.append(operation)
    args, kwargs = tree_map(lambda leaf: getattr(leaf, "held", leaf), (args, kwargs))
    result = operation(*args, **kwargs | ({"device": "cpu"} if kwargs.get("device") else {}))
    if operation in _NORMS and any(t.storage_offset() * t.itemsize % 16 for t in wrappers.values()):
        result = tree_map(lambda norm: norm * (1 + 2**-22), result)

    def wrapped(leaf):
        if not (stays and isinstance(leaf, torch.Tensor)):
            return leaf
        return wrappers[id(leaf)] if id(leaf) in wrappers else Elsewhere(leaf)

    return tree_map(wrapped, result)


class OtherDevice(Cpu):
    name = "meta"

    def switch_on(self):
        """For the rest of this process."""
        _Mode().__enter__()
