"""All that a model and its loss remember outside parameters and buffers.

That may be a count of calls, a cached tensor, a generator, a hook's closure or a global. No backend sends
it, so each rank has its own. A `Snapshot` holds copies of that state in memory, for a replay. `Changes` hold
only what differs from the model as it was built, as JSON, for a checkpoint or for another rank.
"""

import json
from collections.abc import Collection, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import CellType, FunctionType
from typing import Any

import xxhash
from torch import nn

from bench.harness.state import graph
from bench.harness.state.encoding import decode, encode
from bench.harness.state.graph import ModuleHooks, RequiresGrad, Slots
from bench.probe.private.modules import buffer_table
from bench.system.tensors import deep_copy, is_plain
from bench.system.tensors.buffers import named_buffers

# By an object's path and the slot in it: the encoded value, or that it is gone or cannot be encoded.
Changes = dict[str, dict[str, Any]]
_GONE = ["gone"]
_LOST = ["lost"]


@dataclass(frozen=True)
class Snapshot:
    """Copies of the slots of a model's objects at one moment, by each object's path."""

    source: "Attributes"
    slots: dict[str, Slots]


class Attributes:
    """Follows the state of one model and its loss. Make it before any of our hooks is on the model.

    Without `of_model` only the loss counts, since the model is known to keep nothing. `others` are further
    objects to follow, and `packages` the installed ones to look into, if not the model's own. Whatever is
    `saved_elsewhere` is only referred to.
    """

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
        modules = {f"model.{path}".rstrip("."): module for path, module in model.named_modules()}
        named = dict(model.named_parameters()) | named_buffers(model)
        tensors = {f"model.{name}": tensor for name, tensor in named.items()}
        own = {type(root).__module__.partition(".")[0] for root in (*modules.values(), loss)}
        self.packages = packages = packages or own - {"torch", "builtins", "functools"}
        roots = {**modules, **tensors, "requires_grad": RequiresGrad(model)} if of_model else {}
        self._roots = {**roots, "loss": loss, **(others or {})}
        self._skipped = dict(saved_elsewhere or {})
        found = self.reachable()
        self._hooks = [value for value in found.values() if isinstance(value, ModuleHooks)]
        self.objects: dict[str, Any] = modules | tensors | self._skipped | found
        # Parameters, buffers and hooks are restored by other means, and so is what shares their memory.
        elsewhere = {id(buffer_table(module)) for module in modules.values()} | set(map(id, tensors.values()))
        elsewhere |= {id(table) for hooks in self._hooks for table in hooks.tables.values()}
        storages = {storage_of(tensor) for tensor in tensors.values()} - {0}
        self._stateful = [
            path
            for path, value in found.items()
            if graph.has_state(value, packages)
            and (graph.read(value) or not isinstance(value, type | FunctionType))  # Most code has no slots.
            and id(value) not in elsewhere
            and storage_of(value) not in storages
        ]
        self._device = next(model.parameters()).device
        self._counterparts: dict[Attributes, dict[int, Any]] = {}
        # The types are noted now, since FSDP changes them.
        self._kinds = {path: type(value).__name__ for path, value in self.objects.items()}
        self._foreign: dict[str, set[str]] = {}  # the attributes that we or the backend gave each module
        self._as_built = self.snapshot()

    def reachable(self) -> dict[str, Any]:
        """Find the objects by their paths as they are now, with those that were made in mid-run."""
        return graph.walk(self._roots, self.packages, self._skipped.values())

    def ignore_additions(self) -> None:
        """Take the hooks and attributes added so far for ours or the backend's. Call it before any pass."""
        for hooks in self._hooks:
            hooks.ignore_added()
        for path, slots in self._as_built.slots.items():
            if isinstance(self.objects[path], nn.Module):
                self._foreign[path] = graph.read(self.objects[path]).keys() - slots.keys()

    def counterparts(self, source: "Attributes") -> dict[int, Any]:
        """Return this model's objects, by the ids of those in the same place in another build of it."""
        if source not in self._counterparts:
            pairs = source.objects.items()
            self._counterparts[source] = {id(value): self.objects.get(path, value) for path, value in pairs}
        return self._counterparts[source]

    def shared_with(self, other: "Attributes") -> list[str]:
        """Return the paths of the state that two builds have in common, such as globals."""
        return [path for path in self._stateful if self.objects[path] is other.objects.get(path)]

    def snapshot(self, paths: Collection[str] | None = None) -> Snapshot:
        """Copy the state of the objects at these paths, or of all."""
        paths = self._stateful if paths is None else paths
        slots = {path: graph.read(self.objects[path]) for path in paths}
        for path in slots.keys() & self._foreign.keys():
            slots[path] = {key: value for key, value in slots[path].items() if key not in self._foreign[path]}
        return Snapshot(self, _copied(slots, self.counterparts(self)))

    def restore(self, snapshot: Snapshot) -> None:
        """Put a snapshot back. It may have been taken of another build of the model."""
        for path, slots in _copied(snapshot.slots, self.counterparts(snapshot.source)).items():
            if self._kinds.get(path) == snapshot.source._kinds[path]:
                target = self.objects[path]
                graph.write(target, slots | {key: vars(target)[key] for key in self._foreign.get(path, ())})

    def changes(self, snapshot: Snapshot) -> Changes:
        """Encode how a snapshot differs from the model as it was built."""
        changes: Changes = {}
        for path, key, encoded, is_whole in self._encoded(snapshot):
            if _digest(encoded) != self._digests.get((path, key)):
                changes.setdefault(path, {})[key] = encoded if is_whole else _LOST
        for path, key in self._digests:
            if key not in snapshot.slots[path]:
                changes.setdefault(path, {})[key] = _GONE
        return changes

    def apply(self, changes: Changes) -> None:
        """Return to the state as built, and make these changes. A slot that was lost keeps what it has."""
        # The user's code may have been edited since, so some paths may be unknown.
        known = {path: changed for path, changed in changes.items() if path in self._as_built.slots}
        present = {path: graph.read(self.objects[path]) for path in known}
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
        """Name the slots in which two builds were not alike."""
        return [_name(*slot) for slot, digest in self._digests.items() if other._digests.get(slot) != digest]

    @cached_property
    def _digests(self) -> dict[tuple[str, str], int]:
        return {(path, key): _digest(encoded) for path, key, encoded, _ in self._encoded(self._as_built)}

    def _encoded(self, snapshot: Snapshot) -> Iterator[tuple[str, str, Any, bool]]:
        """Yield each slot's path, name and encoded value, and whether all of the value could be encoded."""
        paths = {id(value): path for path, value in self.objects.items()}
        for path, slots in snapshot.slots.items():
            for key, value in slots.items():
                lost: list[object] = []
                yield path, key, encode(value, paths, lost), not lost


def lost_in(changes: Changes) -> list[str]:
    """Name the slots that changed to a value which could not be encoded."""
    return [_name(path, key) for path, slots in changes.items() for key in slots if slots[key] == _LOST]


def _copied(slots: dict[str, Slots], counterparts: dict[int, Any]) -> dict[str, Slots]:
    """Copy slots deeply, but only refer to an object that has a counterpart or, like a lock, no copy."""
    memo = dict(counterparts)

    def copied(value: Any) -> Any:
        if isinstance(value, graph.SCALARS) or id(value) in memo:
            return memo.get(id(value), value)
        with suppress(Exception):
            if isinstance(value, FunctionType) and value.__closure__:  # It may be a hook made in mid-run.
                cells = tuple(CellType(deep_copy(cell.cell_contents, memo)) for cell in value.__closure__)
                copy = FunctionType(value.__code__, value.__globals__, None, value.__defaults__, cells)
                copy.__kwdefaults__ = value.__kwdefaults__
                return copy
            return deep_copy(value, memo)
        return value

    return {path: {key: copied(value) for key, value in values.items()} for path, values in slots.items()}


def storage_of(value: object) -> int:
    """Return the address of a plain tensor's memory, and 0 for anything else."""
    return value.untyped_storage().data_ptr() if is_plain(value) else 0


def _digest(encoded: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(encoded).encode())


def _name(path: str, key: str) -> str:
    return f"{path}.{key}" if key else path
