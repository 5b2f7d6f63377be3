"""What PowerSGD promises beyond conserving gradient plus residual.

Conservation alone is weak, because the residual is defined as whatever was not delivered. But what is
delivered is an orthogonal projection of the mean, so the mean residual must stand at right angles to it.
"""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from bench.system.collectives import all_gather_object

# On the cosine of that angle.
_TOLERANCE = 1e-3
# Below this norm, the epsilon that keeps PowerSGD from dividing by zero bends the projection.
_LEAST_NORM = 1e-10


def first_oblique(delivered: Sequence[Tensor | None], residuals: Sequence[Tensor | None]) -> int | None:
    """Collective. The first tensor that is not a projection, if there is one."""
    local = np.zeros((len(delivered), 3))
    for index, (gradient, residual) in enumerate(zip(delivered, residuals, strict=True)):
        if gradient is not None and residual is not None:
            kept, left = gradient.reshape(-1).double(), residual.double()
            local[index] = kept.dot(left).item(), kept.norm().item(), left.norm().item()
    overlap, kept_norm, left_norm = np.mean(all_gather_object(local.tolist()), axis=0).T
    oblique = np.flatnonzero(
        (np.abs(overlap) > _TOLERANCE * kept_norm * np.hypot(kept_norm, left_norm))
        & (kept_norm > _LEAST_NORM)
    )
    return int(oblique[0]) if len(oblique) else None
