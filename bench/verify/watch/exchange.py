"""A watched step's exchange: verify it, and if it is wrong, say how."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.distributed as dist

from bench.records import Cause, Finding
from bench.system.collectives import using_group
from bench.verify.bounds import Promise
from bench.verify.diagnosis import Scene, Vector, corruption, diagnose, scale_text
from bench.verify.exchange import Exchange, Flat
from bench.verify.watch.evidence import Doubt, Streak
from bench.verify.watch.factors import Circumstances, Factors
from bench.verify.watch.fit import Fit, fitted
from bench.verify.watch.invariants import Seen
from bench.verify.watch.meetings import Meetings, Unwatchable
from bench.verify.watch.witness import Witness

_VAGUE = (Cause.UNEXPLAINED, Cause.CORRUPT_GRADIENT, Cause.UNEQUAL_WEIGHTING, Cause.GRADIENT_SCALE)
_STEPS_WITHOUT_A_GRADIENT = 32


@dataclass
class ExchangeCheck:
    meetings: Meetings
    compressed_to: torch.dtype | None
    factors: Factors = field(default_factory=Factors)
    gone: Streak = field(
        default_factory=lambda: Streak(_STEPS_WITHOUT_A_GRADIENT, "A script may mean to skip a batch so.")
    )

    def outcome(
        self, witness: Witness, index: int, step: Circumstances, ranks: Sequence[Seen]
    ) -> Finding | Doubt | None:
        """Collective, and the same on every rank."""
        promise = self._promise(witness, step)
        gathered = self.meetings.gather("fits", list(fitted(witness, promise, self.meetings)))
        fits = [[Fit(*fit) for fit in of_rank] for of_rank in gathered]

        def scene(rank: int, tensor: str) -> Scene:
            changed = {fit.tensor for fit in fits[rank] if fit.factor is None or fit.precision}
            agree = len({seen.delivered.get(tensor) for seen in ranks}) == 1
            return Scene(
                index, rank, tensor, len(changed) > len(witness.named) / 2, agree, False, step.ranks, None
            )

        misfits = [[fit.tensor for fit in of_rank if fit.factor is None] for of_rank in fits]
        for rank, tensors in enumerate(misfits):
            if tensors:
                where = scene(rank, tensors[0])
                found = self._diagnosed(witness, promise, where, step)
                return _weighed(found, where, on_every_rank=all(misfits))
        wrong = self.factors.first_wrong(fits[0], step)
        if wrong and wrong[1]:
            where = scene(0, wrong[0])
            return where.finding(Cause.GRADIENT_SCALE, scale_text(where, wrong[1], step.ranks))
        if not wrong:
            return self.gone.add(None, index)
        where = scene(0, wrong[0])
        text = f"{where.subject} is gone when the optimizer steps. Zero gradients only after the update."
        return self.gone.add(where.finding(Cause.GRADIENT_SCALE, text), index)

    def _promise(self, witness: Witness, step: Circumstances) -> Promise:
        types = [p.dtype for p in witness.named.values()] + [self.compressed_to or torch.float64]
        coarsest = max(types, key=lambda dtype: torch.finfo(dtype).eps)
        wide = torch.promote_types(coarsest, torch.float32)
        # Each pass may have had an exchange of its own, and unscaling and clipping round too.
        terms = (step.ranks + 1) * step.passes + 2
        return Promise(wide, terms, step.ranks, compressed_to=None if wide == coarsest else coarsest)

    def _diagnosed(self, witness: Witness, promise: Promise, scene: Scene, step: Circumstances) -> Finding:
        """As for a run, but first as if unscaled, and then as if clipped by the ranks' largest weight."""
        sizes = [parameter.numel() for parameter in witness.named.values()]
        arrived = Flat(witness.delivered(), sizes, promise.dtype)
        factor, tries = 1 / step.loss.by_scaler, []
        for _ in range(2):
            local = [factor * witness.sums[name] if name in witness.sums else None for name in witness.named]
            exchange = Exchange([Flat(local, sizes, promise.dtype)], arrived, promise)
            self.meetings.meet()
            with using_group(self.meetings.group):
                errors = exchange.inspect()
            gram = np.nan_to_num(np.sum([tensor.gram for tensor in errors], axis=0))
            weights = 1 + np.linalg.lstsq(gram[:-1, :-1], gram[:-1, -1] * step.ranks, rcond=None)[0]
            wrong = sum(tensor.wrong for tensor in errors)
            found = corruption(scene, scene.tensor)
            if wrong and dist.get_rank() == scene.rank:
                found = diagnose(replace(scene, clip=_clip(weights, np.sqrt(gram.diagonal()[:-1]))), errors)
            if found.cause == Cause.PRECISION_LOSS and not _is_rounded(witness.named[scene.tensor].grad):
                found = corruption(scene, scene.tensor)
            reports = self.meetings.gather("diagnosis", [vars(found), wrong, float(weights.max())])
            fields, wrong, largest = reports[scene.rank]
            if (found := Finding.from_json(fields)).cause not in _VAGUE:
                return found
            tries.append((found.cause == Cause.GRADIENT_SCALE, wrong, found))
            factor *= largest
        return min(tries, key=lambda entry: entry[:2])[2]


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
    mantissas = gradient.detach().to_dense().frexp().mantissa
    return torch.equal(mantissas, mantissas.to(coarser).to(mantissas.dtype))


def _weighed(found: Finding, scene: Scene, on_every_rank: bool) -> Finding | Doubt:
    """A script may do what it likes to the mean, so long as all ranks do the same."""
    if scene.ranks_agree and found.cause in _VAGUE:
        return Doubt(
            found.cause,
            f"at step {scene.step} {scene.subject} is the same on all ranks, but is not their mean. The "
            "script may mean to change it, as by noise, masks, weights for the ranks or clipping in between.",
        )
    if not scene.ranks_agree and found.cause in (Cause.MISSING_RANK, Cause.UNEQUAL_WEIGHTING):
        raise Unwatchable("the ranks average over different sets of ranks, as in subgroups.")
    if found.cause in _VAGUE and on_every_rank:
        text = (
            f"the gradient of {scene.tensor} differs between the ranks when the optimizer steps. "
            "Exchange it after the last backward pass, and change it alike on all ranks."
        )
        return scene.finding(Cause.UNEXPLAINED, text)
    return found
