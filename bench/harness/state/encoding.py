"""Python values and tensors as JSON, for checkpoints and other ranks.

Anything but a number, a string or None becomes a list whose first item names its kind. Nothing is pickled, so
decoding runs no code. Stored checkpoints hold this form, so it may only be added to.
"""

import base64
import itertools
import re
from collections import Counter, OrderedDict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.system.tensors import as_bytes, host_bytes, is_dense, is_freed

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter)}


def encode(value: Any, paths: Mapping[int, str], lost: list[object]) -> Any:
    """Encode a value. An object in `paths` is only named, and one of an unknown kind is added to `lost`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if id(value) in paths:
        return ["object", paths[id(value)]]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, [encode(item, paths, lost) for item in value]]
    if type(value) is deque:
        return ["deque", encode(list(value), paths, lost), value.maxlen]
    if type(value) in _MAPPINGS.values():
        return [type(value).__name__, encode(list(value.items()), paths, lost)]
    numbers = type(value) is itertools.count and re.fullmatch(r"count\((-?\d+)(?:, (-?\d+))?\)", repr(value))
    if numbers:
        return ["count", int(numbers[1]), int(numbers[2] or 1)]
    if isinstance(value, Tensor) and is_freed(value):
        lost.append(value)
        return ["lost", "a freed tensor"]
    if isinstance(value, Tensor) and is_dense(value) and not (value.is_meta and type(value) is Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        text = _text(host_bytes(value))
        return ["tensor", text, dtype, list(value.shape), value.is_cpu, value.requires_grad]
    if isinstance(value, np.ndarray | np.generic) and not (value.dtype.hasobject or value.dtype.names):
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return ["array", _text(value), value.dtype.str, shape]
    lost.append(value)
    return ["lost", repr(value)]


def decode(encoded: Any, objects: Mapping[str, Any], device: torch.device) -> Any:
    """Undo `encode`, with `objects` by their paths. Tensors that were not on the CPU go to `device`."""
    match encoded:
        case ["object", path]:
            return objects[path]
        case ["deque", items, length]:
            return deque(decode(items, objects, device), length)
        case [kind, items] if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(decode(items, objects, device)))
        case ["count", start, step]:
            return itertools.count(start, step)
        case ["tensor", text, dtype, shape, is_cpu, requires_grad]:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            as_bytes(tensor).copy_(torch.tensor(np.frombuffer(base64.b64decode(text), np.uint8)))
            return (tensor if is_cpu else tensor.to(device)).requires_grad_(requires_grad)
        case ["array", text, dtype, shape]:
            array = np.frombuffer(base64.b64decode(text), dtype)
            return array[0] if shape is None else array.reshape(shape).copy()
        case [kind, items]:
            return _SEQUENCES[kind](decode(item, objects, device) for item in items)
    return encoded


def _text(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()
