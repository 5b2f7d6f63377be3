"""Stopping whoever is about to read a weight, a gradient or an optimizer's state that is not ready.

Hooks on modules would miss a weight that is used outside its own layer's call, as a tied one is. So a weight
is guarded in two other ways. Its class becomes a subclass, of which torch tells every operation. And its
module's table of parameters tells when it is looked up, which covers a kernel that torch knows nothing of.
A few of torch's constructors tell nobody, so a weight can also be sealed, to make such a read an error.
A guard costs nothing once it is gone, and other tensors nothing at all.
"""

import sys
from collections import UserDict, defaultdict
from collections.abc import Callable, ItemsView, Iterable, Mapping, Sequence, ValuesView
from types import FrameType
from typing import Any, NamedTuple, Protocol, SupportsIndex, cast

from torch import Tensor, nn
from torch.optim import Optimizer

from bench.parallel.crossing.aside import is_aside
from bench.probe.private.compiler import uncompiled
from bench.probe.private.optimizers import treat_as_parameter
from bench.probe.private.references import parameter_table, set_parameter_table, who_lists, without_memory
from bench.probe.private.tensors import leaves, without_subclasses

_PROPERTIES = ("shape", "ndim", "dtype", "device", "layout", "is_cpu", "is_cuda", "is_leaf", "requires_grad")
_READ_NO_VALUE = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
    *(Tensor.size, Tensor.dim, Tensor.numel, Tensor.__len__, Tensor.is_floating_point),
    *(Tensor.requires_grad_, cast(Any, Tensor.requires_grad).__set__),
}
_GRADIENT = cast(Any, Tensor.grad)
_SEALED = (
    "This weight still awaits its update, and was read in a way that Lockstep cannot make wait, "
    "such as torch.tensor(weight). Read weight.detach() in its place, or pass cross_barrier=False."
)

Owners = Mapping[Tensor, Sequence[nn.Module]]  # the modules that have each parameter in their tables


class GradientKeeper(Protocol):
    """Answers for the `grad` of guarded parameters."""

    def get_gradient(self, parameter: Tensor, caller: FrameType) -> Tensor | None: ...

    def set_gradient(self, parameter: Tensor, gradient: Tensor | None) -> None: ...


class _WeightGuard(NamedTuple):
    before_use: Callable[[Tensor], object]
    owners: Sequence[nn.Module]


_on_weights: dict[Tensor, _WeightGuard] = {}
_on_gradients: dict[Tensor, GradientKeeper] = {}
_sealed: dict[Tensor, Tensor] = {}  # each weight's memory


def can_guard(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter


def owners_in(model: nn.Module) -> Owners:
    owners: dict[Tensor, list[nn.Module]] = {}
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            owners.setdefault(parameter, []).append(module)
    return owners


def guard(parameters: Iterable[Tensor], before_use: Callable[[Tensor], object], owners: Owners) -> None:
    """Have `before_use` called with each parameter before its first use, unless that is released first."""
    for parameter in parameters:
        _on_weights[parameter] = _WeightGuard(before_use, owners.get(parameter, ()))
        _set_class(parameter)
        for module in owners.get(parameter, ()):
            table = parameter_table(module)
            if type(table) is dict:  # TorchScript has a table of its own kind
                set_parameter_table(module, _GuardedTable(table))


def seal(parameters: Iterable[Tensor]) -> None:
    """Take these guarded weights' memory away until they are released or unsealed."""
    with without_subclasses():
        for parameter in parameters:
            if parameter not in _sealed:
                _sealed[parameter] = parameter.data
                parameter.data = without_memory(parameter, _SEALED)


def unseal(parameters: Iterable[Tensor]) -> None:
    with without_subclasses():
        for parameter in parameters:
            if parameter in _sealed:
                parameter.data = _sealed.pop(parameter)


def is_guarded(parameter: Tensor) -> bool:
    return parameter in _on_weights


def release(parameters: Iterable[Tensor]) -> None:
    """Take the guards off these weights, without setting them off."""
    for parameter in list(parameters):
        unseal([parameter])
        found = _on_weights.pop(parameter, None)
        _set_class(parameter)
        for module in found.owners if found else ():
            table = parameter_table(module)
            if isinstance(table, _GuardedTable) and not any(map(is_guarded, table.data.values())):
                set_parameter_table(module, table.data)


@uncompiled
def use(parameters: Iterable[Tensor]) -> None:
    """Set off the guards of these weights, as an operation on them would."""
    for parameter in list(parameters):
        found = _on_weights.get(parameter)
        if found:
            found.before_use(parameter)
        release([parameter])


def use_all(*_: object) -> None:
    """Set off every guard on a weight in this process."""
    use(_on_weights)


def guard_gradients(parameters: Iterable[Tensor], keeper: GradientKeeper) -> None:
    for parameter in parameters:
        _on_gradients[parameter] = keeper
        _set_class(parameter)


def release_gradients(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        if _on_gradients.pop(parameter, None):
            _set_class(parameter)


def gradient_of(parameter: Tensor) -> Tensor | None:
    """Return the `grad` that the parameter really has, past any guard."""
    with without_subclasses():
        return cast(Tensor | None, _GRADIENT.__get__(parameter))


def give_gradient(parameter: Tensor, gradient: Tensor | None) -> None:
    """Set the `grad` that the parameter really has, past any guard."""
    with without_subclasses():
        _GRADIENT.__set__(parameter, gradient)


def guard_state(optimizer: Optimizer, before_use: Callable[[], object]) -> None:
    """Have `before_use` called before the optimizer's state is next looked at. It must release the state."""
    optimizer.state = cast(Any, _GuardedState(optimizer.state, before_use))


def release_state(optimizer: Optimizer) -> None:
    optimizer.state = state_of(optimizer)


def state_of(optimizer: Optimizer) -> defaultdict[Tensor, Any]:
    """Return the state that the optimizer really has, past any guard. The loop may have replaced it."""
    return optimizer.state.real if isinstance(optimizer.state, _GuardedState) else optimizer.state


def _set_class(parameter: Tensor) -> None:
    if parameter in _on_weights:
        parameter.__class__ = _Guarded
    elif parameter in _on_gradients:
        parameter.__class__ = _WithGuardedGradient
    elif issubclass(type(parameter), _WithGuardedGradient):
        parameter.__class__ = nn.Parameter


class _WithGuardedGradient(nn.Parameter):
    """The class of a parameter for as long as only its gradient is guarded."""

    def _get(self) -> Tensor | None:
        keeper = None if is_aside() else _on_gradients.get(self)
        return keeper.get_gradient(self, sys._getframe(1)) if keeper else gradient_of(self)

    def _set(self, gradient: Tensor | None = None) -> None:
        keeper = None if is_aside() else _on_gradients.get(self)
        (keeper.set_gradient if keeper else give_gradient)(self, gradient)

    grad = _grad = cast(Any, property(_get, _set, _set))

    def detach(self) -> Tensor:
        detached = super().detach()
        # `nn.Parameter(p)` insists that a subclass keeps its type when it is detached.
        is_wrapping = sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        return detached.as_subclass(type(self)) if is_wrapping else detached

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        copy = cast(Any, super()).__deepcopy__(memo)
        _set_class(copy)
        return copy


class _Guarded(_WithGuardedGradient):
    """The class of a parameter for as long as its weight is guarded."""

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in _READ_NO_VALUE or is_aside():
            with without_subclasses():
                return function(*args, **kwargs or {})
        # A container that torch looks into, and pytree does not, may hold any of them.
        use([leaf for leaf in leaves((args, kwargs)) if type(leaf) is cls] or _on_weights)
        return function(*args, **kwargs or {})


treat_as_parameter(_WithGuardedGradient)
treat_as_parameter(_Guarded)


class _GuardedTable(UserDict[str, Any]):
    """Stands for a module's table of parameters. To look one up, or to list them, is to use them."""

    def __init__(self, table: dict[str, Any]) -> None:
        self.data = table

    def __getitem__(self, name: str) -> Any:
        parameter = self.data[name]
        if is_guarded(parameter) and not is_aside():
            use([parameter])
        return parameter

    def items(self) -> ItemsView[str, Any]:
        return self._listed(sys._getframe(1)).items()

    def values(self) -> ValuesView[Any]:
        return self._listed(sys._getframe(1)).values()

    def _listed(self, caller: FrameType) -> dict[str, Any]:
        """Return the table, with its weights up to date unless the caller is known to need no value."""
        lister = who_lists(caller)
        if lister and not lister.startswith("bench.") and not is_aside():
            use(filter(is_guarded, self.data.values()))
        return self.data

    def copy(self) -> Any:
        return self.data.copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return dict, (self.data,)


class _GuardedState(UserDict[Tensor, Any]):
    """Stands for an optimizer's state."""

    def __init__(self, real: defaultdict[Tensor, Any], before_use: Callable[[], object]) -> None:
        self.real = real
        self._before_use = before_use

    @property
    def data(self) -> Any:  # type: ignore[override]
        if not is_aside():
            self._before_use()
        return self.real

    def __getitem__(self, parameter: Tensor) -> Any:
        return self.data[parameter]  # which adds what is missing

    def get(self, parameter: Tensor, default: Any = None) -> Any:
        return self.data.get(parameter, default)

    def copy(self) -> Any:
        return self.data.copy()

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return self.data.__reduce_ex__(protocol)
