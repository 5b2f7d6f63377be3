"""Stopping a forward pass just before it uses a parameter.

Hooks on modules would miss a weight that is used outside its own layer's call, as a tied one is, or the
output projection of torch's attention. So a guarded parameter is of a subclass, of which torch tells every
operation. It costs nothing once the guard is gone, and other tensors nothing at all.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from bench.probe.private.tensors import leaves, without_subclasses

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "requires_grad", "grad")
_READ_NO_VALUE = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
}
_guards: dict[Tensor, Callable[[], object]] = {}  # by parameter, what to call before its first use


class _Guarded(nn.Parameter):
    """The class of a parameter for as long as it is guarded."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READ_NO_VALUE:
            with without_subclasses():
                return function(*args, **kwargs or {})
        # A container that torch looks into, and pytree does not, may hold any of them.
        use([leaf for leaf in leaves((args, kwargs)) if type(leaf) is cls] or list(_guards))
        return function(*args, **kwargs or {})


def can_guard(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter


def guard(parameters: Iterable[Tensor], before_use: Callable[[], object]) -> None:
    """Have `before_use` called before each parameter's first use, unless that is released first."""
    for parameter in parameters:
        _guards[parameter] = before_use
        parameter.__class__ = _Guarded


def release(parameters: Iterable[Tensor]) -> list[Callable[[], object]]:
    """Take the guards off these parameters, and return what those would have called."""
    guarded: list[Tensor] = [parameter for parameter in parameters if type(parameter) is _Guarded]
    for parameter in guarded:
        parameter.__class__ = nn.Parameter
    return [_guards.pop(parameter) for parameter in guarded if parameter in _guards]


def use(parameters: Iterable[Tensor]) -> None:
    """Set off the guards of these parameters, as an operation on them would."""
    for before_use in release(parameters):
        before_use()
