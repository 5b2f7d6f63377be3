"""Checks a replayed step's exchange against what each process put in, and diagnoses an error."""

import itertools
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from bench.errors import plural
from bench.harness.model_copy import tensor_list
from bench.harness.workloads.plan import MicroBatch
from bench.parallel.engine import Engine
from bench.records import Cause
from bench.system.collectives import all_gather_object
from bench.system.tensors import coalesced, row_numbers
from bench.verify.bounds import GRID, Reduction
from bench.verify.causes.exchange import Mismatch, diagnose
from bench.verify.elementwise import ErrorStats, Exchange, Flat, Gradient, Gradients
from bench.verify.evidence import Evidence, Hashes
from bench.verify.ledger import Stage, Violation
from bench.verify.replay.definitions import why_not_largest
from bench.verify.rules.checksums import not_its_own

# The most that the cosine between PowerSGD's result and its residual may be.
_MOST_COSINE = 1e-3
# Below this norm, the epsilon that keeps PowerSGD from dividing by zero bends the projection.
_LEAST_NORM = 1e-10


class LocalSum:
    """Adds up a process's own gradient in the reference's order, from what it puts into `exchanges`.

    Each part is summed by itself: a rank's micro-batches, or under `reduction=exact` a single one. A process
    that plays several ranks then adds up each group of them, and last the groups.
    """

    def __init__(self, tensors: int, reduction: Reduction, on_disk: bool = False, exchanges: int = 1) -> None:
        self.exchanges = exchanges
        self.old_residuals: Gradient = ()  # what a lossy exchange had kept back from earlier steps
        self._exact = reduction.exact
        self._group_starts = set(itertools.accumulate(reduction.groups))
        self._on_disk = on_disk
        self._part = tensor_list(tensors, on_disk)
        self._part_number = 0
        self._group = tensor_list(tensors, on_disk)
        self._earlier_groups: list[Tensor | None] = [None] * tensors
        self._magnitudes = LocalSum(tensors, reduction, on_disk) if exchanges > 1 else None

    def begin_pass(self, batch: MicroBatch) -> None:
        """End the part so far, unless this micro-batch belongs to it."""
        number = batch.position if self._exact else batch.rank
        if number == self._part_number:
            return
        self._part_number = number
        self._end_part()
        if number in self._group_starts:
            for index, term in enumerate(self._group):
                self._earlier_groups[index] = _plus(self._earlier_groups[index], term)
                self._group[index] = None

    def add(self, index: int, gradient: Tensor) -> None:
        so_far = self._part[index]
        if so_far is None:
            self.replace(index, gradient)
        else:
            # This is how autograd accumulates, which leaves a sparse gradient uncoalesced.
            becomes_dense = so_far.is_sparse and not gradient.is_sparse
            self._part[index] = gradient + so_far if becomes_dense else so_far.add_(gradient)
        if self._magnitudes:
            self._magnitudes.add(index, gradient.abs())

    def replace(self, index: int, gradient: Tensor) -> None:
        """Set the part's sum so far, as when a hook has changed it."""
        kept = gradient.detach()
        if kept.is_sparse:
            self._part[index] = kept.clone()
        else:
            self._part[index] = kept if self._on_disk else kept.clone(memory_format=torch.contiguous_format)

    def total(self) -> Gradient:
        self._end_part()
        for index, earlier in enumerate(self._earlier_groups):
            if earlier is not None:
                self._group[index] = _plus(earlier, self._group[index])
                self._earlier_groups[index] = None
        return self._group

    def cancelled(self) -> list[Gradient]:
        """Return terms that add up to zero: what cancels between the exchanges, and yet rounds in each."""
        if not self._magnitudes:
            return []
        up, down = (tensor_list(len(self._group), self._on_disk) for _ in range(2))
        for index, (net, gross) in enumerate(zip(self.total(), self._magnitudes.total(), strict=True)):
            if net is not None and gross is not None:
                up[index] = half = (gross - net.abs()) / 2
                down[index] = -half
        self._magnitudes = None  # its file would count towards the room that a rank needs
        return [up, down]

    def _end_part(self) -> None:
        for index, part in enumerate(self._part):
            if part is not None:
                term = torch.round(part.double() / GRID) * GRID if self._exact else coalesced(part)
                self._group[index] = _plus(self._group[index], term)
                self._part[index] = None


def _plus(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    """Add two sums of parts, in the memory of one. A sparse result lists each row once."""
    if total is None or term is None:
        return term if total is None else total
    return coalesced(term.add_(total) if total.is_sparse else total.add_(term))


class ExchangeCheck:
    """Checks the exchange of each replayed step, and keeps the tally over all of them."""

    def __init__(
        self, reduction: Reduction, sizes: Mapping[str, int], clip: float | None, sparse: Collection[str]
    ) -> None:
        """`sparse` names the tensors whose gradients are sparse."""
        self._sparse = sparse
        self.stats = ErrorStats()
        self.out_of_order_at: int | None = None  # the first step whose bits belie a declared order
        self._reduction = reduction
        self._names, self._sizes = list(sizes), list(sizes.values())
        self._clip = clip

    def check(
        self, engine: Engine, local: LocalSum, gradients: Gradients, evidence: Evidence, before: Hashes
    ) -> list[Violation]:
        """Return what is wrong with the `gradients` that this rank received. All ranks must call it.

        `before` has the hashes of what it received a step ago.
        """
        reduction = replace(self._reduction, exchanges=local.exchanges)
        holders = reduction.sharding.gradient_ranks
        delivered = [gradients.get(name) for name in self._names]
        further = local.cancelled()
        if reduction.error_feedback:
            kept_back = [None if residual is None else -residual for residual in engine.residuals()]
            further = [local.old_residuals, kept_back, *further]
        terms = [Flat(local.total(), self._sizes, torch.float64 if reduction.exact else reduction.dtype)]
        terms += [Flat(term, self._sizes, reduction.dtype) for term in further]
        spans = list(engine.spans.gradients.values())
        exchange = Exchange(terms, Flat(delivered, self._sizes, reduction.dtype, spans), reduction)
        stats = exchange.verify()
        if reduction.may_drift:  # The error is measured, and has no bound.
            self.stats += replace(stats, wrong=0, worst_share=0.0)
            return self._not_own(evidence.step, local.total(), delivered) if reduction.outer else []
        self.stats += stats
        if reduction.keeps_order and not stats.bit_equal and self.out_of_order_at is None:
            self.out_of_order_at = evidence.step

        hashes = all_gather_object(evidence.gradients)
        if not stats.wrong and all(of_rank == hashes[n % holders] for n, of_rank in enumerate(hashes)):
            if reduction.projects:
                return self._oblique(evidence.step, delivered, engine.residuals())
            if reduction.largest_share:
                return self._not_largest(evidence.step, local, delivered, engine.residuals())
            return list(self._other_rows(evidence.step, local, gradients))
        errors = exchange.inspect()
        wrong = [name for name, tensor in zip(self._names, errors, strict=True) if tensor.wrong]
        if not wrong:  # another rank received it
            return []
        mismatch = Mismatch(
            evidence.step,
            dist.get_rank(),
            wrong[0],
            received=[of_rank.get(wrong[0]) for of_rank in hashes],
            holders=holders,
            received_before=before.get(wrong[0]),
            everywhere=all(tensor.wrong or not tensor.nonzero for tensor in errors),
            divisor=reduction.divisor,
            clip=self._clip,
        )
        return [diagnose(mismatch, errors)]

    def _other_rows(self, step: int, local: LocalSum, gradients: Gradients) -> Iterator[Violation]:
        """Check that a sparse mean lists just the rows that some rank touched.

        Its values do not show that. Yet SparseAdam moves a row that is listed with zeros, and no other.
        """
        for name in self._sparse:
            own, mean = local.total()[self._names.index(name)], gradients.get(name)
            rows = row_numbers(own).tolist() if own is not None and own.is_sparse else []
            by_rank = all_gather_object([own is None or own.is_sparse, rows])
            if mean is None or not all(is_sparse for is_sparse, _ in by_rank):
                continue
            touched = {row for _, of_rank in by_rank for row in of_rank}
            listed = row_numbers(mean).tolist() if mean.is_sparse else None
            if listed is None:
                seen = f"the gradient of {name} came out of the exchange dense."
            elif set(listed) != touched:
                seen = (
                    f"the gradient of {name} lists {plural(len(set(listed)), 'row')}, which are not the "
                    f"{len(touched)} that the ranks touched."
                )
            else:
                self.stats.bit_equal &= len(listed) == len(touched)  # or else the update rounds row by row
                continue
            remedy = "A sparse mean must list every row that some rank lists, and no other."
            yield Violation(Stage.EXCHANGE, Cause.CORRUPT_GRADIENT, step, dist.get_rank(), name, seen, remedy)

    def _not_own(self, step: int, own: Gradient, delivered: Gradient) -> list[Violation]:
        """Check that a rank of local SGD is left with its own gradient."""
        for name, made, got in zip(self._names, own, delivered, strict=True):
            if made is not None and got is not None and not got.allclose(made, 0, 0, equal_nan=True):
                return [not_its_own(step, dist.get_rank(), name)]
        return []

    def _not_largest(
        self, step: int, local: LocalSum, delivered: Gradient, kept: Gradient
    ) -> list[Violation]:
        """Check which elements this rank has sent under top-k, which are those that it has not kept."""
        share, rank = self._reduction.largest_share or 1, dist.get_rank()
        for name, own, mean, old, new in zip(
            self._names, local.total(), delivered, local.old_residuals, kept, strict=True
        ):
            if mean is not None and old is not None and new is not None:
                reason = why_not_largest(old if own is None else old + own.reshape(-1), new, share)
                if reason:
                    seen, remedy = f"of {name}, rank {rank} {reason}.", "Look at how the elements are chosen."
                    return [Violation(Stage.EXCHANGE, Cause.CORRUPT_GRADIENT, step, rank, name, seen, remedy)]
        return []

    def _oblique(self, step: int, delivered: Gradient, residuals: Gradient) -> list[Violation]:
        """Check what PowerSGD promises beyond conserving gradient plus residual.

        Conservation alone is weak, because the residual is defined as whatever was not delivered. But what is
        delivered is an orthogonal projection of the mean, so the mean residual must be at right angles to it.
        """
        local = np.zeros((len(delivered), 3))
        for index, (gradient, residual) in enumerate(zip(delivered, residuals, strict=True)):
            if gradient is not None and residual is not None:
                kept, left = gradient.reshape(-1).double(), residual.double()
                local[index] = kept.dot(left).item(), kept.norm().item(), left.norm().item()
        overlap, kept_norm, left_norm = np.mean(all_gather_object(local.tolist()), axis=0).T
        is_oblique = np.abs(overlap) > _MOST_COSINE * kept_norm * np.hypot(kept_norm, left_norm)
        is_oblique &= kept_norm > _LEAST_NORM
        if not is_oblique.any():
            return []
        name = self._names[is_oblique.argmax()]
        seen = (
            f"the gradient of {name} is not a projection of the mean, so it errs by more than low-rank "
            "compression explains."
        )
        remedy = "Look at the sums inside the hook."
        return [Violation(Stage.EXCHANGE, Cause.UNEXPLAINED, step, dist.get_rank(), name, seen, remedy)]
