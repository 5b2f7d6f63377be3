"""Parts of a model that are no objects of their own, presented as objects with slots."""

from abc import ABC, abstractmethod
from typing import Any

from torch import nn

Slots = dict[str, Any]
_HOOK_TABLES = (
    *("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_backward_pre_hooks", "_backward_hooks"),
    *("_forward_hooks", "_forward_hooks_with_kwargs", "_forward_hooks_always_called"),
)


class Part(ABC):
    @abstractmethod
    def read(self) -> Slots: ...

    @abstractmethod
    def write(self, slots: Slots) -> None: ...


class RequiresGrad(Part):
    """A model may freeze a layer in mid-run."""

    def __init__(self, model: nn.Module) -> None:
        self._named = {name: p for name, p in model.named_parameters() if p.requires_grad}

    def read(self) -> Slots:
        return {name: parameter.requires_grad for name, parameter in self._named.items()}

    def write(self, slots: Slots) -> None:
        for name, parameter in self._named.items():
            parameter.requires_grad_(slots[name])


class Hooks(Part):
    """A module's, which it may add or remove in mid-run. Two builds give the same hook different keys."""

    def __init__(self, module: nn.Module) -> None:
        self.tables: dict[str, dict[int, Any]] = {name: vars(module)[name] for name in _HOOK_TABLES}
        self._as_built = sorted(self._keys())
        self._ignored: set[int] = set()

    def ignore_added(self) -> None:
        self._ignored = self._keys() - set(self._as_built)

    def read(self) -> Slots:
        return {
            f"{name} {self._as_built.index(key) if key in self._as_built else -key - 1}": hook
            for name, table in self.tables.items()
            for key, hook in table.items()
            if key not in self._ignored
        }

    def write(self, slots: Slots) -> None:
        if list(self.read().items()) == list(slots.items()):
            return
        for table in self.tables.values():
            for key in table.keys() - self._ignored:
                del table[key]
        for slot, hook in slots.items():
            name, place = slot.split()
            self.tables[name][self._as_built[int(place)] if int(place) >= 0 else -int(place) - 1] = hook

    def _keys(self) -> set[int]:
        return {key for table in self.tables.values() for key in table}
