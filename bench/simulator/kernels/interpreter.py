"""Runs Triton's kernels on the simulated GPUs, by Triton's own interpreter.

`TRITON_INTERPRET` switches that on. It is made to work on the GPU's memory in place, and is taught bfloat16:
it holds those numbers as integers, and would multiply them as such. Here they are held as float32 instead,
and converted where their bits matter. Whatever else it cannot do is a gap of the simulator's.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import numpy as np
import torch

from bench.simulator import GAP, replaced
from bench.system.patching import around, once_imported

Method = Callable[..., Any]

_DEVICE_BIT = 1 << 55  # A device pointer is a host address with this bit set.
# The functions of CUDA's library that kernels commonly call. The interpreter has none.
_LIBDEVICE: dict[str, Method] = {
    **{name: getattr(np, name) for name in ("exp", "exp2", "expm1", "log", "log2", "log1p", "sqrt", "tanh")},
    "rsqrt": lambda values: 1 / np.sqrt(values),
}


def install() -> None:
    once_imported("triton.runtime.interpreter", _on_interpreter)
    once_imported("triton.runtime.autotuner", _on_autotuner)
    once_imported("triton.backends.nvidia.driver", _on_driver)


def _on_autotuner(module: ModuleType) -> None:
    """Let all configurations tie without being run, so that the first is taken."""
    around(module.Autotuner, "_bench")(lambda *_, **__: [0.0] * 3)


def _on_driver(module: Any) -> None:
    module.CudaUtils = DeviceFacts  # The real one is compiled on first use, against a real driver.


class DeviceFacts:
    """Answers what libraries ask Triton's driver in order to size their kernels."""

    def get_device_properties(self, index: int) -> dict[str, int]:
        device: Any = torch.cuda.get_device_properties(index)
        return {
            "max_shared_mem": device.shared_memory_per_block_optin,
            "max_num_regs": device.regs_per_multiprocessor,
            "multiprocessor_count": device.multi_processor_count,
            "warpSize": device.warp_size,
        }


def _on_interpreter(module: ModuleType) -> None:
    _run_in_place(module)
    _teach_bfloat16(module)
    for library in ("triton.language.extra.libdevice", "triton.language.extra.cuda.libdevice"):
        for name, function in _LIBDEVICE.items():
            setattr(import_module(library), name, partial(_elementwise, module, function))


def _elementwise(module: ModuleType, function: Method, tensor: Any) -> Any:
    return module.tl.tensor(module.interpreter_builder.unary_op(tensor.handle, function), tensor.type)


def _run_in_place(module: ModuleType) -> None:
    """Follow device pointers. Copies on the host would miss what a table of pointers points at."""
    around(module.GridExecutor, "_init_args_hst")(lambda _, __, args, kwargs: (args, kwargs))
    around(module.GridExecutor, "_restore_args_dev")(lambda *_: None)

    def on_host(argument: Any) -> Any:
        if isinstance(argument, module.TensorHandle) and argument.dtype.is_ptr():
            return module.TensorHandle(argument.data & ~np.uint64(_DEVICE_BIT), argument.dtype)
        return argument

    def access(original: Method, *arguments: Any, **named: Any) -> Any:
        return original(*map(on_host, arguments), **named)

    for kind in ("masked_load", "masked_store", "atomic_cas", "atomic_rmw"):
        around(module.InterpreterBuilder, f"create_{kind}")(access)

    @around(module.GridExecutor, "__call__")
    def _(original: Method, executor: Any, *args: Any, **kwargs: Any) -> Any:
        replaced.add("Triton's kernels ran in its interpreter.")
        torch.cuda.current_stream().synchronize()
        try:
            with np.errstate(all="ignore"):  # as on a GPU, where masked lanes divide by zero unnoticed
                return original(executor, *args, **kwargs)
        except module.InterpreterError as error:
            name = executor.fn.__name__
            raise NotImplementedError(f"{GAP} the Triton kernel {name}, which failed with {error}") from error


def _bits(values: np.ndarray) -> np.ndarray:
    """Round float32 to the nearest bfloat16, with ties to even, and return its 16 bits."""
    whole = values.astype(np.float32).view(np.uint32)
    rounded = (whole + 0x7FFF + (whole >> 16 & 1)) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def _numbers(bits: np.ndarray) -> np.ndarray:
    return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)


def _teach_bfloat16(module: ModuleType) -> None:
    tl, handle, builder = module.tl, module.TensorHandle, module.InterpreterBuilder

    def is_short(dtype: Any) -> bool:
        return bool(dtype.scalar.is_bf16())

    def as_bits(value: Any) -> Any:
        return None if value is None else handle(_bits(value.data), tl.uint16)

    def to_bits(pointers: Any) -> Any:
        return handle(pointers.data, tl.pointer_type(tl.uint16))

    def rounded(values: Any) -> Any:
        return handle(_numbers(_bits(values)), tl.bfloat16)

    builder.get_bf16 = lambda _, number: rounded(np.array([number]))

    def held_as(dtype: Any) -> Any:
        return tl.float32 if is_short(dtype) else dtype

    around(module, "_get_np_dtype")(lambda original, dtype: original(held_as(dtype)))
    if hasattr(module, "_validate_np_data_size"):  # Older releases do not validate.
        around(module, "_validate_np_data_size")(lambda original, data, dtype: original(data, held_as(dtype)))

    @around(builder, "create_masked_load")
    def _(original: Method, self: Any, pointers: Any, mask: Any, other: Any, *rest: Any) -> Any:
        if not is_short(pointers.get_element_ty()):
            return original(self, pointers, mask, other, *rest)
        return handle(
            _numbers(original(self, to_bits(pointers), mask, as_bits(other), *rest).data), tl.bfloat16
        )

    @around(builder, "create_masked_store")
    def _(original: Method, self: Any, pointers: Any, value: Any, *rest: Any) -> Any:
        if is_short(pointers.get_element_ty()):
            pointers, value = to_bits(pointers), as_bits(value)
        return original(self, pointers, value, *rest)

    def convert(original: Method, self: Any, value: Any, dtype: Any, *rest: Any) -> Any:
        if is_short(value.dtype):
            value = handle(value.data, tl.float32)
        if is_short(dtype):
            return rounded(
                value.data if value.dtype.is_fp32() else original(self, value, tl.float32, *rest).data
            )
        return original(self, value, dtype, *rest)

    around(builder, "cast_impl")(convert)
    around(builder, "create_fp_to_fp")(convert)

    @around(builder, "create_bitcast")
    def _(original: Method, self: Any, value: Any, dtype: Any) -> Any:
        value = as_bits(value) if is_short(value.dtype) else value
        return handle(_numbers(value.data), tl.bfloat16) if is_short(dtype) else original(self, value, dtype)

    @around(builder, "create_fabs")
    def _(original: Method, self: Any, value: Any) -> Any:
        return self.unary_op(value, np.abs) if is_short(value.dtype) else original(self, value)

    def atomic(original: Method, *arguments: Any) -> Any:
        if any(isinstance(each, handle) and is_short(each.dtype) for each in arguments):
            raise NotImplementedError("an atomic operation on bfloat16")
        return original(*arguments)

    around(builder, "create_atomic_cas")(atomic)
    around(builder, "create_atomic_rmw")(atomic)
