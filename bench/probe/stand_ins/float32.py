"""Makes a script compute in float32 wherever it asks for float16 or bfloat16.

Rounding to 16 bits hides any mistake of a few percent. A mistake in how the ranks share the work does not
depend on the type, so a launch in float32 shows it, under a bound that is a thousand times as sharp.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from bench.probe import parallelized
from bench.probe.private.cuda import ALLOW_PLAIN_ATTENTION
from bench.probe.private.tensors import REBUILD_TENSOR, plain_operations
from bench.system.patching import around, change_arguments, once_imported

_SHORT_TYPES = (torch.float16, torch.bfloat16)
# These give bytes that exist a type, as safetensors does when it loads. Only their result may be converted.
_READ_BYTES = (Tensor.view, torch.frombuffer, torch.from_file)
_DEEPSPEED_KEYS = ("fp16", "bf16", "bfloat16", "torch_autocast", "communication_data_type", "data_types")


class Float32(TorchFunctionMode):
    """Raises the type that an operation is asked for, and that of any short tensor which it returns."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function in (Tensor.half, Tensor.bfloat16):
            function = Tensor.float
        if function is Tensor.type:
            args = tuple(map(_raised_class, args))
        if function not in _READ_BYTES:
            args = tuple(map(_raised_type, args))
            kwargs = {name: _raised_type(value) for name, value in kwargs.items()}
        return _raised_tensor(function(*args, **kwargs))

    def install(self) -> None:
        """Change the settings through which torch and the frameworks choose a type out of a mode's sight."""
        change_arguments(torch.autocast, "__init__", enabled=lambda _: False)
        change_arguments(torch, "set_default_dtype", d=_raised_type)
        # A script may allow only flash attention or cuDNN's, which take no float32.
        around(*ALLOW_PLAIN_ATTENTION)(lambda original, _: original(True))
        around(*REBUILD_TENSOR)(_unpickle)
        around(DistributedDataParallel, "register_comm_hook")(_register_comm_hook)
        once_imported(parallelized.ENTRY, _on_parallelize)
        once_imported("torch.distributed.fsdp", _on_fsdp)
        once_imported("deepspeed.runtime.config", _on_deepspeed)
        once_imported("transformers.modeling_utils", _on_transformers)


def _raised_type(value: Any) -> Any:
    return torch.float32 if isinstance(value, torch.dtype) and value in _SHORT_TYPES else value


def _raised_class(value: Any) -> Any:
    """Raise a class such as `torch.cuda.HalfTensor`, or its name, to the name of its like in float32."""
    name = f"{value.__module__}.{value.__name__}" if isinstance(value, type) else value
    if isinstance(name, str) and name.endswith((".HalfTensor", ".BFloat16Tensor")):
        return f"{name.rpartition('.')[0]}.FloatTensor"
    return value


def _raised_tensor(value: Any) -> Any:
    return value.float() if type(value) is Tensor and value.dtype in _SHORT_TYPES else value


def _unpickle(original: Callable[..., Tensor], *arguments: Any) -> Any:
    """Rebuild a stored tensor in its own type before raising it, or its bytes would be misread."""
    with plain_operations():
        return _raised_tensor(original(*arguments))


def _register_comm_hook(original: Callable[..., None], ddp: Any, state: Any, hook: Any) -> None:
    """Leave out torch's hooks that compress to 16 bits, so that DDP averages as it does by default."""
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

    if hook not in (default_hooks.fp16_compress_hook, default_hooks.bf16_compress_hook):
        original(ddp, state, hook)


def _on_parallelize(entry: ModuleType) -> None:
    change_arguments(entry, "validated", given=lambda given: given | {"compression": "none"})


def _on_fsdp(fsdp: ModuleType) -> None:
    types = dict.fromkeys(["param_dtype", "reduce_dtype", "buffer_dtype", "output_dtype"], _raised_type)
    for policy in (fsdp.MixedPrecision, fsdp.MixedPrecisionPolicy):
        change_arguments(policy, "__init__", **types)


def _on_deepspeed(module: ModuleType) -> None:
    def without_types(config: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in config.items() if key not in _DEEPSPEED_KEYS}

    change_arguments(module.DeepSpeedConfig, "_initialize_params", param_dict=without_types)


def _on_transformers(modeling: ModuleType) -> None:
    """Give a model its default attention in the place of the flash-attn package, which takes no float32."""

    def without_flash(name: str | None) -> str | None:
        return None if name and "flash" in name else name

    chooser = "_check_and_adjust_attn_implementation"
    if hasattr(modeling.PreTrainedModel, chooser):  # Old releases choose elsewhere.
        change_arguments(modeling.PreTrainedModel, chooser, attn_implementation=without_flash)
