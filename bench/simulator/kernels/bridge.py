"""Says which of the dispatcher's kernels bridge.cpp replaces, and how it treats each.

The list is read from the dispatcher itself, so an operation that a later torch adds is served by its CPU
kernel, or else refused by name.
"""

import ctypes
import enum
import re
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from typing import Any

import torch

from bench.probe.private import dispatcher
from bench.simulator import GAP
from bench.system.patching import around


class Treatment(enum.IntFlag):
    """What the bridge does beyond calling the CPU's kernel. bridge.cpp has the same numbers."""

    REFUSED = 1  # There is no such kernel.
    # It computes 16-bit tensors in float32, and rounds the results once. Any other operation does so only if
    # the CPU's kernel lacks the type.
    WIDENED = 2
    WIDENED_IF_ALIKE = 4  # The same, but a mixture of types goes to the CPU's kernel, which refuses it.
    FLOAT_STATISTICS = 8  # Only the first result is rounded.
    NEVER_WIDENED = 16  # A GPU lacks the 16-bit types too.
    MIXES_DEVICES = 32  # Arguments after the first, such as indices, may lie on the CPU.
    ELEMENT_BY_ELEMENT = 64  # Lists of tensors may span devices, and are then taken one tensor at a time.
    COPY = 128  # It joins any two devices, and within one is queued on the stream like a collective.


# By the operation's name, without its namespace and overload.
_TREATMENTS = {
    r"(add)?(mm|bmm|mv)_?|baddbmm_?|v?dot|_addmm_activation": Treatment.WIDENED_IF_ALIKE,
    r"(_?convolution|grid_sampler_[23]d)(_backward)?": Treatment.WIDENED_IF_ALIKE,
    r"embedding_dense_backward|nll_loss(2d)?_forward": Treatment.WIDENED_IF_ALIKE,
    r"native_(batch|layer)_norm(_backward)?|_native_batch_norm_legit|_fused_rms_norm": (
        Treatment.WIDENED | Treatment.FLOAT_STATISTICS
    ),
    r"_fused_(adamw?|sgd|adagrad)_": Treatment.WIDENED,
    r"_?linalg_.*|_?cholesky.*": Treatment.NEVER_WIDENED,
    r"index|_index_put_impl_|_ctc_loss(_backward)?|_nested_from_padded": Treatment.MIXES_DEVICES,
    r"_foreach_.*": Treatment.ELEMENT_BY_ELEMENT,
    r"copy_": Treatment.COPY,
}
_ANY_TREATED = re.compile("|".join(_TREATMENTS))

_LAYOUTS = ("", "Sparse", "SparseCsr", "NestedTensor")
# torch's own kernels for these launch nothing. Nor do those of views, which bridge.cpp knows by the schema.
_KEPT = {
    *("empty", "empty_strided", "empty_like", "_efficientzerotensor", "record_stream", "is_set_to"),
    *("_local_scalar_dense", "_fused_sdp_choice", "_use_miopen_ctc_loss", "is_pinned", "_pin_memory"),
    *("_nested_tensor_size", "_nested_tensor_strides", "_nested_tensor_storage_offsets"),
    "_nested_compute_contiguous_strides_offsets",
}
# With these layouts they move the parts of a tensor between devices, by dense operations.
_KEPT_UNLESS_DENSE = {"copy_", "copy_sparse_to_sparse_", "_to_copy"}
# These have no kernel for CUDA alone. Either they launch one from code that all devices share, or
# attention.py calls them.
_ALSO_BRIDGED = (
    *("copy_", "convolution", "_convolution"),
    *("_scaled_dot_product_flash_attention_for_cpu", "_scaled_dot_product_flash_attention_for_cpu_backward"),
)


class KernelBridge:
    """The compiled bridge, loaded into this process."""

    def __init__(self, library: Path) -> None:
        self._library = ctypes.PyDLL(str(library))
        self._library.lockstep_start_bridge(GAP.encode())
        self._known = set(dispatcher.operations_with_kernel("CUDA"))

    def take_over_aten(self) -> None:
        """Replace aten's CUDA kernels. torch's other namespaces, such as c10d, only communicate."""
        for layout in _LAYOUTS:
            kept = _KEPT | _KEPT_UNLESS_DENSE if layout else _KEPT
            on_cpu = set(dispatcher.operations_with_kernel(f"{layout}CPU"))
            for name in dispatcher.operations_with_kernel(f"{layout}CUDA"):
                if name.startswith("aten::") and _base(name) not in kept:
                    self._replace(name, layout, name in on_cpu or dispatcher.can_run(name, f"{layout}CPU"))
        for name in _ALSO_BRIDGED:
            self._replace(f"aten::{name}", "", has_twin=True)

    def follow_libraries(self) -> None:
        """Replace the kernels of each compiled library that is loaded from now on, as torchvision's is."""

        @around(torch.ops, "load_library")
        def _(original: Callable[..., None], *arguments: Any, **named: Any) -> None:
            original(*arguments, **named)
            self._take_over_new()

        @around(ExtensionFileLoader, "create_module")
        def _(original: Callable[..., Any], *arguments: Any) -> Any:
            before = self._library.lockstep_operators_defined()
            module = original(*arguments)
            if self._library.lockstep_operators_defined() != before:
                self._take_over_new()
            return module

    def _take_over_new(self) -> None:
        for name in set(dispatcher.operations_with_kernel("CUDA")) - self._known:
            self._known.add(name)
            # A kernel in Python computes by other operations or by Triton, and those are served.
            if not name.startswith("aten::") and not dispatcher.is_written_in_python(name, "CUDA"):
                self._replace(name, "", dispatcher.can_run(name, "CPU"))

    def _replace(self, name: str, layout: str, has_twin: bool) -> None:
        treatment = _treatment(_base(name)) if has_twin else Treatment.REFUSED
        operator, _, overload = name.partition(".")
        key = f"{layout}CUDA"
        self._library.lockstep_bridge(operator.encode(), overload.encode(), key.encode(), int(treatment))


def _base(name: str) -> str:
    return name.partition("::")[2].partition(".")[0]


def _treatment(base: str) -> int:
    if _ANY_TREATED.fullmatch(base):
        return next(treatment for pattern, treatment in _TREATMENTS.items() if re.fullmatch(pattern, base))
    return 0
