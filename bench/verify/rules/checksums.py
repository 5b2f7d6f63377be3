"""The exchange on every step: a delivered tensor's checksum must be the mean of the ranks' checksums.

A checksum lets small errors through, but it covers every element and costs one pass over the gradient.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch

from bench.records import Cause
from bench.verify.bounds import Reduction, unit_roundoff
from bench.verify.causes.exchange import Mismatch, corruption, fitted_cause
from bench.verify.evidence import Hashes, RunEvidence
from bench.verify.ledger import Doubt, Stage, Violation
from bench.verify.sketch import Vector

# Under random signs a running sum stays near the norm, so even a plain loop over 32,749 elements errs by
# under this many roundings of norm times root of size: half for the ranks' checksums, half for the result's.
_ROUNDINGS_IN_SUMS = 512
# Sums err by far less than their worst case. When a cause is fitted, only this share of it is rounding.
_USUAL_ROUNDING = 0.01


class Checksums:
    """The rule on checksums. Its arrays have a row for each rank and a column for each trainable tensor."""

    def __init__(self, reduction: Reduction, sizes: Mapping[str, int], clip: float | None) -> None:
        self._reduction = reduction
        self._bound = reduction.bound
        self._names = list(sizes)
        self._sizes = np.array(list(sizes.values()), np.float64)
        self._clip = clip
        self._previous: list[Hashes] = []  # what each rank received in the last step

    def overflow(self, ranks: Sequence[RunEvidence]) -> Iterator[Doubt]:
        """End all checks once the ranks' own gradients have left the format's range."""
        norms = np.sum([evidence.sums.local_norms for evidence in ranks], axis=0)
        if self._reduction.may_overflow or (norms < self._bound.largest).all():
            return
        if not (np.isfinite(norms).all() and np.isfinite([e.sums.delivered for e in ranks]).all()):
            text = f"The gradients overflowed at step {ranks[0].step}, and nothing after it could be checked."
            yield Doubt(text, waives=tuple(Stage))

    @np.errstate(invalid="ignore")
    def __call__(self, ranks: Sequence[RunEvidence]) -> list[Violation]:
        hashes = [evidence.gradients for evidence in ranks]
        previous, self._previous = self._previous, hashes
        holders = self._reduction.sharding.gradient_ranks
        local, errors = self._measure(ranks, self._reduction)
        shares = np.nan_to_num(np.abs(errors), nan=np.inf)
        if shares.max() <= 1 and all(of_rank == hashes[n % holders] for n, of_rank in enumerate(hashes)):
            return []

        columns = [[of_rank.get(name) for of_rank in hashes] for name in self._names]
        are_wrong = shares.max(axis=0) > 1
        index = next(n for n, got in enumerate(columns) if are_wrong[n] or got[holders:] != got[:-holders])
        name = self._names[index]
        rank = _culprit(columns[index], shares[:, index])
        wrong = int((shares[rank] > 1).sum())
        mismatch = Mismatch(
            ranks[0].step,
            rank,
            name,
            received=columns[index],
            received_before=previous[rank].get(name) if previous else None,
            everywhere=wrong > len(columns) / 2,  # a checksum may miss a tensor or two
            divisor=self._reduction.divisor,
            clip=self._clip,
            holders=holders,
        )
        if mismatch.is_stale or wrong > 1:
            found = fitted_cause(mismatch, np.vstack([local, errors[rank]]), _USUAL_ROUNDING, len(columns))
            if found:
                return [found]
        if not mismatch.ranks_agree or not np.isfinite(errors[rank, index]):
            return [corruption(mismatch, name)]
        seen = f"the checksum of {name} shows that its gradient is not the mean over the ranks."
        remedy = "This step was not replayed: use check=every_step to learn more."
        return [mismatch.violation(Cause.UNEXPLAINED, seen, remedy)]

    @np.errstate(invalid="ignore")
    def kept_by_each(self, ranks: Sequence[RunEvidence]) -> Iterator[Violation]:
        """The rule for local SGD, in place of the mean: each rank must be left with its own gradient."""
        for rank, evidence in enumerate(ranks):
            _, (errors,) = self._measure([evidence], replace(self._reduction, divisor=1))
            for index in np.flatnonzero(~(np.abs(errors) <= 1)):
                yield not_its_own(evidence.step, rank, self._names[index])

    def _measure(self, ranks: Sequence[RunEvidence], reduction: Reduction) -> tuple[Vector, Vector]:
        """Return the ranks' own checksums and the delivered ones' errors, in units of their bounds."""
        holders = reduction.sharding.gradient_ranks
        local = np.array([evidence.sums.local for evidence in ranks])
        delivered = np.array([evidence.sums.delivered for evidence in ranks])
        # Each rank answers for the copy of which it holds a shard.
        delivered = delivered.reshape(-1, holders, len(self._names)).sum(1).repeat(holders, 0)
        errors = delivered - local.sum(0) / reduction.divisor

        norms = np.sum([(e.sums.local_norms, e.sums.residual_norms) for e in ranks], axis=(0, 1))
        # The sum of a tensor's magnitudes is at most its norm times the root of its size.
        magnitude = norms * np.sqrt(self._sizes) / reduction.divisor
        # Elements whose squares underflow are missing from the norms.
        unseen = self._sizes * torch.finfo(reduction.dtype).tiny ** 0.5
        roundings = _ROUNDINGS_IN_SUMS + max(len(evidence.samples) for evidence in ranks)
        relative = self._bound.relative + roundings * unit_roundoff(reduction.dtype)
        allowed = relative * (magnitude + unseen) + self._sizes * self._bound.absolute
        is_judged = norms < self._bound.largest if reduction.may_overflow else True
        return np.where(is_judged, local / allowed, 0), np.where(is_judged, errors / allowed, 0)


def not_its_own(step: int, rank: int, name: str) -> Violation:
    seen = f"rank {rank}'s optimizer got another gradient of {name} than the rank's own."
    remedy = "Local SGD exchanges only weights."
    return Violation(Stage.EXCHANGE, Cause.CORRUPT_GRADIENT, step, rank, name, seen, remedy)


def _culprit(hashes: Sequence[int | None], shares: Vector) -> int:
    """Return the first rank whose checksum is off; or else the one in the minority, or furthest off."""
    if (shares > 1).any():
        return int((shares > 1).argmax())
    votes = Counter(hashes)
    return min(range(len(shares)), key=lambda rank: (votes[hashes[rank]], -shares[rank]))
