"""Finds the data that goes into a loss from outside the models: labels, masks, advantages, weights.

From a model's call to the backward pass, each operation outside the models is followed. A tensor without a
gradient that none of them has made is an operand, and what is computed from it descends from it. The operand
has reached the loss once a descendant meets a tensor that has a gradient.

The twin may have an operand replaced at its first use. It then computes all that descends from it by itself,
such as a count of targets or a normalisation over the batch, and so those are compared too.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from bench.probe import frames
from bench.probe.batches import Place, is_readable, values_by_place, with_values
from bench.probe.hooks import Arguments
from bench.system.tensors import tensors_in
from bench.verify.twin.events import LossPath, Operand

_MOST_FOLLOWED = 20_000
_MOST_ELEMENTS_COPIED_AT_ONCE = 2**20  # a larger tensor is copied only if it reaches the loss
_FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor"}
_WITH_WHOLE_NUMBERS = {"mul", "rmul", "div", "truediv", "rtruediv", "rdiv", "add", "sub", "rsub", "getitem"}


class _Origin(NamedTuple):
    first_use: str
    ordinal: int
    value: Tensor  # as it was then


class Operands:
    """Follows one backward pass's operations. `substitute` may give another tensor for an operand."""

    def __init__(self, substitute: Callable[[Operand], Tensor | None]) -> None:
        self.is_open = False  # a model has been called with gradients, and the backward pass is yet to come
        self._substitute = substitute
        self._substitutes: dict[int, tuple[Tensor, Tensor]] = {}  # by the id of the script's, and with that
        self._restart()

    def _restart(self) -> None:
        self._path = LossPath()
        self._rows = 0  # of the last call
        self._origins: list[_Origin] = []
        self._uses = Counter[str]()
        self._reached: set[int] = set()  # the origins that have reached the loss
        # By its id, each tensor that was seen, so that the id stays its own, and the origins that it has.
        self._followed: dict[int, tuple[Tensor, frozenset[int]]] = {}

    def open(self, values: dict[Place, Any], rows: int) -> None:
        """Begin or go on to follow, at a model's call with these arguments."""
        if not self.is_open:
            self._substitutes.clear()
        self.is_open = True
        self._rows = rows
        for place, value in values.items():
            if isinstance(value, int | float | str):
                self._path.constants.add((repr(place), value))
            self._path.is_opaque |= isinstance(value, np.ndarray | np.generic)

    def close(self) -> LossPath:
        """Return what has led to the loss."""
        path = self._path
        path.is_opaque |= not self.is_open
        self.is_open = False
        self._restart()
        return path

    def before(self, name: str, given: Arguments) -> tuple[Arguments, frozenset[int] | None]:
        """Return an operation's arguments, and the origins of its result, or None if that is new data."""
        values = values_by_place(given)
        data = {place: v for place, v in values.items() if isinstance(v, Tensor) and not v.requires_grad}
        has_gradient = any(isinstance(value, Tensor) and value.requires_grad for value in values.values())
        is_all_new = not (has_gradient or any(id(tensor) in self._followed for tensor in data.values()))
        # To pick a minibatch out of a rollout is no computation on it. The minibatch is the operand.
        if is_all_new and (name in ("getitem", "index_select") or (name in _FROM_PYTHON and not data)):
            return given, None
        if len(self._followed) > _MOST_FOLLOWED:
            self._path.is_opaque = True
            return given, None
        origins = frozenset().union(*(self._origins_of(tensor, name) for tensor in data.values()))
        self._note_constants(name, values, has_gradient or bool(origins))
        if name == "backward":
            self._reach(origins.union(*(self._followed.get(id(v), (v, ()))[1] for v in values.values())))
        substitutes = self._substitutes
        replaced = {place: substitutes[id(t)][1] for place, t in data.items() if id(t) in substitutes}
        return with_values(given, replaced), origins

    def after(self, name: str, given: Arguments, result: Any, origins: frozenset[int]) -> None:
        """Pass the origins on to an operation's result."""
        args, _ = given
        for made in tensors_in(args[0] if name == "setitem" else result):
            if not made.requires_grad:
                self._followed[id(made)] = made, origins
                continue
            # A function with a backward pass of its own computes without gradients, and adds them afterwards.
            inherited = (self._followed.get(id(tensor), (tensor, ()))[1] for tensor in tensors_in(given))
            self._reach(origins.union(*inherited))
            self._path.constants.add(_line())
            whole = args[0] if args and isinstance(args[0], Tensor) else made
            if made.dim() and whole.dim() and not (made.is_nested or whole.is_nested):
                self._path.picks_rows |= len(whole) == self._rows > len(made) or name in ("flip", "roll")

    def after_the_pass(self, name: str, given: Arguments) -> Arguments:
        """Keep substituting where the script holds its output against its labels, as for an accuracy."""
        args, kwargs = given
        is_in_place = name in ("copy", "setitem")
        if len(args) != 2 or is_in_place or not all(isinstance(arg, Tensor) and arg.dim() for arg in args):
            return given
        substituted = tuple(self._substitutes.get(id(arg), (arg, arg))[1] for arg in args)
        if len(args[0]) != len(args[1]) and len(substituted[0]) == len(substituted[1]):
            return substituted, kwargs
        return given

    @property
    def has_substitutes(self) -> bool:
        return bool(self._substitutes)

    def _origins_of(self, tensor: Tensor, name: str) -> frozenset[int]:
        if id(tensor) in self._followed:
            return self._followed[id(tensor)][1]
        origins: frozenset[int] = frozenset()
        if is_readable(tensor) and not isinstance(tensor, nn.Parameter):
            first_use = f"{name} at {_line()}"
            ordinal = self._uses[first_use]
            self._uses[first_use] += 1
            value = self._substitute(Operand(first_use, ordinal, tensor))
            if value is None:
                value = tensor
            else:
                self._substitutes[id(tensor)] = tensor, value
            if value.numel() <= _MOST_ELEMENTS_COPIED_AT_ONCE:
                value = value.clone()
            origins = frozenset([len(self._origins)])
            self._origins.append(_Origin(first_use, ordinal, value))
        self._followed[id(tensor)] = tensor, origins
        return origins

    def _reach(self, origins: frozenset[int]) -> None:
        for number in sorted(origins - self._reached):
            first_use, ordinal, value = self._origins[number]
            if is_readable(value):
                self._path.operands.append(Operand(first_use, ordinal, value.to("cpu", copy=True)))
        self._reached |= origins

    def _note_constants(self, name: str, values: dict[Place, Any], has_data: bool) -> None:
        path = self._path
        for place, value in values.items():
            if isinstance(value, float) or (type(value) is int and name in _WITH_WHOLE_NUMBERS):
                path.constants.add((name, value))
            path.is_opaque |= has_data and isinstance(value, np.ndarray | np.integer)
            is_row_index = name == "getitem" and place in ((0, 1), (0, 1, 0))
            if is_row_index and isinstance(value, Tensor) and value.dtype != torch.bool:
                path.is_opaque |= bool(self._followed.get(id(value), (value, ()))[1])


def _line() -> str:
    return frames.file_and_line(frames.caller(skip_torch=True))
