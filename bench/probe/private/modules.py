"""What an `nn.Module` holds, and the hooks that torch runs for all modules."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

# By the name of a wrapper's class, the child that it wraps.
WRAPPED_CHILDREN = {
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
}
# The attributes in which a module keeps its own hooks.
HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_backward_pre_hooks", "_backward_hooks"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)
# A recurrent layer makes these attributes anew from whichever parameters it has.
RECURRENT_CACHES = ("_flat_weights", "_flat_weight_refs")
# `torch.nn.functional` looks up its dropout kernels on this module.
KERNELS = torch._VF
# A module that is half built or traced lacks its tables. A blank one's stand in, so that a rename raises.
_BLANK = vars(nn.Module())
# torch numbers the hooks that it registers from 0.
_ASKING_KEY, _KEY = -2, -1


def own_parameters(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own parameters, without running any method that a wrapper overrides."""
    return _table(module, "_parameters")


def own_buffers(module: nn.Module) -> dict[str, Tensor]:
    """Return the module's own buffers, likewise."""
    return _table(module, "_buffers")


def children(module: nn.Module) -> dict[str, nn.Module]:
    """Return the module's children, likewise."""
    return _table(module, "_modules")


def _table(module: nn.Module, name: str) -> dict[str, Any]:
    table: Mapping[str, Any] = vars(module).get(name, _BLANK[name])
    return {key: value for key, value in table.items() if value is not None}


def buffer_table(module: nn.Module) -> dict[str, Tensor | None]:
    """Return the very table of the module's own buffers, which may be written and may hold None."""
    return module._buffers


def child_table(module: nn.Module) -> dict[str, nn.Module | None]:
    """Return the very table of the module's children."""
    return module._modules


def own_parameter(module: nn.Module, name: str) -> Tensor | None:
    return module._parameters.get(name)


def scripted_attributes(module: Any) -> set[str]:
    """Return the names of a TorchScript module's attributes, other than its parameters and buffers."""
    return set(module._concrete_type.get_attributes()) - {*module._parameters.keys(), *module._buffers.keys()}


def is_persistent(module: nn.Module, buffer: str) -> bool:
    """Return whether one of the module's own buffers is in its `state_dict`."""
    return buffer not in module._non_persistent_buffers_set


def is_norm(module: nn.Module) -> bool:
    """Return whether the module is a batch or instance norm, whose buffers are running statistics."""
    return isinstance(module, _NormBase)


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm)


def set_call_hooks(before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Set one pair of forward hooks for all modules. They run before a module's own hooks of their kind.

    `before(module, args, kwargs)` may return other `(args, kwargs)`. `after` gets `(module, args, kwargs,
    output)`, or `(module, args, None)` if the call raised. The public functions would not do: they pass no
    keywords to a global pre-hook, and take a new key each time.
    """

    def ask_for_keywords(module: nn.Module, _: Any) -> None:
        # torch looks in the module's own table to see whether the next hook wants them.
        module._forward_pre_hooks_with_kwargs[_KEY] = True

    def with_keywords(module: nn.Module, args: Any, kwargs: Any = None) -> Any:
        module._forward_pre_hooks_with_kwargs.pop(_KEY, None)
        replaced = before(module, args, kwargs or {})
        return None if kwargs is None else replaced  # another thread's call may have taken the mark away

    torch_module._global_forward_pre_hooks.update({_ASKING_KEY: ask_for_keywords, _KEY: with_keywords})
    torch_module._global_forward_hooks[_KEY] = after
    torch_module._global_forward_hooks_with_kwargs[_KEY] = True
    torch_module._global_forward_hooks_always_called[_KEY] = True


def remove_call_hooks() -> None:
    """Undo `set_call_hooks`, if it is in force."""
    torch_module._global_forward_pre_hooks.pop(_ASKING_KEY, None)
    torch_module._global_forward_pre_hooks.pop(_KEY, None)
    torch_module._global_forward_hooks.pop(_KEY, None)
    torch_module._global_forward_hooks_with_kwargs.pop(_KEY, None)
    torch_module._global_forward_hooks_always_called.pop(_KEY, None)
