"""The learning rate must be the schedule's. Where that is unknown, it must be rank 0's."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from torch import nn

from bench.harness.recipe import Recipe
from bench.harness.scaling import Scaling
from bench.harness.schedule import Schedule
from bench.harness.workloads.plan import Plan
from bench.records import Cause
from bench.system.tensors.norms import Norms
from bench.verify.evidence import Evidence
from bench.verify.observations import Stage, Violation


def equal_rates(
    ranks: Sequence[Evidence], scheduled: Sequence[float] | None = None, tensors: Sequence[str] = ()
) -> Iterator[Violation]:
    """`tensors` names the parameter groups, where each tensor has one."""
    if scheduled is None:
        source, remedy = "and rank 0's", "Advance the schedule on every rank, and from the same numbers."
    else:
        source, remedy = (
            "where the schedule gives",
            "Advance the schedule once a step, however many ranks there are.",
        )
    for rank, evidence in enumerate(ranks):
        for group, (rate, right) in enumerate(zip(evidence.rates, scheduled or ranks[0].rates, strict=True)):
            if not math.isclose(rate, right, rel_tol=1e-12 if scheduled else 0):
                name = tensors[group] if tensors else None
                subject = f"learning rate for {name}" if name else "learning rate"
                seen = f"rank {rank}'s {subject} is {rate:.9g}, {source} {right:.9g}."
                yield Violation(
                    Stage.UPDATE,
                    Cause.LEARNING_RATE,
                    evidence.step,
                    rank,
                    name,
                    seen,
                    remedy,
                    {"rate": rate, "expected": right},
                    splits_replicas=any(other.rates != evidence.rates for other in ranks),
                )
                return


class ScheduledRates:
    """It scales and warms up the rate by itself, from its own evidence."""

    def __init__(self, recipe: Recipe, plan: Plan, model: nn.Module, holders: int = 1) -> None:
        """`model` is a plain one. Its gradient is in `holders` shards."""
        self._holders = holders
        self.scaling = Scaling(recipe, plan)
        self._recipe = recipe
        self._schedule = Schedule(recipe, plan, model)
        self._tensors = [name for name, parameter in model.named_parameters() if parameter.requires_grad]

    def __call__(self, ranks: Sequence[Evidence]) -> Iterator[Violation]:
        step = ranks[0].step
        factors = self.scaling.factors(
            step, _norms(ranks, self._holders) if self._recipe.needs_norms else None
        )
        scheduled = [group["lr"] for group in self._schedule.settings(step, factors)]
        if not ranks[0].is_skipped:
            yield from equal_rates(ranks, scheduled, self._tensors if len(factors) > 1 else ())


def _norms(ranks: Sequence[Evidence], holders: int) -> Norms:
    count, sums = sum(len(e.samples) for e in ranks), [e.sums for e in ranks if e.sums]
    of_each = np.sum([of_rank.local_squares for of_rank in sums], axis=0) / count
    of_mean = np.sum([of_rank.delivered_squares for of_rank in sums[:holders]], axis=0)
    return Norms(of_each, of_mean if count > 1 else of_each)
