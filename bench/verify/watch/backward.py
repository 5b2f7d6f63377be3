"""Tells of each backward pass in a script that is not ours, and of how its loss was made."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.amp import GradScaler

from bench.verify.evidence import Loss
from bench.verify.watch.unwrap import is_ordinary

_MOST_FACTORS = 6
_REDUCTION_MEAN = 1  # at::Reduction::Mean
_TRANSPARENT = ("CloneBackward0", "ToCopyBackward0", "NegBackward0")

# Takes what is differentiated, or None if the script brings a gradient for it, and the scaler just used.
OnBackward = Callable[[object, GradScaler | None], None]


def describe_loss(loss: object, scaler: GradScaler | None) -> Loss:
    by_scaler = scaler.get_scale() if scaler else 1.0
    if not (isinstance(loss, Tensor) and is_ordinary(loss) and loss.numel() == 1):
        return Loss(by_scaler)
    constants, is_mean = _last_constants(loss.grad_fn)
    by_script = [constant for constant in constants if constant not in (0, 1, by_scaler)]
    return Loss(by_scaler, tuple(by_script[:_MOST_FACTORS]), is_mean, float(loss.detach()))


def _last_constants(node: Any) -> tuple[list[float], bool]:
    constants: list[float] = []
    is_mean = False
    with suppress(AttributeError, RuntimeError, ValueError, ZeroDivisionError):
        while True:
            name = node.name()
            if name in ("MulBackward0", "DivBackward0") and node.next_functions[1][0] is None:
                if node._raw_saved_other.unpack_hook:  # reading it would run a checkpoint's forward pass
                    break
                if torch.as_tensor(node._saved_other).numel() > 1:  # weights, which may add up to anything
                    return constants, False
                constant = float(node._saved_other)
                constants.append(constant if name == "MulBackward0" else 1 / constant)
            elif name.startswith("MeanBackward") and node._saved_self_sym_numel > 1:
                is_mean = True
            elif name == "MulBackward0" and node.next_functions[0][0] is None:
                return constants, False
            elif name == "AddBackward0" and not is_mean:
                # A mean with a penalty is a mean. Two means may be two halves, to be divided later.
                means = [term for term in map(_last_constants, _terms(node)) if term[1]]
                return constants, means == [([], True)]
            elif name not in _TRANSPARENT and not name.startswith("MeanBackward"):
                return constants, is_mean or node._saved_reduction == _REDUCTION_MEAN
            node = node.next_functions[0][0]
    return constants, is_mean


def _terms(node: Any) -> list[Any]:
    """Of a sum of any length."""
    terms, waiting = [], [node]
    while waiting:
        if (term := waiting.pop()) is not None and term.name() == "AddBackward0":
            waiting += [part for part, _ in term.next_functions]
        else:
            terms.append(term)
    return terms


class _Passes:
    """`torch.autograd.backward` and `GradScaler.scale` are wrapped only while someone listens.

    The wrappers only pass things on. Whatever can fail is left to the listeners, which are guarded.
    """

    def __init__(self) -> None:
        self.depth = 0  # activation checkpointing starts passes within a pass
        self._listeners: list[tuple[OnBackward, Callable[[], None]]] = []
        self._wrapped = ExitStack()
        self._scaler: GradScaler | None = None

    @contextmanager
    def listening(self, before: OnBackward, after: Callable[[], None] = lambda: None) -> Iterator[None]:
        """One that another adds just before a pass hears of that pass too."""
        if not self._listeners:
            self._wrap()
        self._listeners.append((before, after))
        try:
            yield
        finally:
            self._listeners.remove((before, after))
            if not self._listeners:
                self._wrapped.close()
                self._scaler = None

    def _wrap(self) -> None:
        real_backward, real_scale = torch.autograd.backward, GradScaler.scale

        def scale(scaler: GradScaler, *arguments: Any, **named: Any) -> Any:
            self._scaler = scaler
            return real_scale(scaler, *arguments, **named)

        def backward(tensors: Any, grad_tensors: Any = None, *arguments: Any, **named: Any) -> None:
            if not self.depth:
                scaler, self._scaler = self._scaler, None
                for before, _ in self._listeners:
                    before(tensors if grad_tensors is None else None, scaler)
            self.depth += 1
            try:
                real_backward(tensors, grad_tensors, *arguments, **named)
            finally:
                self.depth -= 1
            for _, after in () if self.depth else self._listeners:
                after()

        self._wrapped.enter_context(mock.patch.object(torch.autograd, "backward", backward))
        self._wrapped.enter_context(mock.patch.object(GradScaler, "scale", scale))


PASSES = _Passes()
