"""Follows a batch's rows through a model by their values.

A model may stack two views of its samples, fold frames or windows into the batch, or sort it by length. So
the layout of its input says nothing certain about a tensor within it. But as long as the twin has had what
the ranks had, each of its rows equals one of theirs, and a few elements of each row tell which.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from bench.verify.twin.layout import RowLayout, Source

_WIDEST = 128
_MOST_ELEMENTS = 2**18
_MOST_VIEWS = 16
_MOST_ROWS_SEARCHED = 2048
# As a share of how far the rows lie from their mean. Short types round much, but a wrong layout gives 1.
_FURTHEST = 0.3
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # its multiples fall evenly over a row, whatever the row's shape


class RowMarks(NamedTuple):
    """The same few elements of each row of a tensor."""

    shape: tuple[int, ...]  # of a row
    values: Tensor


def marks_of(tensor: Tensor) -> RowMarks:
    shape = tuple(tensor.shape[1:])
    if math.prod(shape) <= _WIDEST:
        values = tensor.reshape(len(tensor), math.prod(shape))
    else:
        index: list[Any] = [places.to(tensor.device) for places in _places_in(shape)]
        values = tensor[:, *index]
    values = values[:, : max(4, _MOST_ELEMENTS // (len(tensor) or 1))].detach()
    values = values.abs() if values.is_complex() else values
    return RowMarks(shape, values.to("cpu", torch.float32, copy=True).nan_to_num_(0, 0, 0))


@lru_cache(256)
def _places_in(shape: tuple[int, ...]) -> list[Tensor]:
    flat = (np.arange(1, _WIDEST + 1) * _GOLDEN_RATIO % 1 * math.prod(shape)).astype(np.int64)
    return [torch.tensor(places) for places in np.unravel_index(flat, shape)]


def trace_rows(
    own: RowMarks, parts: Mapping[Source, RowMarks], known: Iterable[RowLayout | None] = ()
) -> RowLayout | None:
    """Return the one layout in which a tensor's rows are the ranks', if their values show it.

    The usual ways to unfold the `known` layouts come first, since they also settle rows that are equal.
    """
    compared = _compared(own, parts)
    if compared is None:
        return None
    mine, theirs = compared
    furthest = _FURTHEST * float((mine - mine.mean(0)).norm())
    sizes = {source: len(part.values) for source, part in parts.items()}
    fitting = {}
    for layout in _usual_layouts(sizes, filter(None, known)):
        if layout.length == len(mine) and (theirs[layout.order] - mine).norm() < furthest:
            fitting[tuple(layout.order.tolist())] = layout
    if len(fitting) == 1:
        return fitting.popitem()[1]
    if fitting or len(mine) != len(theirs) or len(theirs) > _MOST_ROWS_SEARCHED:
        return None
    order = torch.cdist(mine, theirs).argmin(1)
    if len(order.unique()) == len(order) and (theirs[order] - mine).norm() < furthest:
        return RowLayout(order, sizes)
    return None


def distance(own: RowMarks, parts: Mapping[Source, RowMarks], layout: RowLayout) -> float | None:
    """Return how far a tensor's rows are from the ranks' in a layout, or None if they have other shapes."""
    if {source: len(part.values) for source, part in parts.items()} != layout.sizes:
        return None
    compared = _compared(own, {source: parts[source] for source in layout.sizes})
    if compared is None or len(own.values) != layout.length:
        return None
    mine, theirs = compared
    return float((theirs[layout.order] - mine).norm() / (mine.norm() or 1))


def _compared(own: RowMarks, parts: Mapping[Source, RowMarks]) -> tuple[Tensor, Tensor] | None:
    """Return the twin's marks, and the ranks' one after another."""
    every: Sequence[RowMarks] = [own, *parts.values()]
    if not parts or any(marks.shape != own.shape or not marks.values.numel() for marks in every):
        return None
    width = min(marks.values.shape[1] for marks in every)
    theirs = torch.cat([part.values[:, :width] for part in parts.values()])
    return own.values[:, :width].double(), theirs.double()


def _usual_layouts(sizes: Mapping[Source, int], known: Iterable[RowLayout]) -> Iterator[RowLayout]:
    """Yield the layouts of stacked views and of adjacent rows, for ranks' tensors of these lengths."""
    for batch in known:
        each = sum(sizes.values()) // (sum(batch.sizes.values()) or 1)
        if list(sizes.items()) == [(source, each * size) for source, size in batch.sizes.items()]:
            yield from (batch.unfolded(views, each // views) for views in _divisors(each))
    for views in _divisors(math.gcd(*sizes.values())):
        yield RowLayout.joined({source: size // views for source, size in sizes.items()}).unfolded(views, 1)


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, min(number, _MOST_VIEWS) + 1) if not number % divisor]
