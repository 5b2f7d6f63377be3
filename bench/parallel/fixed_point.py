"""The arithmetic of `reduction=exact`: sums that have no rounding, and so no order.

A gradient becomes a whole number of grid steps, held in a float64. Whole numbers add exactly up to
2**53, in any order and any grouping, and unlike an integer type a float64 carries NaN and infinity.
"""

import torch
from torch import Tensor

from bench.errors import RunFailure

GRID = 2.0**-36
_EXACT_UP_TO = 2**53


def to_grid(gradient: Tensor, terms: int, name: str) -> Tensor:
    """`gradient` in grid steps, as one of at most `terms` that will be summed."""
    wide = gradient.to(torch.float64, copy=True)
    limit = _EXACT_UP_TO * GRID / terms
    lowest, highest = (float(end) for end in wide.aminmax())
    if not -limit / 2 < lowest <= highest < limit / 2:  # near the edge, or not finite
        largest = float(wide.nan_to_num(0, 0, 0).abs().max())
        if largest >= limit or round(largest / GRID) * terms > _EXACT_UP_TO:
            raise RunFailure(
                f"reduction=exact cannot sum the gradient of {name}: it reaches {largest:.4g}, and {terms} "
                f"micro-batches stay exact only below {limit:.4g}. Lower lr, or use a larger batch_size."
            )
    # Adding zero turns -0.0 into 0.0, whose sign would depend on whether an idle rank took part.
    return wide.div_(GRID).round_().add_(0.0)


def mean_from_grid(total: Tensor, terms: int, dtype: torch.dtype) -> Tensor:
    # By a tensor, because a GPU would multiply by a number's rounded reciprocal.
    return total.mul(GRID).div_(total.new_full((), terms)).to(dtype)
