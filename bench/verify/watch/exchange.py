"""Holds the gradient that reached a watched optimizer against the float64 mean of the ranks' own.

A script may unscale or clip it on the way. So each element need only be the mean times a factor that its
tensor shares, or the tensor's largest magnitude, and `rules.scale` judges what the factor may be. If no
factor fits, `causes.exchange` says why. Shards are first joined, so that the rules for whole tensors apply.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from bench.probe.hooks import Unwatchable
from bench.probe.parallelized import strategies
from bench.records import Cause
from bench.verify.bounds import Reduction, unit_roundoff
from bench.verify.causes import exchange as causes
from bench.verify.causes.exchange import Mismatch
from bench.verify.causes.twin import PARALLELIZE_ALL
from bench.verify.elementwise import Exchange, Gradients, packed
from bench.verify.evidence import FactorFit, Hashes, WatchEvidence
from bench.verify.ledger import Doubt, Stage, Streak, Violation
from bench.verify.rules.scale import ScaleRule, StepLosses
from bench.verify.watch.gradients import StepGradients
from bench.verify.watch.meeting import Meeting

# These causes also fit what a script may mean to do to the mean.
_VAGUE = (Cause.UNEXPLAINED, Cause.CORRUPT_GRADIENT, Cause.UNEQUAL_WEIGHTING, Cause.GRADIENT_SCALE)
_STEPS_WITHOUT_A_GRADIENT = 32
# The bound grows with the ranks and passes. From here on it would pass half the mean for the whole.
_USELESS_BOUND = 0.5
_BLOCK_ELEMENTS = 1 << 22
# Where the mean stands less than this many bounds above rounding, it cannot show a factor.
_LEAST_SIGNAL = 30

_Report = tuple[Violation, int, float]  # a rank's diagnosis, its wrong elements, and the largest weight


class ScaledExchangeCheck:
    """Checks one optimizer's exchanges. Unlike our own loop, a script may unscale or clip the mean."""

    def __init__(self, meeting: Meeting, compressed_to: torch.dtype | None) -> None:
        self.scale = ScaleRule()
        self.gone = Streak(_STEPS_WITHOUT_A_GRADIENT, "A script may mean to skip a batch so.")
        self.widest_bound = 0.0  # so far, relative to the mean of the magnitudes
        self._meeting = meeting
        self._compressed_to = compressed_to

    def check(self, own: StepGradients, ranks: Sequence[WatchEvidence]) -> list[Violation | Doubt]:
        """Return what is wrong with one step's exchange. All ranks must call it, and get the same."""
        step = ranks[0].step
        losses = StepLosses(ranks)
        reduction = self._reduction(own, losses)
        self.widest_bound = max(self.widest_bound, reduction.bound.relative)
        my_shards = _my_shards(own, ranks)
        if own.sharded:  # the sketches of a tensor's shards add up to the tensor's
            sketches = self._meeting.all_reduce(my_shards.clone()).split([own.sizes[n] for n in own.sharded])
            own.delivered |= zip(own.sharded, sketches, strict=True)
        fits = self._meeting.all_gather("fits", list(self._fit_factors(own, reduction)), list[FactorFit])

        def mismatch(rank: int, tensor: str) -> Mismatch:
            changed = {fit.tensor for fit in fits[rank] if fit.factor is None or fit.precision}
            received = [evidence.gradients.get(tensor) for evidence in ranks]
            return Mismatch(step, rank, tensor, received, len(changed) > len(own.sizes) / 2, len(ranks))

        misfits = [[fit.tensor for fit in of_rank if fit.factor is None] for of_rank in fits]
        if any(misfits):
            where = next(mismatch(rank, tensors[0]) for rank, tensors in enumerate(misfits) if tensors)
            clipped = self._clipped_apart(own, my_shards, reduction, where, losses) if own.sharded else None
            if clipped:
                return [clipped]
            found = self._diagnose(own, reduction, where, losses)
            return [_allowing_for_intent(found, where, on_every_rank=all(misfits))]

        wrong = self.scale.first_wrong(fits[0], losses)
        if not wrong:
            decided = self.gone.add(None, step)
            if reduction.bound.relative >= _USELESS_BOUND:
                seen = f"The rounding of so many terms in {reduction.compressed_to} could hide a mistake."
                decided.append(Doubt(f"{seen} Exchange the gradients in float32.", Stage.EXCHANGE))
            return decided
        tensor, factor = wrong
        where = mismatch(0, tensor)
        if factor:
            return [causes.wrong_scale(where, factor, len(ranks))]
        seen = f"{where.subject} is gone when the optimizer steps."
        remedy = "Zero gradients only after the update."
        return self.gone.add(where.violation(Cause.GRADIENT_SCALE, seen, remedy, factor=0), step)

    def relative_error(self, own: StepGradients, ranks: int) -> float:
        """Return how far the delivered gradient is from the mean, by the factor that suits it best.

        That is the sine of their angle, since the script may have unscaled or clipped what was delivered.
        """
        sums, got = (own.flat(tensors, own.sizes) for tensors in (own.sums, own.delivered))
        total, products = sum(own.sizes.values()), torch.zeros(2, 2, dtype=torch.float64)
        for start in range(0, total, _BLOCK_ELEMENTS):
            length = min(_BLOCK_ELEMENTS, total - start)
            mean = self._meeting.all_reduce(sums.read(start, length).clone()) / ranks
            both = torch.stack([mean, got.read(start, length)])
            products += both @ both.T
        (of_mean, shared), (_, of_got) = self._meeting.all_gather("error", products.tolist(), Any)[0]
        if shared <= 0:
            return 1.0 if of_mean else 0.0
        return math.sqrt(max(0, 1 - shared**2 / (of_mean * of_got)))

    def check_likeness(self, ranks: Sequence[WatchEvidence], error: float) -> list[Violation | Doubt]:
        """Return what is wrong with an exchange that only approximates: all must get one useful gradient."""
        first = ranks[0]
        for rank, evidence in enumerate(ranks):
            for name in first.gradients:
                if evidence.gradients.get(name) != first.gradients[name]:
                    seen = f"the gradient of {name} differs between the ranks when the optimizer steps."
                    return [Violation(Stage.EXCHANGE, Cause.UNEXPLAINED, first.step, rank, name, seen)]
        seen = f"At step {first.step} the lossy exchange delivered nothing of the mean gradient."
        return [Doubt(seen, Stage.EXCHANGE)] if error >= 1 else []

    def _reduction(self, gradients: StepGradients, losses: StepLosses) -> Reduction:
        """Return the exchange that rounds as much as the script's may, since a script declares none."""
        types = [*gradients.dtypes, *gradients.mixed_precision, self._compressed_to or torch.float64]
        coarsest = max(types, key=unit_roundoff)
        wide = torch.promote_types(coarsest, torch.float32)
        # Each pass may have had an exchange of its own, and unscaling and clipping round too.
        terms = (losses.ranks + 1) * losses.passes + 2
        return Reduction(wide, terms, losses.ranks, compressed_to=None if wide == coarsest else coarsest)

    def _fit_factors(self, own: StepGradients, reduction: Reduction) -> Iterator[FactorFit]:
        """Yield a fit for each block of a tensor, unless it is right and all but zero."""
        tops = {n: float(g.abs().max()) for n, g in own.delivered.items() if g is not None and g.numel()}
        sums, magnitudes, got = (own.flat(x, own.sizes) for x in (own.sums, own.magnitudes, own.delivered))
        blocks = [
            (name, span[start : start + _BLOCK_ELEMENTS])
            for name, span in zip(own.sizes, sums.held, strict=True)
            for start in range(0, len(span), _BLOCK_ELEMENTS)
        ]
        bound = reduction.bound
        # Small tensors travel together, since the ranks must meet before each message.
        for bucket in packed(blocks, lambda block: len(block[1]), _BLOCK_ELEMENTS):
            lengths = [len(span) for _, span in bucket]
            local = torch.stack([flat.read(bucket[0][1].start, sum(lengths)) for flat in (sums, magnitudes)])
            means = self._meeting.all_reduce(local).div_(reduction.divisor).split(lengths, 1)
            for (name, span), (mean, magnitude) in zip(bucket, means, strict=True):
                allowed = magnitude * bound.relative + bound.absolute
                block = got.read(span.start, len(span))
                if not ((block - mean).abs() <= allowed).all():
                    yield FactorFit(name, *_fit(block, mean, allowed, tops.get(name, 0), reduction.divisor))
                elif (mean / allowed).norm() >= _LEAST_SIGNAL:
                    yield FactorFit(name, 1)

    def _clipped_apart(
        self, own: StepGradients, mine: Tensor, reduction: Reduction, where: Mismatch, losses: StepLosses
    ) -> Violation | None:
        """Gather a sample of each rank's shards, to see whether each has clipped them by their own norm."""
        stride = 1 + len(mine) * losses.ranks // _BLOCK_ELEMENTS
        local = torch.stack([_sketches(own, own.sums), _sketches(own, own.magnitudes)])
        mean, magnitude = self._meeting.all_reduce(local)[:, ::stride].numpy() / losses.ranks
        shards = np.array(self._meeting.all_gather("shards", mine[::stride].tolist(), list[float]))
        allowed = magnitude * reduction.bound.relative + reduction.bound.absolute
        return causes.shards_clipped_apart(where, shards * losses.loss.by_scaler / allowed, mean / allowed)

    def _diagnose(
        self, own: StepGradients, reduction: Reduction, where: Mismatch, losses: StepLosses
    ) -> Violation:
        """Diagnose as for a run: first as if unscaled, then as if clipped by the ranks' largest weight."""
        delivered = own.flat(own.delivered, own.sizes, reduction.dtype)
        factor = 1 / losses.loss.by_scaler
        attempts: list[tuple[bool, int, Violation]] = []
        for _ in range(2):
            local = own.flat({name: factor * g for name, g in own.sums.items()}, own.sizes, reduction.dtype)
            with self._meeting.together():
                errors = Exchange([local], delivered, reduction).inspect()
            clip, largest = causes.infer_clipping(errors, losses.ranks)
            wrong = sum(tensor.wrong for tensor in errors)
            found = causes.corruption(where, where.tensor)
            if wrong and dist.get_rank() == where.rank:
                found = causes.diagnose(replace(where, clip=clip), errors)
            if found.cause == Cause.NOT_REDUCED and any(s.maker == "bench.parallelize" for s in strategies()):
                found = replace(found, remedy=PARALLELIZE_ALL)
            if found.cause == Cause.PRECISION_LOSS and not _is_rounded(own.delivered[where.tensor]):
                found = causes.corruption(where, where.tensor)
            reports: list[_Report] = self._meeting.all_gather("diagnosis", (found, wrong, largest), _Report)
            found, wrong, largest = reports[where.rank]
            if found.cause not in _VAGUE:
                return found
            attempts.append((found.cause == Cause.GRADIENT_SCALE, wrong, found))
            factor *= largest
        # A factor may be meant, so any other cause is preferred, and then the fewest wrong elements.
        return min(attempts, key=lambda attempt: attempt[:2])[2]


def with_whole_hashes(ranks: Sequence[WatchEvidence]) -> list[WatchEvidence]:
    """Replace each shard's hash, so that two ranks differ only if one differs from a rank with its shard."""

    def joined(hashes: list[Hashes]) -> list[Hashes]:
        wholes = [dict(of_rank) for of_rank in hashes]
        for name in ranks[0].spans:
            firsts = {span: hashes[rank].get(name, 0) for span, rank in _first_holders(ranks, name).items()}
            total = sum(firsts.values())
            for evidence, of_rank in zip(ranks, wholes, strict=True):
                whole = total - firsts[evidence.spans[name]] + of_rank.get(name, 0)
                if whole:
                    of_rank[name] = whole
        return wholes

    weights, gradients = joined([e.weights for e in ranks]), joined([e.gradients for e in ranks])
    return [replace(e, weights=w, gradients=g) for e, w, g in zip(ranks, weights, gradients, strict=True)]


def _first_holders(ranks: Sequence[WatchEvidence], tensor: str) -> dict[tuple[int, int], int]:
    """Return the lowest rank that holds each distinct shard of a tensor."""
    return {evidence.spans[tensor]: rank for rank, evidence in reversed(list(enumerate(ranks)))}


def _my_shards(own: StepGradients, ranks: Sequence[WatchEvidence]) -> Tensor:
    """Return the sketches of this rank's delivered shards, with zeros for those that a lower rank has too."""
    mine = {}
    for name, elements in own.sharded.items():
        holders = _first_holders(ranks, name)
        if sum(length for _, length in holders) != elements:
            raise Unwatchable(f"the shards of {name} do not make up one tensor, as in subgroups.")
        if dist.get_rank() in holders.values():
            mine[name] = own.delivered[name]
    return _sketches(own, mine)


def _sketches(own: StepGradients, tensors: Gradients) -> Tensor:
    """Return those of the tensors that are sketches, end to end."""
    flat = own.flat(tensors, own.sharded)
    return flat.read(0, flat.edges[-1])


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


def _is_rounded(gradient: Tensor | None) -> bool:
    """Return whether it lacks the low bits, as after compression but not after equally faint noise."""
    if gradient is None:
        return False
    coarser = torch.float32 if gradient.dtype == torch.float64 else torch.float16
    mantissas = gradient.frexp().mantissa
    return torch.equal(mantissas, mantissas.to(coarser).to(mantissas.dtype))


def _allowing_for_intent(found: Violation, where: Mismatch, on_every_rank: bool) -> Violation | Doubt:
    """Soften a diagnosis, since a script may do what it likes to the mean if all ranks do the same."""
    if where.ranks_agree and found.cause in _VAGUE:
        changed = replace(found, seen=f"{where.subject} is the same on all ranks, but is not their mean.")
        ways = "noise, masks, weights for the ranks or clipping in between"
        return changed.as_doubt(f"The script may mean to change it, as by {ways}.")
    if not where.ranks_agree and found.cause in (Cause.MISSING_RANK, Cause.UNEQUAL_WEIGHTING):
        raise Unwatchable("the ranks average over different sets of ranks, as in subgroups.")
    if found.cause in _VAGUE and on_every_rank:
        seen = f"the gradient of {where.tensor} differs between the ranks when the optimizer steps."
        remedy = "Exchange it after the last backward pass, and change it alike on all ranks."
        return where.violation(Cause.UNEXPLAINED, seen, remedy)
    return found
