"""All that a model and its loss remember outside parameters and buffers.

That may be a count of calls, a cached tensor, a generator, a hook's closure or a global. No backend sends
it, so each rank has its own.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import CellType, FunctionType
from typing import Any

import xxhash
from torch import Tensor, nn

from bench.harness.state import graph
from bench.harness.state.encoding import decode, encode
from bench.harness.state.parts import Hooks, RequiresGrad, Slots
from bench.system.tensors import deep_copy, is_dense
from bench.system.tensors.buffers import named_buffers

# By an object's path and the slot in it: the encoded value, or that it is gone or cannot be encoded.
Changes = dict[str, dict[str, Any]]
_GONE, _LOST = ["gone"], ["lost"]


@dataclass(frozen=True)
class Snapshot:
    source: "Attributes"
    slots: dict[str, Slots]


class Attributes:
    """Make it while the model is as it was built, before any of our hooks is on it."""

    def __init__(
        self,
        model: nn.Module,
        loss: object = None,
        *,
        of_model: bool = True,
        others: Mapping[str, object] | None = None,
        packages: Set[str] | None = None,
        saved_elsewhere: Mapping[str, object] | None = None,
    ) -> None:
        """Without `of_model` only the loss counts: the model is known to keep nothing.

        `others` are further objects to follow, and `packages` the installed ones to look into, if not the
        model's. What is `saved_elsewhere` is only referred to.
        """
        modules = {f"model.{path}".rstrip("."): module for path, module in model.named_modules()}
        tensors = {
            f"model.{name}": t for name, t in (*model.named_parameters(), *named_buffers(model).items())
        }
        own = {type(root).__module__.partition(".")[0] for root in (*modules.values(), loss)}
        self.packages = packages = packages or own - {"torch", "builtins", "functools"}
        roots = {**modules, **tensors, "requires_grad": RequiresGrad(model)} if of_model else {}
        self._roots, self._skipped = {**roots, "loss": loss, **(others or {})}, dict(saved_elsewhere or {})
        found = self.reachable()
        self._hooks = [value for value in found.values() if isinstance(value, Hooks)]
        self.objects: dict[str, Any] = modules | tensors | self._skipped | found
        # What shares memory with a parameter or a buffer follows that.
        elsewhere = {id(module._buffers) for module in modules.values()} | set(map(id, tensors.values()))
        elsewhere |= {id(table) for hooks in self._hooks for table in hooks.tables.values()}
        storages = {storage_of(tensor) for tensor in tensors.values()} - {0}
        self._stateful = [
            path
            for path, value in found.items()
            if graph.has_state(value, packages)
            and (graph.read(value) or not isinstance(value, type | FunctionType))
            and id(value) not in elsewhere
            and storage_of(value) not in storages
        ]
        self._device = next(model.parameters()).device
        self._counterparts: dict[Attributes, dict[int, Any]] = {}
        self._kinds = {
            path: type(value).__name__ for path, value in self.objects.items()
        }  # FSDP changes them
        self._foreign: dict[str, set[str]] = {}
        self._as_built = self.snapshot()

    def reachable(self) -> dict[str, Any]:
        """Find the objects by their paths as they are now, with those that were made in mid-run."""
        return graph.walk(self._roots, self.packages, self._skipped.values())

    def ignore_additions(self) -> None:
        """The hooks and attributes added so far are ours or the backend's. Call it before the first pass."""
        for hooks in self._hooks:
            hooks.ignore_added()
        for path, slots in self._as_built.slots.items():
            if isinstance(module := self.objects[path], nn.Module):
                self._foreign[path] = graph.read(module).keys() - slots.keys()

    def counterparts(self, source: "Attributes") -> dict[int, Any]:
        """This model's objects, by the ids of those in the same place in another build of it."""
        if source not in self._counterparts:
            pairs = source.objects.items()
            self._counterparts[source] = {id(value): self.objects.get(path, value) for path, value in pairs}
        return self._counterparts[source]

    def shared_with(self, other: "Attributes") -> list[str]:
        """Globals, say, which two builds have in common."""
        return [path for path in self._stateful if self.objects[path] is other.objects.get(path)]

    def snapshot(self, paths: Collection[str] | None = None) -> Snapshot:
        slots = {
            path: graph.read(self.objects[path]) for path in (self._stateful if paths is None else paths)
        }
        for path in slots.keys() & self._foreign.keys():
            slots[path] = {key: value for key, value in slots[path].items() if key not in self._foreign[path]}
        return Snapshot(self, _copied(slots, self.counterparts(self)))

    def restore(self, snapshot: Snapshot) -> None:
        """It may be of another build of the model."""
        for path, slots in _copied(snapshot.slots, self.counterparts(snapshot.source)).items():
            if self._kinds.get(path) == snapshot.source._kinds[path]:
                target = self.objects[path]
                graph.write(target, slots | {key: vars(target)[key] for key in self._foreign.get(path, ())})

    def changes(self, snapshot: Snapshot) -> Changes:
        """Since the model was built, as JSON."""
        changes: Changes = {}
        for path, key, encoded, is_whole in self._encoded(snapshot):
            if _digest(encoded) != self._digests.get((path, key)):
                changes.setdefault(path, {})[key] = encoded if is_whole else _LOST
        for path, key in self._digests:
            if key not in snapshot.slots[path]:
                changes.setdefault(path, {})[key] = _GONE
        return changes

    def apply(self, changes: Changes) -> None:
        """A slot whose value was lost keeps what it has."""
        known = {path: changed for path, changed in changes.items() if path in self._as_built.slots}
        present = {path: graph.read(self.objects[path]) for path in known}  # the code may have been edited
        self.restore(self._as_built)
        for path, changed in known.items():
            slots = graph.read(self.objects[path])
            for key, encoded in changed.items():
                if encoded not in (_GONE, _LOST):
                    slots[key] = decode(encoded, self.objects, self._device)
                elif encoded == _LOST and key in present[path]:
                    slots[key] = present[path][key]
                else:
                    slots.pop(key, None)
            graph.write(self.objects[path], slots)

    def differences(self, other: "Attributes") -> list[str]:
        """Where two builds were not alike."""
        return [_name(*slot) for slot, digest in self._digests.items() if other._digests.get(slot) != digest]

    @cached_property
    def _digests(self) -> dict[tuple[str, str], int]:
        return {(path, key): _digest(encoded) for path, key, encoded, _ in self._encoded(self._as_built)}

    def _encoded(self, snapshot: Snapshot) -> Iterator[tuple[str, str, Any, bool]]:
        paths = {id(value): path for path, value in self.objects.items()}
        for path, slots in snapshot.slots.items():
            for key, value in slots.items():
                lost: list[object] = []
                yield path, key, encode(value, paths, lost), not lost


def lost_in(changes: Changes) -> list[str]:
    return [
        _name(path, key) for path, slots in changes.items() for key, value in slots.items() if value == _LOST
    ]


def _copied(slots: dict[str, Slots], counterparts: dict[int, Any]) -> dict[str, Slots]:
    """An object is only referred to if it has a counterpart, or if like a lock it cannot be copied."""
    memo = dict(counterparts)

    def copied(value: Any) -> Any:
        if isinstance(value, graph.SCALARS) or id(value) in memo:
            return memo.get(id(value), value)
        with suppress(Exception):
            if isinstance(value, FunctionType) and value.__closure__:  # such as a hook made in mid-run
                cells = tuple(CellType(deep_copy(cell.cell_contents, memo)) for cell in value.__closure__)
                copy = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
                copy.__kwdefaults__ = value.__kwdefaults__
                return copy
            return deep_copy(value, memo)
        return value

    return {path: {key: copied(value) for key, value in values.items()} for path, values in slots.items()}


def storage_of(value: object) -> int:
    """Return the address of a plain tensor's memory, and 0 for anything else."""
    is_plain = type(value) in (Tensor, nn.Parameter) and isinstance(value, Tensor) and is_dense(value)
    return value.untyped_storage().data_ptr() if is_plain else 0  # type: ignore[attr-defined]


def _digest(encoded: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(encoded).encode())


def _name(path: str, key: str) -> str:
    return f"{path}.{key}" if key else path
