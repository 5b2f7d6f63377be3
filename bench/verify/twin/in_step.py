"""Optimizers that exchange the gradients inside `step`, as a sharded AdamW or Muon does.

The gradients that reach such an optimizer are the ranks' own, and their mean may never exist in one piece. So
the twin makes that mean, and gives it to its optimizer. Two comparisons then stand for the usual one:

1. The ranks' update must be the twin's. That shows that their step acts on the mean, with every rank in it
   and every shard in its place.
2. The mean must be the twin's own gradient. This is the usual comparison, and means something only once the
   first has held.

If the loss is divided by the number of ranks, their sum takes the place of their mean.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from bench.records import Cause
from bench.verify.causes import fitting
from bench.verify.evidence.twin import (
    FLOAT32_ROUNDOFF,
    TIMES_THE_CONTROL,
    RankUpdate,
    TwinStep,
    TwinUpdate,
    least_bound,
)
from bench.verify.ledger import Note, Stage, Violation, wrong_update
from bench.verify.sketch import Vector, norm

NOTE = Note(
    "The optimizer exchanges the gradients inside its step. So what was compared with one process's gradient "
    "is the mean of the ranks' own, and the exchange was judged by the update. A factor on the exchanged "
    "gradient shows only as far as it changes the update, which under Adam or Muon it hardly does."
)
_LEAST_SHARE_OF_THE_UPDATE = 1e-3
_ROUNDINGS_OF_THE_WEIGHTS = 32
_WIDEST_SHARE = 0.1  # of the whole update, that the tolerances may come to


def exchanged(ranks: Sequence[RankUpdate]) -> set[str]:
    """Return the tensors for which the ranks began the step with other gradients, and ended it alike."""
    return {
        name
        for name in ranks[0].updated
        if len({rank.updated.get(name) for rank in ranks}) == 1
        if len({rank.evidence.gradients.get(name) for rank in ranks}) > 1
    }


def as_exchanged(ranks: Sequence[RankUpdate], twin: TwinUpdate | None) -> Sequence[RankUpdate]:
    """Return the ranks' reports as if the exchange had come before the step, where it came within."""
    names = exchanged(ranks)
    if not names:
        return ranks
    weight = (twin.exchange_factor if twin else 1) / len(ranks)
    owns = [rank.gradients.delivered for rank in ranks]
    means = {name: weight * np.sum([own[name] for own in owns if name in own], axis=0) for name in names}
    return [
        replace(
            rank,
            exchanges_in_step=True,
            gradients=replace(rank.gradients, delivered=rank.gradients.delivered | means),
            evidence=replace(rank.evidence, gradients=rank.evidence.gradients | dict.fromkeys(names, 0)),
        )
        for rank in ranks
    ]


class _TensorUpdate(NamedTuple):
    """The change that one step made to one tensor."""

    own: Vector  # the twin's
    theirs: Vector
    rounding: float  # of the weights, in which a smaller change is lost
    tolerance: float

    @property
    def error(self) -> float:
        return norm(self.theirs - self.own)


def why_not_comparable(step: TwinStep) -> str | None:
    """Return why the update cannot show what the optimizer has exchanged, if it exchanges and that is so."""
    if not step.ranks[0].exchanges_in_step:
        return None
    subject = "the optimizer exchanges inside its step"
    if not (step.twin.has_same_state and step.twin.weights_after):
        return f"{subject}, and the twin's could not be given the same gradients."
    updates = _updates(step).values()
    allowed = _WIDEST_SHARE * math.hypot(*(max(norm(u.own), norm(u.theirs)) for u in updates))
    if not math.hypot(*(update.rounding for update in updates)) < allowed:
        return f"{subject}, and its update was too small to show that. Shorten the warm-up, or raise steps."
    # A launch in float32 follows one in a shorter type.
    is_sharp = step.ranks[0].roundoff <= FLOAT32_ROUNDOFF
    if is_sharp and math.hypot(*(min(u.error, u.tolerance) for u in updates)) > allowed:
        return f"{subject}, and rounding alone changes its update by more than a tenth."
    return None


def same_update(step: TwinStep) -> Violation | None:
    """The ranks' update must be the one that the twin has made of their mean gradient."""
    updates = _updates(step)
    wrong = [name for name, update in updates.items() if not update.error <= update.tolerance]
    if not wrong:
        return None
    name = max(wrong, key=lambda name: updates[name].error)
    update = updates[name]
    factor = fitting.best_factor(update.own, update.theirs)
    is_multiple = fitting.explains(factor * update.own, update.theirs, len(step.ranks) * update.tolerance)
    subject = f"the optimizer exchanges inside its step, and its update of {name}"
    if is_multiple and fitting.is_by_ranks(factor, len(step.ranks)):
        seen = f"{subject} is {factor:.3g} times one process's."
        remedy = "The ranks' gradients are summed, not averaged. Divide by the number of ranks, once."
        if factor < 1:
            remedy = "The ranks' gradients are averaged where they should add up, or are divided twice."
        figures = {"factor": factor}
        return Violation(Stage.UPDATE, Cause.GRADIENT_SCALE, step.number, 0, name, seen, remedy, figures)
    share = update.error / (norm(update.own) or update.error)
    seen = f"{subject} differs by {share:.1%} from what one process makes of the ranks' mean gradient."
    remedy = (
        "Look in the step for a sum in place of a mean, a rank that is left out, a shard in the wrong place, "
        "and a norm or other statistic that is taken of a shard."
    )
    return wrong_update(step.number, 0, name, seen, remedy, {"error": share})


def _updates(step: TwinStep) -> dict[str, _TensorUpdate]:
    """Return each tensor's update. The control's shows what another order of the sum may do to it."""
    twin, control = step.twin, step.control or step.twin
    before = step.assembled(rank.weights_before for rank in step.ranks)
    after = step.assembled(rank.weights_after for rank in step.ranks)
    share = max(_LEAST_SHARE_OF_THE_UPDATE, least_bound(step.ranks[0].roundoff))
    updates = {}
    for name in (name for name in twin.weights_after if name in after and name in control.weights_after):
        own = twin.weights_after[name] - twin.weights_before[name]
        disturbed = control.weights_after[name] - control.weights_before[name]
        rounding = _ROUNDINGS_OF_THE_WEIGHTS * FLOAT32_ROUNDOFF * norm(after[name])
        tolerance = rounding + max(share * norm(own), TIMES_THE_CONTROL * norm(disturbed - own))
        updates[name] = _TensorUpdate(own, after[name] - before[name], rounding, tolerance)
    return updates
