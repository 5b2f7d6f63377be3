"""The exchange on every step: a delivered tensor's checksum must be the mean of the ranks' checksums.

A checksum lets small errors through, but it covers every element and costs one pass over the gradient.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from bench.records import Cause
from bench.verify.bounds import Reduction, unit_roundoff
from bench.verify.diagnosis import Mismatch, corruption, fitted_cause
from bench.verify.evidence import Evidence, Hashes
from bench.verify.observations import Doubt, Stage, Violation

# Under random signs a running sum stays near the norm, so even a plain loop over 32,749 elements errs by
# under this many roundings of norm times root of size: half for the ranks' checksums, half for the result's.
_ROUNDINGS_IN_SUMS = 512


class Checksums:
    def __init__(self, reduction: Reduction, sizes: Mapping[str, int], clip: float | None) -> None:
        self._names = list(sizes)
        self._sizes = np.array(list(sizes.values()), np.float64)
        self._divisor, self._bound, self._clip = reduction.divisor, reduction.bound, clip
        self._in_sums = _ROUNDINGS_IN_SUMS * unit_roundoff(reduction.dtype)
        # Elements whose squares underflow are missing from the norms.
        self._unseen = self._sizes * torch.finfo(reduction.dtype).tiny ** 0.5
        self._may_overflow = reduction.may_overflow
        self._holders = reduction.sharding.gradient_ranks
        self._previous: list[Hashes] = []

    def overflow(self, ranks: Sequence[Evidence]) -> Iterator[Doubt]:
        """Once the ranks' own gradients have left the format's range, nothing can be said."""
        sums = [evidence.sums for evidence in ranks if evidence.sums]
        norms = np.sum([of_rank.local_norms for of_rank in sums], axis=0)
        if self._may_overflow or (norms < self._bound.largest).all():
            return
        if not (np.isfinite(norms).all() and np.isfinite([of_rank.delivered for of_rank in sums]).all()):
            text = f"The gradients overflowed at step {ranks[0].step}, and nothing after it could be checked."
            yield Doubt(text, waives=tuple(Stage))

    @np.errstate(invalid="ignore")
    def __call__(self, ranks: Sequence[Evidence]) -> Iterator[Violation]:
        sums = [evidence.sums for evidence in ranks if evidence.sums]
        local = np.array([of_rank.local for of_rank in sums])
        # The sum of a tensor's magnitudes is at most its norm times the root of its size.
        norms = np.sum([(of_rank.local_norms, of_rank.residual_norms) for of_rank in sums], axis=(0, 1))
        magnitude = norms * np.sqrt(self._sizes)
        accumulations = max(len(evidence.samples) for evidence in ranks)
        relative = self._bound.relative + self._in_sums * (1 + accumulations / _ROUNDINGS_IN_SUMS)
        allowed = relative * (magnitude / self._divisor + self._unseen) + self._sizes * self._bound.absolute
        holders, delivered = self._holders, np.array([of_rank.delivered for of_rank in sums])
        # Each rank answers for the copy of which it holds a shard.
        delivered = delivered.reshape(-1, holders, len(self._names)).sum(1).repeat(holders, 0)
        errors = delivered - local.sum(0) / self._divisor
        shares = np.nan_to_num(np.abs(errors) / allowed, nan=np.inf)
        if self._may_overflow:
            overflowed = ~(norms < self._bound.largest)
            shares[:, overflowed], local[:, overflowed], errors[:, overflowed], allowed[overflowed] = (
                0,
                0,
                0,
                1,
            )
        hashes = [evidence.gradients for evidence in ranks]
        previous, self._previous = self._previous, hashes
        if shares.max() <= 1 and all(of_rank == hashes[n % holders] for n, of_rank in enumerate(hashes)):
            return

        columns = [[of_rank.get(name) for of_rank in hashes] for name in self._names]
        index = next(
            n for n, c in enumerate(columns) if shares[:, n].max() > 1 or c[holders:] != c[:-holders]
        )
        rank, name = _culprit(columns[index], shares[:, index]), self._names[index]
        mismatch = Mismatch(
            ranks[0].step,
            rank,
            name,
            received=columns[index],
            received_before=previous[rank].get(name) if previous else None,
            everywhere=bool(
                (shares[rank] > 1).sum() > len(columns) / 2
            ),  # a checksum may miss a tensor or two
            divisor=self._divisor,
            clip=self._clip,
            holders=holders,
        )
        found = None
        if mismatch.is_stale or (shares[rank] > 1).sum() > 1:
            rows = np.vstack([local, errors[rank]]) / allowed
            # Sums err by far less than their worst case, which is what `allowed` is.
            found = fitted_cause(mismatch, rows @ rows.T, 0.01, len(columns), norms=None)
        if found:
            yield found
        elif not mismatch.ranks_agree or not np.isfinite(errors[rank, index]):
            yield corruption(mismatch, name)
        else:
            yield mismatch.violation(
                Cause.UNEXPLAINED,
                f"the checksum of {name} shows that its gradient is not the mean over the ranks.",
                "This step was not replayed: use check=every_step to learn more.",
            )


def _culprit(fingerprints: Sequence[int | None], shares: NDArray[np.float64]) -> int:
    """The first rank whose checksum is off; or else the one in the minority, or furthest from the mean."""
    if (shares > 1).any():
        return int((shares > 1).argmax())
    votes = Counter(fingerprints)
    return min(range(len(shares)), key=lambda rank: (votes[fingerprints[rank]], -shares[rank]))
