"""The exchange on every step: a delivered tensor's checksum must be the mean of the ranks' checksums.

A checksum lets small errors through, but it covers every element and costs one pass over the gradient.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from bench.records import Cause, Finding
from bench.verify.bounds import unit_roundoff
from bench.verify.diagnosis import Scene, corruption, fitted_cause
from bench.verify.evidence import Evidence
from bench.verify.reference import Reference

# Under random signs a running sum stays near the norm, so even a plain loop over 32,749 elements errs by
# under this many roundings of norm times root of size: half for the ranks' checksums, half for the result's.
_ROUNDINGS_IN_SUMS = 512


class Checksums:
    def __init__(self, reference: Reference, names: Sequence[str], sizes: Sequence[int]) -> None:
        self._reference = reference
        self._names = names
        self._sizes = np.array(sizes, np.float64)
        self._previous: list[list[int | None]] = []
        promise = reference.promise
        self._bound = promise.bound
        self._in_sums = _ROUNDINGS_IN_SUMS * unit_roundoff(promise.dtype)
        # Elements whose squares underflow are missing from the norms.
        self._unseen = self._sizes * torch.finfo(promise.dtype).tiny ** 0.5

    def overflows(self, ranks: Sequence[Evidence]) -> bool:
        """Whether the ranks' own gradients had left the range of the format, so that nothing can be said."""
        norms = np.sum([evidence.local_norms for evidence in ranks], axis=0)
        if (norms < self._bound.largest).all():
            return False
        return not (np.isfinite(norms).all() and np.isfinite([e.delivered_sums for e in ranks]).all())

    def finding(self, ranks: Sequence[Evidence]) -> Finding | None:
        divisor, bound = self._reference.promise.divisor, self._bound
        local = np.array([evidence.local_sums for evidence in ranks])
        # The sum of a tensor's magnitudes is at most its norm times the root of its size.
        magnitude = np.sum([(e.local_norms, e.residual_norms) for e in ranks], axis=(0, 1)) * np.sqrt(
            self._sizes
        )
        accumulations = max(len(evidence.drawn) for evidence in ranks)
        relative = bound.relative + self._in_sums * (1 + accumulations / _ROUNDINGS_IN_SUMS)
        allowed = relative * (magnitude / divisor + self._unseen) + self._sizes * bound.absolute
        errors = np.array([evidence.delivered_sums for evidence in ranks]) - local.sum(0) / divisor
        shares = np.nan_to_num(np.abs(errors) / allowed, nan=np.inf)
        prints = [evidence.delivered for evidence in ranks]
        previous, self._previous = self._previous, prints
        if shares.max() <= 1 and all(own == prints[0] for own in prints):
            return None

        columns = list(zip(*prints, strict=True))
        index = next(n for n, column in enumerate(columns) if shares[:, n].max() > 1 or len(set(column)) > 1)
        rank = _culprit(columns[index], shares[:, index])
        scene = Scene.of(
            self._reference,
            ranks[0].step,
            rank,
            self._names[index],
            received=columns[index],
            received_before=previous[rank][index] if previous else None,
            # A checksum may miss a tensor or two.
            everywhere=bool((shares[rank] > 1).sum() > len(columns) / 2),
        )
        if scene.is_stale or (shares[rank] > 1).sum() > 1:
            rows = np.vstack([local, errors[rank]]) / allowed
            # Sums err by far less than their worst case, which is what `allowed` is.
            if found := fitted_cause(scene, rows @ rows.T, 0.01, len(columns), norms=None):
                return found
        if not scene.ranks_agree or not np.isfinite(errors[rank, index]):
            return corruption(scene, scene.tensor)
        return scene.finding(
            Cause.UNEXPLAINED,
            f"the checksum of {scene.tensor} shows that its gradient is not the mean over the ranks. "
            "This step was not replayed: use check=every_step to learn more.",
        )


def _culprit(fingerprints: Sequence[int | None], shares: NDArray[np.float64]) -> int:
    """The first rank whose checksum is off; or else the one in the minority, or furthest from the mean."""
    if (shares > 1).any():
        return int((shares > 1).argmax())
    votes = Counter(fingerprints)
    return min(range(len(shares)), key=lambda rank: (votes[fingerprints[rank]], -shares[rank]))
