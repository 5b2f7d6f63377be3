"""Finds a script's models, and names their modules alike in every process, however each has wrapped them."""

import itertools
import weakref
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from bench.system.patching import around

# By class, with the attribute that holds what is wrapped.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
}
SEPARATOR = ":"  # between a model's name and a path within it


@dataclass(frozen=True)
class Model:
    """A module that no other holds, apart from wrappers."""

    name: str
    outermost: nn.Module

    def modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Each with the prefix of its tensors' names. A wrapper has that of what it wraps."""
        return _walk(self.outermost, f"{self.name}{SEPARATOR}", set())


class Models:
    def __init__(self) -> None:
        self._serials = WeakIdKeyDictionary()  # every living module, in the order of their making
        self._models = WeakIdKeyDictionary()
        self._prefixes = WeakIdKeyDictionary()
        self._model_names = WeakIdKeyDictionary()  # by the module inside the wrappers
        self._last_built = -1

    def close(self) -> None:
        """The models are built. A later module that holds one, as a moving average may on rank 0 alone, does
        not become its owner."""
        self._last_built = max(self._serials.values(), default=-1)

    def track(self) -> None:
        serials = itertools.count()

        def remember(original: Any, module: nn.Module, *arguments: Any, **named: Any) -> None:
            original(module, *arguments, **named)
            self._serials[module] = next(serials)

        for constructor in ("__init__", "__setstate__"):
            around(nn.Module, constructor)(remember)

    def model_of(self, module: nn.Module) -> Model:
        if module not in self._models:
            if not holds_tensors(module):  # such as a loss, which some scripts make anew for each step
                return Model(_class_name(module), module)
            self._serials.setdefault(module, -1)
            self._scan()
        name, outermost = self._models[module]
        return Model(name, module if (living := outermost()) is None else living)

    def name_of(self, module: nn.Module) -> str:
        return str(self._prefixes.get(module, _class_name(module))).rstrip(f".{SEPARATOR}")

    def parameter_ids(self) -> set[int]:
        """Of all living modules."""
        held = (vars(module).get("_parameters", {}).values() for module in list(self._serials.keys()))
        return {id(parameter) for parameters in held for parameter in parameters}

    def _is_late(self, module: nn.Module) -> bool:
        return bool(self._serials.get(unwrapped(module), -1) > self._last_built)

    def _scan(self) -> None:
        living = sorted(self._serials.keys(), key=self._serials.__getitem__)
        held = {
            id(child)
            for module in living
            for child in _children(module).values()
            if is_wrapper(module) or self._is_late(module) <= self._is_late(child)
        }
        outermost = [module for module in living if id(module) not in held and holds_tensors(module)]
        cores = {id(core := unwrapped(module)): core for module in outermost}
        counts = Counter[str]()
        for core in sorted(cores.values(), key=lambda core: self._serials.get(core, -1)):
            counts[kind := _class_name(core)] += 1
            if core not in self._model_names:
                taken, numbers = set(self._model_names.values()), itertools.count(counts[kind])
                names = (kind if number == 1 else f"{kind}#{number}" for number in numbers)
                self._model_names[core] = next(name for name in names if name not in taken)
        # Where two share a module, the earlier or else the larger has it.
        for module in sorted(outermost, key=lambda module: (not self._is_late(module), _size(module))):
            model = Model(self._model_names[unwrapped(module)], module)
            for prefix, member in model.modules():
                self._models[member], self._prefixes[member] = (model.name, weakref.ref(module)), prefix


def is_wrapper(module: nn.Module) -> bool:
    """Under DDP, Lightning also reaches `training_step` through its module's `forward`."""
    is_redirected = hasattr(type(module), "training_step") and "forward" in vars(module)
    return is_redirected or _inner(module) is not None


def unwrapped(module: nn.Module) -> nn.Module:
    while (inner := _inner(module)) is not None:
        module = inner
    return module


def holds_tensors(module: nn.Module) -> bool:
    members = (vars(member) for _, member in _walk(module, "", set()))
    return any(member.get("_parameters") or member.get("_buffers") for member in members)


def _size(module: nn.Module) -> int:
    return sum(1 for _ in _walk(module, "", set()))


def _inner(module: nn.Module) -> nn.Module | None:
    attribute = next((_WRAPPERS[k.__name__] for k in type(module).__mro__ if k.__name__ in _WRAPPERS), None)
    return _children(module).get(attribute) if attribute else None


def _children(module: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in vars(module).get("_modules", {}).items() if child is not None}


def _walk(module: nn.Module, prefix: str, seen: set[int]) -> Iterator[tuple[str, nn.Module]]:
    if id(module) in seen:
        return
    seen.add(id(module))
    yield prefix, module
    if (inner := _inner(module)) is not None:
        yield from _walk(inner, prefix, seen)
        return
    for name, child in _children(module).items():
        yield from _walk(child, f"{prefix}{name}.", seen)


def _class_name(module: nn.Module) -> str:
    """`fully_shard` and `replicate` give a module a subclass of its own class."""
    kinds = (kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed."))
    return next(kinds).__name__
