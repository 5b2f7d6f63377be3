"""Python values and tensors as JSON, for checkpoints and other ranks. Nothing is pickled."""

import base64
from collections import deque
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.state.tensors import as_bytes, host_bytes, is_dense

_SEQUENCES = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}


def encode(value: Any, paths: Mapping[int, str]) -> Any:
    """An object in `paths` is only named. Raises `TypeError` for one that JSON cannot carry."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if id(value) in paths:
        return ["object", paths[id(value)]]
    if type(value) in _SEQUENCES.values():
        return [type(value).__name__, [encode(item, paths) for item in value]]
    if type(value) is deque:
        return ["deque", encode(list(value), paths), value.maxlen]
    if type(value) is dict:
        return ["dict", encode(list(value.items()), paths)]
    if isinstance(value, Tensor) and is_dense(value):
        dtype = str(value.dtype).removeprefix("torch.")
        return ["tensor", _text(host_bytes(value)), dtype, list(value.shape), value.is_cpu]
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return ["array", _text(value), value.dtype.str, shape]
    raise TypeError(f"a {type(value).__name__} cannot be saved")


def decode(encoded: Any, objects: Mapping[str, Any], device: torch.device) -> Any:
    """`device` is for the tensors that were not on the CPU."""
    match encoded:
        case ["object", path]:
            return objects[path]
        case ["deque", items, length]:
            return deque(decode(items, objects, device), length)
        case ["dict", items]:
            return dict(decode(items, objects, device))
        case ["tensor", text, dtype, shape, is_cpu]:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            as_bytes(tensor).copy_(torch.tensor(np.frombuffer(base64.b64decode(text), np.uint8)))
            return tensor if is_cpu else tensor.to(device)
        case ["array", text, dtype, shape]:
            array = np.frombuffer(base64.b64decode(text), dtype)
            return array[0] if shape is None else array.reshape(shape).copy()
        case [kind, items]:
            return _SEQUENCES[kind](decode(item, objects, device) for item in items)
    return encoded


def _text(array: Any) -> str:
    return base64.b64encode(array.tobytes()).decode()
