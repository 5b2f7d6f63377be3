"""All that a model and its loss remember outside parameters and buffers.

That may be a count of calls, a cached tensor, a generator, a hook's closure or a global. No backend sends
it, so each rank has its own.
"""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType
from typing import Any

import xxhash
from torch import Tensor, nn

from bench.state import graph
from bench.state.buffers import named_buffers
from bench.state.encoding import decode, encode
from bench.state.tensors import deep_copy, is_dense

# By an object's path and the slot in it: the encoded value. A slot that is gone has `_GONE`.
Changes = dict[str, dict[str, Any]]
_GONE = ["gone"]


@dataclass(frozen=True)
class Snapshot:
    source: "Attributes"
    slots: dict[str, graph.Slots]


class Attributes:
    """Make it while the model is as it was built, before any of our hooks is on it."""

    def __init__(self, model: nn.Module, loss: object = None, *, of_model: bool = True) -> None:
        """Without `of_model` only the loss counts: the model is known to keep nothing."""
        modules = {f"model.{path}".rstrip("."): module for path, module in model.named_modules()}
        tensors = {
            f"model.{name}": t for name, t in (*model.named_parameters(), *named_buffers(model).items())
        }
        packages = {type(root).__module__.partition(".")[0] for root in (*modules.values(), loss)}
        packages -= {"torch", "builtins", "functools"}
        found = graph.walk((modules | tensors if of_model else {}) | {"loss": loss}, packages)
        self.objects: dict[str, Any] = modules | tensors | found
        # What shares memory with a parameter or a buffer follows that.
        elsewhere = {id(module._buffers) for module in modules.values()} | set(map(id, tensors.values()))
        storages = {_storage(tensor) for tensor in tensors.values()} - {0}
        self._stateful = [
            path
            for path, value in found.items()
            if graph.has_state(value, packages)
            and (graph.read(value) or not isinstance(value, type | FunctionType))
            and id(value) not in elsewhere
            and _storage(value) not in storages
        ]
        self._device = next(model.parameters()).device
        self._as_built = self.snapshot()

    def counterparts(self, source: "Attributes") -> dict[int, Any]:
        """This model's objects, by the ids of those in the same place in another build of it."""
        return {id(value): self.objects.get(path, value) for path, value in source.objects.items()}

    def shared_with(self, other: "Attributes") -> list[str]:
        """Globals, say, which two builds have in common."""
        return [path for path in self._stateful if self.objects[path] is other.objects.get(path)]

    def snapshot(self, paths: Collection[str] | None = None) -> Snapshot:
        slots = {
            path: graph.read(self.objects[path]) for path in (self._stateful if paths is None else paths)
        }
        return Snapshot(self, _copied(slots, self.counterparts(self)))

    def restore(self, snapshot: Snapshot) -> None:
        """It may be of another build of the model."""
        for path, slots in _copied(snapshot.slots, self.counterparts(snapshot.source)).items():
            if type(self.objects.get(path)).__name__ == type(snapshot.source.objects[path]).__name__:
                graph.write(self.objects[path], slots)

    def changes(self, snapshot: Snapshot) -> Changes:
        """Since the model was built, as JSON. What is `unsaveable` is left out."""
        changes: Changes = {}
        for path, key, encoded in self._encoded(snapshot):
            if not isinstance(encoded, TypeError) and _digest(encoded) != self._digests.get((path, key)):
                changes.setdefault(path, {})[key] = encoded
        for path, key in self._digests:
            if key not in snapshot.slots[path]:
                changes.setdefault(path, {})[key] = _GONE
        return changes

    def apply(self, changes: Changes) -> None:
        self.restore(self._as_built)
        for path, changed in changes.items():
            if path in self._as_built.slots:  # the code may have been edited since a checkpoint
                slots = graph.read(self.objects[path]) | dict.fromkeys(changed)
                for key, encoded in changed.items():
                    if encoded == _GONE:
                        del slots[key]
                    else:
                        slots[key] = decode(encoded, self.objects, self._device)
                graph.write(self.objects[path], slots)

    def unsaveable(self) -> list[str]:
        encoded = self._encoded(self.snapshot())
        return [_name(path, key) for path, key, value in encoded if isinstance(value, TypeError)]

    def differences(self, other: "Attributes") -> list[str]:
        """Where two builds were not alike."""
        return [_name(*slot) for slot, digest in self._digests.items() if other._digests.get(slot) != digest]

    @cached_property
    def _digests(self) -> dict[tuple[str, str], int]:
        encoded = self._encoded(self._as_built)
        return {
            (path, key): _digest(value) for path, key, value in encoded if not isinstance(value, TypeError)
        }

    def _encoded(self, snapshot: Snapshot) -> Iterator[tuple[str, str, Any]]:
        paths = {id(value): path for path, value in self.objects.items()}
        for path, slots in snapshot.slots.items():
            for key, value in slots.items():
                try:
                    yield path, key, encode(value, paths)
                except (TypeError, RecursionError) as error:
                    yield path, key, TypeError(error)


def _copied(slots: dict[str, graph.Slots], memo: dict[int, Any]) -> dict[str, graph.Slots]:
    """Objects in `memo` are only referred to, and so is one that cannot be copied, such as a lock."""

    def copied(value: Any) -> Any:
        if not isinstance(value, graph.SCALARS):
            with suppress(Exception):
                return deep_copy(value, memo)
        return value

    return {path: {key: copied(value) for key, value in values.items()} for path, values in slots.items()}


def _storage(value: object) -> int:
    is_plain = type(value) in (Tensor, nn.Parameter) and isinstance(value, Tensor) and is_dense(value)
    return value.untyped_storage().data_ptr() if is_plain else 0  # type: ignore[attr-defined]


def _digest(encoded: Any) -> int:
    return xxhash.xxh3_64_intdigest(json.dumps(encoded).encode())


def _name(path: str, key: str) -> str:
    return f"{path}.{key}" if key else path
