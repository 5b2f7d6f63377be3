"""A mend for DeepSpeed's reduce-scatter of GPU tensors over gloo, as when ranks share a GPU.

DeepSpeed 0.20 runs such a collective on CPU copies, and then copies every argument back, the input last.
ZeRO stage 3 makes the output a view of the input. So the rank's own gradient overwrites the reduced one.
"""

import importlib
from collections.abc import Callable
from functools import cache
from typing import Any

from torch import Tensor

from bench.system.patching import around


@cache
def mend_staged_reduce_scatter() -> None:
    """Give DeepSpeed a spare input to copy back to. Call it after DeepSpeed has been imported."""
    comm = importlib.import_module("deepspeed.comm.torch")  # the attribute of that name is torch itself
    if not hasattr(comm, "stage_on_cpu"):  # a release that makes no such copies
        return

    @around(comm.TorchBackend, "reduce_scatter_tensor")
    def _(
        original: Callable[..., Any],
        backend: object,
        output_tensor: Tensor,
        input_tensor: Tensor,
        op: Any = comm.ReduceOp.SUM,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        if comm._needs_cpu_staging(input_tensor, group):
            input_tensor = input_tensor.clone()
        return original(backend, output_tensor, input_tensor, op, group, async_op)
