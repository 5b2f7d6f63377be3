"""Invariants of the data: which samples each rank drew, and with what random state."""

from collections.abc import Iterator, Sequence

import numpy as np

from bench.errors import listed
from bench.records import Cause, Finding
from bench.verify.evidence import Drawn, Evidence
from bench.workloads.plan import Plan


class SampleAudit:
    def __init__(self, plan: Plan, samples: int) -> None:
        self._plan = plan
        self._seen = np.zeros(samples, bool)
        self._epoch = -1
        self._opening: list[list[int]] = []
        # Once a departure from the plan has been named, and the user expects it, the plan is no guide.
        self._follows_order = self._follows_seeds = True

    def resume(self) -> None:
        """Mark what the epoch drew before the checkpoint. A run that takes one follows its plan."""
        plan = self._plan
        self._epoch = plan.place(plan.first_step - 1).epoch
        for step in map(plan.step, reversed(range(plan.first_step))):
            if step.epoch != self._epoch:
                break
            for batch in step.batches:
                self._seen[batch.indices] = True

    def findings(self, ranks: Sequence[Evidence]) -> Iterator[Finding]:
        step, epoch = ranks[0].step, ranks[0].epoch
        drawn = [batch for evidence in ranks for batch in evidence.drawn]
        planned = self._plan.step(step).batches
        order = [batch.indices for batch in drawn]
        as_planned = order == [batch.indices.tolist() for batch in planned]
        found = []
        if epoch != self._epoch:
            if order == self._opening and not as_planned:
                text = (
                    f"epoch {epoch} begins with the same samples in the same order as epoch {epoch - 1}. "
                    "Call sampler.set_epoch(epoch) before each epoch."
                )
                found.append((Cause.ORDER_REPEATS, 0, text))
            self._epoch, self._opening = epoch, order
            self._seen[:] = False
        if duplicates := self._duplicates(drawn, epoch):
            found.append((Cause.DUPLICATE_SAMPLES, *duplicates))
        if not found and not as_planned and self._follows_order:
            text = "the ranks drew other samples than the seed gives. Look at the sampler."
            found.append((Cause.UNEXPLAINED, 0, text))
        self._follows_order &= not found

        if any(evidence.uses_randomness for evidence in ranks):
            if shared := _shared_state(drawn):
                found.append((Cause.SHARED_RANDOMNESS, *shared))
                self._follows_seeds = False
            elif self._follows_seeds and as_planned and [b.seed for b in drawn] != [b.seed for b in planned]:
                text = "dropout did not draw from the step's seeds. Look at where seeds are set."
                found.append((Cause.UNEXPLAINED, 0, text))
        for cause, rank, text in found:
            yield Finding(cause, step, rank, None, f"at step {step} {text}")

    def _duplicates(self, drawn: list[Drawn], epoch: int) -> tuple[int, str] | None:
        indices = [index for batch in drawn for index in batch.indices]
        distinct = len(set(indices))
        if distinct == len(indices) and not self._seen[indices].any():
            self._seen[indices] = True
            return None
        repeats = len(indices) - len({index for index in indices if not self._seen[index]})
        first_repeater = None
        for batch in drawn:
            if self._seen[batch.indices].any() or len(set(batch.indices)) < len(batch.indices):
                first_repeater = batch if first_repeater is None else first_repeater
            self._seen[batch.indices] = True
        assert first_repeater is not None
        alike = sorted({batch.rank for batch in drawn if batch.indices == first_repeater.indices})
        if len(alike) > 1:
            return first_repeater.rank, (
                f"ranks {listed(alike)} drew the same {len(first_repeater.indices)} samples. "
                "Give each rank its own share of the data, as DistributedSampler does."
            )
        remedy = (
            "A sampler that pads to even out the ranks does this: let the last step be short, or drop it."
        )
        if self._plan.samples_per_epoch >= len(self._seen) + self._plan.world_size:
            remedy = (
                "Each rank goes through all the data by itself. Share it out, as DistributedSampler does."
            )
        return first_repeater.rank, (
            f"{repeats} sample{'s were' if repeats > 1 else ' was'} drawn a second time in epoch {epoch}. "
            + remedy
        )


def _shared_state(drawn: list[Drawn]) -> tuple[int, str] | None:
    states = [batch.random_state for batch in drawn]
    if len(set(states)) == len(states):
        return None
    repeated = next(batch for n, batch in enumerate(drawn) if batch.random_state in states[:n])
    alike = sorted({batch.rank for batch in drawn if batch.random_state == repeated.random_state})
    who = f"ranks {listed(alike)}" if len(alike) > 1 else f"several micro-batches of rank {repeated.rank}"
    return repeated.rank, (
        f"{who} began from the same random state, and so drew the same dropout masks. "
        "Seed each rank, or each micro-batch, differently."
    )
