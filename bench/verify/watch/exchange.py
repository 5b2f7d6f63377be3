"""A watched step's exchange: verify it, and if it is wrong, say how."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist

from bench.records import Cause
from bench.system.collectives import using_group
from bench.verify.bounds import Reduction, unit_roundoff
from bench.verify.diagnosis import Mismatch, Vector, corruption, diagnose, wrong_scale
from bench.verify.elementwise import Exchange, Flat
from bench.verify.evidence import Evidence, Fit
from bench.verify.observations import Doubt, Stage, Violation
from bench.verify.rules.scale import ScaleRule, StepLosses
from bench.verify.rules.streak import Streak
from bench.verify.watch.fit import fit_factors
from bench.verify.watch.gradients import Gradients
from bench.verify.watch.rendezvous import Rendezvous, Unwatchable
from bench.verify.watch.sharding import ShardedGradients

_VAGUE = (Cause.UNEXPLAINED, Cause.CORRUPT_GRADIENT, Cause.UNEQUAL_WEIGHTING, Cause.GRADIENT_SCALE)
_STEPS_WITHOUT_A_GRADIENT = 32
# The bound grows with the ranks and passes. From here on it would pass half the mean for the whole.
_USELESS_BOUND = 0.5


class ScaledExchangeCheck:
    """Unlike our own loop, a script may unscale or clip the mean before the optimizer gets it."""

    def __init__(self, rendezvous: Rendezvous, compressed_to: torch.dtype | None) -> None:
        self.scale = ScaleRule()
        self.gone = Streak(_STEPS_WITHOUT_A_GRADIENT, "A script may mean to skip a batch so.")
        self._rendezvous = rendezvous
        self._compressed_to = compressed_to
        self.widest_bound = 0.0  # so far, relative to the mean of the magnitudes

    def check(self, gradients: Gradients, ranks: Sequence[Evidence]) -> list[Violation | Doubt]:
        """Collective, and the same on every rank."""
        step, losses = ranks[0].step, StepLosses.of(ranks)
        reduction = self._reduction(gradients, losses)
        self.widest_bound = max(self.widest_bound, reduction.bound.relative)
        shards = ShardedGradients(gradients, ranks, self._rendezvous) if gradients.sharded else None
        gradients = shards.whole() if shards else gradients
        fits = self._rendezvous.all_gather(
            "fits", list(fit_factors(gradients, reduction, self._rendezvous)), list[Fit]
        )

        def mismatch(rank: int, tensor: str) -> Mismatch:
            changed = {fit.tensor for fit in fits[rank] if fit.factor is None or fit.precision}
            received = [evidence.gradients.get(tensor) for evidence in ranks]
            return Mismatch(step, rank, tensor, received, len(changed) > len(gradients.sizes) / 2, len(ranks))

        misfits = [[fit.tensor for fit in of_rank if fit.factor is None] for of_rank in fits]
        for rank, tensors in enumerate(misfits):
            if tensors:
                where = mismatch(rank, tensors[0])
                if shards and (found := shards.clipped_apart(where, reduction, losses.loss.by_scaler)):
                    return [found]
                found = self._diagnose(gradients, reduction, where, losses)
                return [_allowing_for_intent(found, where, on_every_rank=all(misfits))]
        if not (wrong := self.scale.first_wrong(fits[0], losses)):
            return [*self.gone.add(None, step), *_if_useless(reduction)]
        where, factor = mismatch(0, wrong[0]), wrong[1]
        if factor:
            return [wrong_scale(where, factor, len(ranks))]
        seen, remedy = (
            f"{where.subject} is gone when the optimizer steps.",
            "Zero gradients only after the update.",
        )
        return self.gone.add(where.violation(Cause.GRADIENT_SCALE, seen, remedy, factor=0), step)

    def _reduction(self, gradients: Gradients, losses: StepLosses) -> Reduction:
        types = [*gradients.dtypes, *gradients.mixed_precision, self._compressed_to or torch.float64]
        coarsest = max(types, key=unit_roundoff)
        wide = torch.promote_types(coarsest, torch.float32)
        # Each pass may have had an exchange of its own, and unscaling and clipping round too.
        terms = (losses.ranks + 1) * losses.passes + 2
        return Reduction(wide, terms, losses.ranks, compressed_to=None if wide == coarsest else coarsest)

    def _diagnose(
        self, gradients: Gradients, reduction: Reduction, where: Mismatch, losses: StepLosses
    ) -> Violation:
        """As for a run, but first as if unscaled, and then as if clipped by the ranks' largest weight."""
        sizes = list(gradients.sizes.values())
        delivered = Flat([gradients.delivered[name] for name in gradients.sizes], sizes, reduction.dtype)
        factor = 1 / losses.loss.by_scaler
        attempts: list[tuple[bool, int, Violation]] = []
        for _ in range(2):
            local = [factor * gradients.sums[n] if n in gradients.sums else None for n in gradients.sizes]
            exchange = Exchange([Flat(local, sizes, reduction.dtype)], delivered, reduction)
            self._rendezvous.barrier()
            with using_group(self._rendezvous.group):
                errors = exchange.inspect()
            gram = np.nan_to_num(np.sum([tensor.gram for tensor in errors], axis=0))
            weights = 1 + np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1] * losses.ranks, rcond=None)[0]
            wrong = sum(tensor.wrong for tensor in errors)
            found = corruption(where, where.tensor)
            if wrong and dist.get_rank() == where.rank:
                found = diagnose(replace(where, clip=_clip(weights, np.sqrt(gram.diagonal()[:-1]))), errors)
            if found.cause == Cause.PRECISION_LOSS and not _is_rounded(gradients.delivered[where.tensor]):
                found = corruption(where, where.tensor)
            reports: list[tuple[Violation, int, float]] = self._rendezvous.all_gather(
                "diagnosis", (found, wrong, weights.max()), tuple[Violation, int, float]
            )
            found, wrong, largest = reports[where.rank]
            if found.cause not in _VAGUE:
                return found
            attempts.append((found.cause == Cause.GRADIENT_SCALE, wrong, found))
            factor *= largest
        return min(attempts, key=lambda entry: entry[:2])[2]


def _if_useless(reduction: Reduction) -> list[Doubt]:
    if reduction.bound.relative < _USELESS_BOUND:
        return []
    seen = f"The rounding of so many terms in {reduction.compressed_to} could hide a mistake."
    return [Doubt(f"{seen} Exchange the gradients in float32.", Stage.EXCHANGE)]


def _clip(weights: Vector, norms: Vector) -> float | None:
    """The norm that two ranks or more were brought to. One rank that counts for less may be meant to."""
    least, shrunk = int(weights.argmin()), weights * norms
    alike = sum(math.isclose(norm, shrunk[least], rel_tol=1e-4) for norm in shrunk)
    return float(shrunk[least]) if 0 < weights[least] < 0.999 and alike > 1 else None


def _is_rounded(gradient: torch.Tensor | None) -> bool:
    """Whether it lacks the low bits, as after compression. Faint noise errs as little, but keeps them."""
    if gradient is None:
        return False
    coarser = torch.float32 if gradient.dtype == torch.float64 else torch.float16
    mantissas = gradient.frexp().mantissa
    return torch.equal(mantissas, mantissas.to(coarser).to(mantissas.dtype))


def _allowing_for_intent(found: Violation, where: Mismatch, on_every_rank: bool) -> Violation | Doubt:
    """A script may do what it likes to the mean, so long as all ranks do the same."""
    if where.ranks_agree and found.cause in _VAGUE:
        return replace(
            found, seen=f"{where.subject} is the same on all ranks, but is not their mean."
        ).as_doubt(
            "The script may mean to change it, as by noise, masks, weights for the ranks or clipping in "
            "between."
        )
    if not where.ranks_agree and found.cause in (Cause.MISSING_RANK, Cause.UNEQUAL_WEIGHTING):
        raise Unwatchable("the ranks average over different sets of ranks, as in subgroups.")
    if found.cause in _VAGUE and on_every_rank:
        return where.violation(
            Cause.UNEXPLAINED,
            f"the gradient of {where.tensor} differs between the ranks when the optimizer steps.",
            "Exchange it after the last backward pass, and change it alike on all ranks.",
        )
    return found
