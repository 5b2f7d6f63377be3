"""Reads from the end of a loss's autograd graph whether it is a mean, and by which constants it was scaled.

That tells a sum of the ranks' gradients that is meant, because each loss is a share of the whole, from one
that is a mistake.
"""

from contextlib import suppress
from typing import Any

from torch import Tensor

from bench.probe.hooks import BackwardPass
from bench.probe.private.autograd import elements_averaged, is_mean_loss, second_operand
from bench.probe.shards import is_ordinary
from bench.verify.evidence import Loss

_PRODUCT, _QUOTIENT, _SUM = "MulBackward0", "DivBackward0", "AddBackward0"
_MEANS = ("MeanBackward0", "MeanBackward1")
_TRANSPARENT = ("CloneBackward0", "ToCopyBackward0", "NegBackward0")


def describe_loss(backward: BackwardPass) -> Loss:
    """Describe the loss of a pass, unless it has several, or the script brings a gradient for it."""
    by_scaler = backward.scaler.get_scale() if backward.scaler else 1.0
    loss, seed = backward.outputs[0], backward.seeds[0]
    if len(backward.outputs) > 1 or not (_is_number(loss) and _is_number(seed) and seed == 1):
        return Loss(by_scaler)
    constants, is_mean = _last_constants(loss.grad_fn)
    by_script = tuple(constant for constant in constants if constant not in (0, 1, by_scaler))
    return Loss(by_scaler, by_script, is_mean, float(loss.detach()))


def _is_number(value: object) -> bool:
    return isinstance(value, Tensor) and is_ordinary(value) and value.numel() == 1 and not value.is_meta


def _last_constants(node: Any) -> tuple[list[float], bool]:
    """Return the constant factors with which a graph ends, and whether they multiply a mean."""
    constants: list[float] = []
    is_mean = False
    with suppress(RuntimeError, ValueError, ZeroDivisionError):  # an operand is freed, complex or zero
        while node is not None:
            name = node.name()
            inputs = [source for source, _ in node.next_functions]
            if name in (_PRODUCT, _QUOTIENT) and inputs[1] is None:
                operand = second_operand(node)
                if operand is None:
                    break
                if operand.numel() > 1:  # weights, which may add up to anything
                    return constants, False
                constants.append(float(operand) if name == _PRODUCT else 1 / float(operand))
            elif name in _MEANS:
                is_mean |= elements_averaged(node) > 1
            elif name == _PRODUCT and inputs[0] is None:
                return constants, False
            elif name == _SUM and not is_mean:
                # A mean with a penalty is a mean. Two means may be two halves, to be divided later.
                means = [term for term in map(_last_constants, _terms(node)) if term[1]]
                return constants, means == [([], True)]
            elif name not in _TRANSPARENT:
                return constants, is_mean or is_mean_loss(node)
            node = inputs[0]
    return constants, is_mean


def _terms(node: Any) -> list[Any]:
    """Return the nodes of the terms of a sum of any length."""
    terms, waiting = [], [node]
    while waiting:
        term = waiting.pop()
        if term is not None and term.name() == _SUM:
            waiting += [part for part, _ in term.next_functions]
        else:
            terms.append(term)
    return terms
