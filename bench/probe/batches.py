"""Finds and replaces the tensors of a batch, in whatever containers a script keeps them.

Beside lists, tuples and mappings, it looks into objects such as a tokenizer's output or a padded batch with
its mask. A place is the path of keys, indices and attribute names that leads to a value.
"""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from itertools import islice
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from bench.probe.shards import is_ordinary
from bench.system.tensors import is_dense, is_freed

Place = tuple[Any, ...]

_DEEPEST = 7
_MOST_VALUES = 2**15
_MOST_ATTRIBUTES = 32  # an object with more is no batch, but the likes of a trainer or a config


def values_by_place(batch: Any) -> dict[Place, Any]:
    """Return all that a batch holds and that holds nothing else."""
    return dict(islice(_walk(batch, ()), _MOST_VALUES))


def tensors_by_place(batch: Any) -> dict[Place, Tensor]:
    """Return those of a batch's tensors that can be read."""
    return {place: value for place, value in values_by_place(batch).items() if is_readable(value)}


def is_readable(value: Any) -> bool:
    """Return whether this is a tensor whose elements lie in memory, and can be read with no collective."""
    if not (isinstance(value, Tensor) and is_ordinary(value) and is_dense(value)):
        return False
    try:
        return not (value.is_nested or value.is_meta or is_freed(value))
    except RuntimeError:  # under vmap, a tensor has no memory of its own
        return False


def with_values(batch: Any, replaced: Mapping[Place, Any]) -> Any:
    """Return a batch with other values at some places. Only the containers that lead to those are copied."""
    if () in replaced:
        return replaced[()]
    if not replaced:
        return batch
    changed = {}
    for key, member in members_of(batch).items():
        below = {place[1:]: value for place, value in replaced.items() if place[0] == key}
        if below:
            changed[key] = with_values(member, below)
    return with_members(batch, changed)


def members_of(container: Any) -> Mapping[Any, Any]:
    """Return what a container holds directly, and nothing for any other value."""
    if isinstance(container, Mapping):
        return container
    if isinstance(container, list | tuple):
        return dict(enumerate(container))
    if isinstance(container, Tensor | np.ndarray | ModuleType) or callable(container):
        return {}
    if dataclasses.is_dataclass(container):
        return {field.name: getattr(container, field.name, None) for field in dataclasses.fields(container)}
    attributes = getattr(container, "__dict__", {})
    return attributes if len(attributes) <= _MOST_ATTRIBUTES else {}


def with_members(container: Any, changed: Mapping[Any, Any]) -> Any:
    """Return a copy of a container, with some members changed."""
    if isinstance(container, tuple):
        items = [changed.get(index, item) for index, item in enumerate(container)]
        return container._make(items) if hasattr(container, "_make") else type(container)(items)
    duplicate = copy.copy(container)
    for key, member in changed.items():
        if isinstance(container, Mapping | list):
            duplicate[key] = member
        else:
            object.__setattr__(duplicate, key, member)
    return duplicate


def _walk(value: Any, place: Place) -> Iterator[tuple[Place, Any]]:
    members = members_of(value) if len(place) < _DEEPEST else {}
    if not members:
        yield place, value
    for key, member in members.items():
        yield from _walk(member, (*place, key))
