"""Finds a model's optimizers, which a script may make before its wrapper or after it."""

import weakref
from collections.abc import Callable, Container
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from bench.system.patching import around

_living: weakref.WeakKeyDictionary[Optimizer, None] = weakref.WeakKeyDictionary()  # in the order of making


def track() -> None:
    """Note each optimizer from now on. The frameworks' wrappers run no constructor, and so are left out."""

    @around(Optimizer, "__init__")
    def _(original: Callable[..., None], optimizer: Optimizer, /, *arguments: Any, **named: Any) -> None:
        original(optimizer, *arguments, **named)
        _living[optimizer] = None


def holding(parameters: Container[Tensor], known: Container[Optimizer] = ()) -> list[Optimizer]:
    """Return the optimizers that hold any of these parameters, other than those that are `known`."""
    return [
        optimizer
        for optimizer in list(_living)
        if optimizer not in known
        and any(parameter in parameters for group in optimizer.param_groups for parameter in group["params"])
    ]
