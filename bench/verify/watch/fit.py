"""The gradient that reached the optimizer, against the float64 mean of the ranks' own.

A script may unscale or clip it on the way. So each element need only be the mean times a factor that its
tensor shares, or the tensor's largest magnitude. What the factor may be is judged afterwards.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from bench.verify.bounds import Reduction
from bench.verify.elementwise import Flat
from bench.verify.evidence import Fit
from bench.verify.watch.gradients import Gradients
from bench.verify.watch.rendezvous import Rendezvous

_BLOCK_ELEMENTS = 1 << 22
# Where the mean stands less than this many bounds above rounding, it cannot show a factor.
_LEAST_SIGNAL = 30


class _Block(NamedTuple):
    tensor: str
    start: int
    length: int


def fit_factors(gradients: Gradients, reduction: Reduction, rendezvous: Rendezvous) -> Iterator[Fit]:
    """Collective. One for each block of a tensor, unless it is the mean and that is all but zero."""
    delivered, bound = gradients.delivered, reduction.bound
    tops = {name: float(g.abs().max()) for name, g in delivered.items() if g is not None and g.numel()}
    for bucket in _buckets(gradients.sizes):
        local = torch.stack([_read(gradients.sums, bucket), _read(gradients.magnitudes, bucket)])
        means = (
            rendezvous.all_reduce(local).div_(reduction.divisor).split([block.length for block in bucket], 1)
        )
        for block, (mean, magnitude) in zip(bucket, means, strict=True):
            allowed, got = magnitude * bound.relative + bound.absolute, _read(delivered, [block])
            if not ((got - mean).abs() <= allowed).all():
                yield Fit(
                    block.tensor, *_fit(got, mean, allowed, tops.get(block.tensor, 0), reduction.divisor)
                )
            elif (mean / allowed).norm() >= _LEAST_SIGNAL:
                yield Fit(block.tensor, 1)


def _buckets(sizes: Mapping[str, int]) -> Iterator[list[_Block]]:
    """Small tensors travel together, since the ranks must meet before each message."""
    bucket: list[_Block] = []
    room = _BLOCK_ELEMENTS
    for name, size in sizes.items():
        for start in range(0, size, _BLOCK_ELEMENTS):
            if (length := min(_BLOCK_ELEMENTS, size - start)) > room:
                yield bucket
                bucket, room = [], _BLOCK_ELEMENTS
            bucket.append(_Block(name, start, length))
            room -= length
    if bucket:
        yield bucket


def _read(tensors: Mapping[str, Tensor | None], blocks: list[_Block]) -> Tensor:
    flats = (Flat([tensors.get(name)], [start + length], torch.float64) for name, start, length in blocks)
    return torch.cat([flat.read(*block[1:]) for flat, block in zip(flats, blocks, strict=True)])


def _fit(got: Tensor, mean: Tensor, allowed: Tensor, top: float, ranks: int) -> tuple[float | None, float]:
    at_top = (got.abs() == top) & (got * mean > 0)
    # A factor above 1 takes smaller elements to the top too.
    for clamped in (at_top & (mean.abs() > top), at_top):
        weighted = (mean / allowed).masked_fill(clamped, 0)
        if (signal := float(weighted.norm())) < _LEAST_SIGNAL:
            return (1, math.inf) if (got.abs() <= ranks * (mean.abs() + allowed)).all() else (None, 0)
        factor = float(weighted.dot(got / allowed)) / signal**2
        slack = 2 * abs(factor) * allowed + torch.finfo(torch.float32).tiny
        fits = ((got - factor * mean).abs() <= slack) | (clamped & (factor * mean.abs() >= top))
        if math.isfinite(factor) and fits.all():
            return factor, max(1e-6, 4 / signal)
    return None, 0
