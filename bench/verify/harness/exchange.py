"""The exchange of a replayed step: verify it, and if it is wrong, find out how."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from bench.parallel.engine import Engine
from bench.records import Cause
from bench.system.collectives import all_gather_object
from bench.verify.bounds import Reduction
from bench.verify.diagnosis import Mismatch, diagnose
from bench.verify.elementwise import ErrorStats, Exchange, Flat
from bench.verify.evidence import Evidence, Hashes
from bench.verify.harness.projection import first_oblique
from bench.verify.observations import Stage, Violation
from bench.verify.replay.local_sum import LocalGradient

Gradient = Sequence[Tensor | None]


class ExchangeCheck:
    def __init__(self, reduction: Reduction, sizes: Mapping[str, int], clip: float | None) -> None:
        self.stats = ErrorStats()
        self._reduction = reduction
        self._names, self._sizes = list(sizes), list(sizes.values())
        self._clip = clip

    def check(
        self,
        engine: Engine,
        local: LocalGradient,
        gradients: Mapping[str, Tensor | None],
        old_residuals: Gradient,
        evidence: Evidence,
        before: Hashes,
    ) -> Violation | None:
        """Collective. The violation is about what this rank received. `before` is what it did a step ago."""
        reduction, sizes, rank = (
            replace(self._reduction, exchanges=local.exchanges),
            self._sizes,
            dist.get_rank(),
        )
        delivered, residuals = [gradients.get(name) for name in self._names], engine.residuals()
        terms = [Flat(local.total, sizes, torch.float64 if reduction.exact else reduction.dtype)]
        if reduction.error_feedback:
            kept_back = [None if residual is None else -residual for residual in residuals]
            terms += [Flat(term, sizes, reduction.dtype) for term in (old_residuals, kept_back)]
        terms += [Flat(term, sizes, reduction.dtype) for term in local.cancelled]
        spans, holders = list(engine.spans.gradients.values()), reduction.sharding.gradient_ranks
        exchange = Exchange(terms, Flat(delivered, sizes, reduction.dtype, spans), reduction)
        stats, hashes = exchange.verify(), all_gather_object(evidence.gradients)
        self.stats += stats

        if not stats.wrong and all(of_rank == hashes[n % holders] for n, of_rank in enumerate(hashes)):
            if not reduction.projects or (index := first_oblique(delivered, residuals)) is None:
                return None
            seen = (
                f"the gradient of {self._names[index]} is not a projection of the mean, so it errs by more "
                "than low-rank compression explains."
            )
            remedy = "Look at the sums inside the hook."
            return Violation(
                Stage.EXCHANGE, Cause.UNEXPLAINED, evidence.step, rank, self._names[index], seen, remedy
            )

        errors = exchange.inspect()
        if not (wrong := [name for name, tensor in zip(self._names, errors, strict=True) if tensor.wrong]):
            return None
        mismatch = Mismatch(
            evidence.step,
            rank,
            wrong[0],
            received=[of_rank.get(wrong[0]) for of_rank in hashes],
            holders=holders,
            received_before=before.get(wrong[0]),
            everywhere=all(tensor.wrong or not tensor.nonzero for tensor in errors),
            divisor=reduction.divisor,
            clip=self._clip,
        )
        return diagnose(mismatch, errors)
