"""The Python objects in which a model can keep state, and how each kind is read and written.

`walk` follows attributes, containers, closures, hooks and the globals that the user's functions name. It
gives each object a path, such as `model.2.history[0]`. `read` turns an object into slots, and `write` puts
slots back into that very object, so that all that refers to it stays valid. Checkpoints store paths and the
names of slots, so neither may change.

Of a library's objects only containers, arrays and generators count. A logger or a file is no state.
"""

import array
import functools
import queue
import random
import sys
import threading
import types
from collections import deque
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bench.probe.private import modules
from bench.probe.private.autograd import hook_tables
from bench.probe.private.distributed import communication_hooks
from bench.system.tensors import assign, named_trainable

Slots = dict[str, Any]
SCALARS = (type(None), bool, int, float, complex, str, bytes)
# This names the one slot of an object that has no attributes, such as a list or a tensor.
CONTENT = ""

_CONTAINERS = (dict, list, set, deque)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CODE = (type, types.FunctionType, types.ModuleType)
_OF_EVERY_MODULE = frozenset(vars(nn.Module())) - {"training"}
_NO_STATE = _OF_EVERY_MODULE | set(modules.RECURRENT_CACHES)
# Of the standard library's objects, these keep state that cannot be read or written here.
_SEALED = (
    types.GeneratorType,
    functools._lru_cache_wrapper,
    threading.Thread,
    queue.Queue,
    bytearray,
    array.array,
)
# These are no state, since they are seeded for each micro-batch.
_GLOBAL_GENERATORS = (torch.default_generator, np.random.mtrand._rand, random._inst)


class RequiresGrad:
    """Presents as slots which parameters still train, since a model may freeze a layer in mid-run."""

    def __init__(self, model: nn.Module) -> None:
        self._named = named_trainable(model)

    def read(self) -> Slots:
        return {name: parameter.requires_grad for name, parameter in self._named.items()}

    def write(self, slots: Slots) -> None:
        for name, parameter in self._named.items():
            parameter.requires_grad_(slots[name])


class ModuleHooks:
    """Presents a module's hooks as slots, since it may add or remove one in mid-run.

    Two builds give the same hook different keys. So a slot's name has a hook's place among those that the
    module was built with, or for a later hook its key, made negative.
    """

    def __init__(self, module: nn.Module) -> None:
        self.tables: dict[str, dict[int, Any]] = {name: vars(module)[name] for name in modules.HOOK_TABLES}
        self._as_built = sorted(self._keys())
        self._ignored: set[int] = set()

    def ignore_added(self) -> None:
        """Leave alone the hooks that were added since the module was built."""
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
            key = self._as_built[int(place)] if int(place) >= 0 else -int(place) - 1
            self.tables[name][key] = hook

    def _keys(self) -> set[int]:
        return {key for table in self.tables.values() for key in table}


_LEAVES = (np.ndarray, RequiresGrad, *_GENERATORS)  # These have state, but refer to no object that has any.


def walk(roots: Mapping[str, object], packages: Set[str], skipped: Collection[object] = ()) -> dict[str, Any]:
    """Return each object under the first path that reaches it. Two builds of a model give the same paths."""
    found: dict[str, Any] = {}
    seen = {id(value): value for value in skipped}  # Holding the objects keeps their ids apart.
    waiting = deque(roots.items())
    # The attributes of containers come last, since stored checkpoints have the paths of a walk without them.
    last: deque[tuple[str, Any]] = deque()
    while waiting or last:
        path, value = (waiting or last).popleft()
        if isinstance(value, (*SCALARS, np.generic)) or id(value) in seen or _is_copied_whole(value):
            continue
        seen[id(value)] = value
        if not isinstance(value, tuple):
            found[path] = value
        waiting.extend((path + step, child) for step, child in _children(value, packages))
        if isinstance(value, _CONTAINERS) and _is_the_models(type(value).__module__, packages):
            last.extend((path + step, child) for step, child in _members(value, "__dict__", "__class__"))
    return found


def has_state(value: Any, packages: Set[str]) -> bool:
    """Return whether this is an object whose state is followed. `packages` count as the user's own code."""
    if isinstance(value, _GENERATORS):
        return not isinstance(value, random.SystemRandom) and all(value is not g for g in _GLOBAL_GENERATORS)
    if isinstance(value, np.ndarray):
        return value.flags.writeable and not isinstance(value, np.memmap)
    if isinstance(value, types.FunctionType | type):
        return not _is_installed(value.__module__)
    if isinstance(value, types.ModuleType):  # A lazy one is an instance of a class of its package.
        return False
    if isinstance(value, Tensor):
        return not value.is_meta
    if isinstance(value, RequiresGrad | ModuleHooks | nn.Module | types.CellType | types.SimpleNamespace):
        return True
    module = type(value).__module__
    if isinstance(value, _CONTAINERS) and module in ("builtins", "collections"):
        return True
    return _is_the_models(module, packages)


def is_opaque(value: Any, packages: Set[str]) -> bool:
    """Return whether it may keep state that `read` does not see, as another library's object may."""
    if isinstance(value, _SEALED):
        return True
    package = type(value).__module__.partition(".")[0]
    is_known = package in (*sys.stdlib_module_names, "bench", "torch", "numpy") or isinstance(value, _CODE)
    return not (is_known or has_state(value, packages))


def read(value: Any) -> Slots:
    """Return an object's slots. They are no copies, but hold the very objects that `value` refers to."""
    match value:
        case RequiresGrad() | ModuleHooks():
            return value.read()
        case Tensor():
            return {CONTENT: value.detach()}
        case np.ndarray():
            return {CONTENT: value.view()}
        case torch.Generator() | np.random.RandomState():
            return {CONTENT: value.get_state()}
        case np.random.Generator():
            return {CONTENT: value.bit_generator.state}
        case random.Random():
            return {CONTENT: value.getstate()}
        case dict():
            return {CONTENT: dict(value.items())}  # A subclass's __getitem__ may compute.
        case list() | set() | deque():
            return {CONTENT: list(value)}
        case types.CellType():
            with suppress(ValueError):  # The cell is empty.
                return {CONTENT: value.cell_contents}
            return {}
        case types.FunctionType():
            return {name: item for name, item in _globals(value).items() if not isinstance(item, _CODE)}
        case type():
            members = vars(value).items()
            return {key: item for key, item in members if key[:2] != "__" and not hasattr(item, "__get__")}
        case nn.parallel.DistributedDataParallel():  # A resume's warm-up lays its buckets out again.
            return {"_comm_hooks": communication_hooks(value)}
        case torch.jit.ScriptModule():
            return {key: getattr(value, key) for key in modules.scripted_attributes(value) - _OF_EVERY_MODULE}
    declared = {key: getattr(value, key) for key in _declared(value) if hasattr(value, key)}
    return declared | {k: item for k, item in getattr(value, "__dict__", {}).items() if k not in _NO_STATE}


def write(value: Any, slots: Slots) -> None:
    """Give an object the slots that `read` once returned for it, or for its like in another build."""
    match value:
        case RequiresGrad() | ModuleHooks():
            value.write(slots)
        case Tensor():
            assign(value, slots[CONTENT])
        case np.ndarray():
            value[...] = slots[CONTENT]
        case torch.Generator() | np.random.RandomState():
            value.set_state(slots[CONTENT])
        case np.random.Generator():
            value.bit_generator.state = slots[CONTENT]
        case random.Random():
            value.setstate(slots[CONTENT])
        case dict() if _ids(value) == _ids(slots[CONTENT]):  # Some dicts refuse to be written to.
            pass
        case dict() | set():
            value.clear()
            value.update(slots[CONTENT])
        case list() | deque():
            value.clear()
            value.extend(slots[CONTENT])
        case types.CellType():
            if slots:
                value.cell_contents = slots[CONTENT]
        case types.FunctionType():
            for name, item in slots.items():
                module, _, key = name.rpartition(".")
                (vars(value.__globals__[module]) if module else value.__globals__)[key] = item
        case type() | torch.jit.ScriptModule():
            for key, item in slots.items():
                if getattr(value, key, None) is not item:
                    setattr(value, key, item)
        case _:
            for key in read(value).keys() - slots.keys():
                object.__delattr__(value, key)
            for key, item in slots.items():
                if key in _declared(value):
                    object.__setattr__(value, key, item)
                else:
                    vars(value)[key] = item


def _children(value: Any, packages: Set[str]) -> Iterator[tuple[str, Any]]:
    """Yield what an object refers to, each with the step that it adds to a path."""
    match value:
        case ModuleHooks():
            yield from _named(value.read() | value.tables)
        case Tensor():
            hooks = [hook for table in hook_tables(value) for hook in table.values()]
            yield from _numbered(".__hooks__", hooks)
        case dict():
            for place, (key, item) in enumerate(value.items()):
                if not isinstance(item, type):  # A registry of classes would lead into all of its package.
                    yield f"[{key!r}]" if isinstance(key, SCALARS) else f"[#{place}]", item
        case list() | tuple() | deque() | set():
            yield from _numbered("", value)
        case functools.partial():
            yield from _members(value, "func", "args", "keywords")
        case types.MethodType() | types.BuiltinMethodType() | staticmethod() | classmethod():
            yield from _members(value, "__self__", "__func__")
        case property():
            yield from _members(value, "fget")
        case types.FunctionType():
            yield from _members(value, "__wrapped__")
            if _is_the_models(value.__module__, packages):
                yield from _named(dict(zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)))
                yield from _members(value, "__defaults__", "__kwdefaults__")
                if vars(value) or has_state(value, packages):  # The user's may get attributes in mid-run.
                    yield ".__dict__", vars(value)
            if has_state(value, packages):
                yield from _named(_globals(value))
        case types.CellType():
            yield ".value", read(value).get(CONTENT)
        case type():
            if has_state(value, packages):
                yield from _numbered(".__bases__", value.__bases__)
                # Of the special methods, only __call__ may run in a pass.
                yield from _named({k: v for k, v in vars(value).items() if k[:2] != "__" or k == "__call__"})
        case _ if has_state(value, packages) and not isinstance(value, _LEAVES):
            yield from _named(dict(sorted(read(value).items())))
            yield ".__class__", type(value)
            if isinstance(value, nn.Module):
                yield from ((".__hooks__", ModuleHooks(value)), ("._modules", modules.child_table(value)))
                yield from _named(dict(value.named_parameters(recurse=False)))
                yield "._buffers", modules.buffer_table(value)


def _ids(mapping: Mapping[Any, Any]) -> list[tuple[int, int]]:
    return [(id(key), id(item)) for key, item in mapping.items()]


def _numbered(step: str, items: Any) -> Iterator[tuple[str, Any]]:
    return ((f"{step}[{place}]", item) for place, item in enumerate(items))


def _named(items: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((f".{name}", item) for name, item in items.items())


def _members(value: object, *names: str) -> Iterator[tuple[str, Any]]:
    return _named({name: getattr(value, name) for name in names if hasattr(value, name)})


def _globals(function: types.FunctionType) -> Slots:
    """Return the globals that a function names, also as attributes of another of the user's modules."""
    names = _names(function.__code__)
    found = {name: function.__globals__[name] for name in names if name in function.__globals__}
    for name, module in list(found.items()):
        if isinstance(module, types.ModuleType) and not _is_installed(module.__name__):
            found |= {f"{name}.{key}": vars(module)[key] for key in names if key in vars(module)}
    return found


@functools.cache
def _names(code: types.CodeType) -> list[str]:
    """Return the names that some code uses, with those of the functions nested in it."""
    inner = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return sorted({name for name in code.co_names if name[:2] != "__"}.union(*map(_names, inner)))


def _declared(value: object) -> list[str]:
    """Return the names in an object's `__slots__`, with those that it inherits."""
    bases = (vars(base) for base in type(value).__mro__)
    members = (item for base in bases if "__slots__" in base for item in base.items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _is_copied_whole(value: object) -> bool:
    """Return whether it is an iterator such as `itertools.count()`, which can be copied but not written."""
    is_standard = type(value).__module__ in ("builtins", "itertools")
    return is_standard and isinstance(value, Iterator) and not isinstance(value, types.GeneratorType)


def _is_the_models(module: str | None, packages: Set[str]) -> bool:
    """Return whether a module is the user's own, or belongs to one of these installed packages."""
    return not _is_installed(module) or any(f"{module}.".startswith(f"{name}.") for name in packages)


@functools.cache
def _is_installed(module: str | None) -> bool:
    """Return whether a module belongs to a library, and not to the user's own code."""
    package = str(module).partition(".")[0]
    if package == "__main__":
        return False
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_from_pip = "/site-packages/" in path or "/dist-packages/" in path
    return is_from_pip or package in (*sys.stdlib_module_names, "bench")
