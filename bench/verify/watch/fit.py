"""Measures the gradient that reached the optimizer against the float64 mean of the ranks' own.

A script may unscale or clip it on the way. So each element need only be the mean times a factor that its
tensor shares, or the tensor's largest magnitude. `rules.scale` judges afterwards what the factor may be.
"""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from bench.verify.bounds import Reduction
from bench.verify.elementwise import Flat, packed
from bench.verify.evidence import FactorFit
from bench.verify.watch.gradients import StepGradients
from bench.verify.watch.meeting import Meeting

_BLOCK_ELEMENTS = 1 << 22
# Where the mean stands less than this many bounds above rounding, it cannot show a factor.
_LEAST_SIGNAL = 30

# A tensor's name, and some of its elements.
Block = tuple[str, range]


def fit_factors(gradients: StepGradients, reduction: Reduction, meeting: Meeting) -> Iterator[FactorFit]:
    """Yield a fit for each block of a tensor, unless it is right and all but zero. All ranks must call it."""
    delivered, bound = gradients.delivered, reduction.bound
    tops = {name: float(g.abs().max()) for name, g in delivered.items() if g is not None and g.numel()}
    blocks = [
        (name, range(start, min(size, start + _BLOCK_ELEMENTS)))
        for name, size in gradients.sizes.items()
        for start in range(0, size, _BLOCK_ELEMENTS)
    ]
    # Small tensors travel together, since the ranks must meet before each message.
    for bucket in packed(blocks, lambda block: len(block[1]), _BLOCK_ELEMENTS):
        local = torch.stack([_read(gradients.sums, bucket), _read(gradients.magnitudes, bucket)])
        means = meeting.all_reduce(local).div_(reduction.divisor).split([len(span) for _, span in bucket], 1)
        for (name, span), (mean, magnitude) in zip(bucket, means, strict=True):
            allowed = magnitude * bound.relative + bound.absolute
            got = _read(delivered, [(name, span)])
            if not ((got - mean).abs() <= allowed).all():
                yield FactorFit(name, *_fit(got, mean, allowed, tops.get(name, 0), reduction.divisor))
            elif (mean / allowed).norm() >= _LEAST_SIGNAL:
                yield FactorFit(name, 1)


def _read(tensors: Mapping[str, Tensor | None], blocks: list[Block]) -> Tensor:
    flats = ((Flat([tensors.get(name)], [span.stop], torch.float64), span) for name, span in blocks)
    return torch.cat([flat.read(span.start, len(span)) for flat, span in flats])


def _fit(got: Tensor, mean: Tensor, allowed: Tensor, top: float, ranks: int) -> tuple[float | None, float]:
    """Return the factor that takes the mean to `got`, and its precision. Elements at `top` may be clamped."""
    at_top = (got.abs() == top) & (got * mean > 0)
    # A factor above 1 takes smaller elements to the top too.
    for clamped in (at_top & (mean.abs() > top), at_top):
        weighted = (mean / allowed).masked_fill(clamped, 0)
        signal = float(weighted.norm())
        if signal < _LEAST_SIGNAL:
            return (1, math.inf) if (got.abs() <= ranks * (mean.abs() + allowed)).all() else (None, 0)
        factor = float(weighted.dot(got / allowed)) / signal**2
        slack = 2 * abs(factor) * allowed + torch.finfo(torch.float32).tiny
        fits = ((got - factor * mean).abs() <= slack) | (clamped & (factor * mean.abs() >= top))
        if math.isfinite(factor) and fits.all():
            return factor, max(1e-6, 4 / signal)
    return None, 0
