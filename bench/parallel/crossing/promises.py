"""What torch's clipping and `zero_grad` are handed in place of a gradient, so that they need not wait for it.

They only take its norm, scale it and clear it. A promise answers the first from norms.py, and puts the rest
off until the gradient has arrived. Any other operation gets the real gradient. The user's own code never
sees a promise, since it might hand that to a kernel that torch knows nothing of.
"""

from collections.abc import Callable
from typing import Any, Protocol, Self

import torch
from torch import Tensor

from bench.probe.private.references import ON_EACH
from bench.probe.private.tensors import map_leaves, without_subclasses

_ALIKE_IN_BOTH = {
    *(getattr(Tensor, name).__get__ for name in ("dtype", "device", "grad_fn", "is_sparse")),
    Tensor.requires_grad_,
}


class Promiser(Protocol):
    """Knows the gradients that promises stand for."""

    def norm_of(self, parameter: Tensor) -> Tensor: ...

    def change_gradient(self, parameter: Tensor, change: Callable[[Tensor], object]) -> None: ...

    def real_gradient(self, parameter: Tensor) -> Tensor | None: ...


class Promise(Tensor):
    """An empty tensor that has the type and the device of one parameter's gradient."""

    parameter: Tensor
    promiser: Promiser

    @classmethod
    def of(cls, parameter: Tensor, promiser: Promiser) -> Self:
        promise = torch.empty(0, dtype=parameter.dtype, device=parameter.device).as_subclass(cls)
        promise.parameter = parameter
        promise.promiser = promiser
        return promise

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _ALIKE_IN_BOTH:
            with without_subclasses():
                return function(*args, **kwargs or {})
        if function in ON_EACH:
            return [ON_EACH[function](tensor, *args[1:]) for tensor in args[0]]
        promise, *others = args
        if isinstance(promise, cls) and not kwargs:
            if function is torch.linalg.vector_norm and others == [2]:
                return promise.promiser.norm_of(promise.parameter)
            if function in (Tensor.mul_, Tensor.zero_):
                promise.promiser.change_gradient(promise.parameter, lambda real: function(real, *others))
                return promise
        return function(*map_leaves(_kept, args), **map_leaves(_kept, kwargs or {}))


def _kept(value: Any) -> Any:
    return value.promiser.real_gradient(value.parameter) if isinstance(value, Promise) else value
