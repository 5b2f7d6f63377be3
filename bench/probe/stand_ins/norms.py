"""Makes the CPU's norm of a long tensor as accurate as a GPU's.

The CPU adds the squares one after another in float32, and so is 0.02% short on four million elements, and
0.4% on fifty million. A shard's norm errs by less. So a sharded model that is clipped would seem to get
another gradient than one process does.
"""

import warnings
from typing import Any

import torch
from torch import Tensor

_LONG = 2**12
_libraries: list[torch.library.Library] = []  # a kernel lasts only as long as its library


def install() -> None:
    """Replace the kernel behind `Tensor.norm` and torch's clipping, which simulated GPUs use as well."""
    original = torch.library.get_kernel("aten::linalg_vector_norm", "CPU")

    def norm(keys: Any, values: Tensor, *rest: Any, dtype: torch.dtype | None = None) -> Any:
        is_whole = len(rest) < 2 or not rest[1] or len(rest[1]) == values.dim()
        if not (is_whole and values.is_floating_point() and values.numel() >= _LONG):
            return original.call_boxed(keys, values, *rest, dtype=dtype)
        return original.call_boxed(keys, values, *rest, dtype=torch.float64).to(dtype or values.dtype)

    _libraries.append(torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # that a kernel is being replaced
        _libraries[-1].impl("linalg_vector_norm", norm, "CPU", with_keyset=True)
