"""All ranks' evidence of a step, gone through in the order in which things can go wrong."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from bench.records import Cause, Finding
from bench.training.norms import Norms
from bench.training.scaling import Scaling
from bench.verify.checksums import Checksums
from bench.verify.evidence import Evidence, Stage
from bench.verify.fingerprints import first_difference, first_unlike
from bench.verify.reference import Reference
from bench.verify.samples import SampleAudit


class Judge:
    def __init__(self, reference: Reference, parameters: Sequence[str], sizes: dict[str, int]) -> None:
        self._recipe = reference.recipe
        self._parameters, self._trainable = parameters, list(sizes)
        self._buffer_names: dict[int, tuple[list[str], list[str]]] = defaultdict(lambda: ([], []))
        self.samples = SampleAudit(reference.plan, len(reference.workload.data.train))
        self._checksums = Checksums(reference, self._trainable, list(sizes.values()))
        self.scaling = Scaling(reference.recipe, reference.plan)  # its own, fed from its own evidence
        # From here on the numbers were not finite, and NaN never counts as agreement.
        self.overflowed_at: int | None = None

    def findings(self, ranks: Sequence[Evidence]) -> Iterator[tuple[Stage, Finding]]:
        def of(stage: Stage, *found: Finding) -> Iterator[tuple[Stage, Finding]]:
            return ((stage, finding) for finding in found)

        def replayed(stage: Stage) -> list[Finding]:
            return [evidence.findings[stage] for evidence in ranks if stage in evidence.findings]

        yield from of(Stage.WEIGHTS, *self._weights(ranks))
        yield from of(Stage.BUFFERS, *self._buffers_in_forward(ranks))
        yield from of(Stage.DATA, *self.samples.findings(ranks))
        yield from of(Stage.LOCAL, *replayed(Stage.LOCAL))
        yield from of(Stage.BUFFERS, *replayed(Stage.BUFFERS))
        if self._checksums.overflows(ranks):
            self.overflowed_at = ranks[0].step
            return
        by_checksum = self._checksums.finding(ranks)
        yield from of(Stage.EXCHANGE, *replayed(Stage.EXCHANGE), *([by_checksum] if by_checksum else []))
        yield from of(Stage.UPDATE, *self._rates(ranks), *self._unused(ranks), *replayed(Stage.UPDATE))

    def _weights(self, ranks: Sequence[Evidence]) -> Iterator[Finding]:
        step, as_built = ranks[0].step, ranks[0].weights_as_built
        for rank, evidence in enumerate(ranks):
            if (index := first_difference(evidence.weights, as_built or ranks[0].weights)) is None:
                continue
            name = self._parameters[index]
            if rank == 0:
                text = f"rank 0's {name} is not as it was built. Attaching the backend must not move weights."
            elif step == 0:
                text = f"rank {rank}'s {name} differs from rank 0's. Broadcast the weights before training."
            else:
                text = (
                    f"rank {rank}'s {name} differs from rank 0's, though they agreed a step before. "
                    "Look for anything that changes weights on some ranks only."
                )
            yield Finding(Cause.REPLICAS_DIFFER, step, rank, name, f"at step {step} {text}")
            return

    def _buffers_in_forward(self, ranks: Sequence[Evidence]) -> Iterator[Finding]:
        self._buffer_names.update((rank, e.buffer_names) for rank, e in enumerate(ranks) if e.buffer_names)
        before = dict(zip(self._buffer_names[0][0], ranks[0].buffers_before, strict=True))
        for rank, evidence in enumerate(ranks):
            if evidence.buffers_in_forward is None:
                continue
            seen = dict(zip(self._buffer_names[rank][1], evidence.buffers_in_forward, strict=True))
            if (name := first_unlike(seen, before)) is not None:
                step = evidence.step
                message = (
                    f"at step {step} rank {rank}'s {name} is not what rank 0 ended the last step with. "
                    "Broadcast rank 0's buffers before each step's first forward pass."
                )
                yield Finding(Cause.BUFFERS_DIFFER, step, rank, name, message)
                return

    def _rates(self, ranks: Sequence[Evidence]) -> Iterator[Finding]:
        step = ranks[0].step
        factors = self.scaling.factors(step, _norms(ranks) if self._recipe.needs_norms else None)
        for rank, evidence in enumerate(ranks):
            for index, (rate, factor) in enumerate(zip(evidence.rates, factors, strict=True)):
                if math.isclose(rate, right := self._recipe.rate(step) * factor, rel_tol=1e-12):
                    continue
                name = self._trainable[index] if len(factors) > 1 else None
                message = (
                    f"at step {step} rank {rank}'s learning rate{f' for {name}' if name else ''} is "
                    f"{rate:.9g}, where the schedule gives {right:.9g}. Advance the schedule once a step, "
                    "however many ranks there are."
                )
                yield Finding(Cause.LEARNING_RATE, step, rank, name, message)
                return

    def _unused(self, ranks: Sequence[Evidence]) -> Iterator[Finding]:
        step = ranks[0].step
        for index, name in enumerate(self._trainable):
            used = any(evidence.used[index] for evidence in ranks)
            is_zero = not any(evidence.local_norms[index] for evidence in ranks)
            if is_zero and not self._recipe.moves_on_zero_gradient:
                continue
            for rank in (r for r, e in enumerate(ranks) if (e.delivered[index] is not None) != used):
                if used:
                    text = f"{name} was used but has no gradient on rank {rank}, so the optimizer skips it."
                else:
                    text = f"no rank used {name}, yet it got zeros, so decay and momentum move it."
                remedy = "A gradient should be None exactly when no rank has one."
                yield Finding(Cause.OPTIMIZER_UPDATE, step, rank, name, f"at step {step} {text} {remedy}")
                return


def _norms(ranks: Sequence[Evidence]) -> Norms:
    count = sum(len(evidence.drawn) for evidence in ranks)
    of_each = np.sum([evidence.local_squares for evidence in ranks], axis=0) / count
    return Norms(of_each, np.array(ranks[0].delivered_squares) if count > 1 else of_each)
