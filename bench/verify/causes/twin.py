"""The known mistakes that give the ranks another gradient than the twin's, each with a form of its own.

The candidates are fitted on sketches: of the delivered gradients, and of each backward pass's own. What mends
each is in `remedies`, and `unfitted` describes an error that has none of these forms.
"""

import math
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from bench.errors import listed
from bench.records import Cause
from bench.verify.causes import remedies
from bench.verify.causes.conduct import Conduct
from bench.verify.causes.fitting import SPARE_EQUATIONS, best_factor, explains, fit, is_by_ranks, is_near
from bench.verify.evidence.twin import TwinStep, TwinUpdate
from bench.verify.ledger import Doubt, Note, Observation, Stage, Violation
from bench.verify.sketch import Vector, norm

_MOST_LEFT = 0.25  # the share of the error that a candidate may leave
_NEGLIGIBLE_WEIGHT = 0.01
_MOST_CLIP_MISMATCH = 1.2
# Beneath another mistake, a factor still counts as the number of ranks if it is this near to it.
_ROUGHLY = 0.1
_EXACTLY = 1e-4  # and where a random number could give any factor, only if it is this near
_REPLACED = "replaced"  # the topic of the twin's note that its inputs were

PARALLELIZE_ALL = "Give every model that trains to bench.parallelize, and keep all parameters inside them."


def hidden_by_clipping(step: TwinStep) -> Iterator[Observation]:
    """Find a wrong scale in gradients that agree only because both sides were clipped to one norm."""
    clips = {update.gradients.clip for update in step.ranks}
    theirs, own = clips.pop(), step.twin.gradients.clip
    if not clips and theirs and own and abs(math.log(own / theirs)) > math.log(_MOST_CLIP_MISMATCH):
        yield _unless_drawn(step, _scaled(step, own / theirs, is_clipped=True))


def explain(step: TwinStep) -> list[Observation]:
    """Return the first known mistake that has the form of the error, after any wrong scale on top of it.

    Other samples could not give the error such a form, but a random weight that the twin lacks could.
    """
    found = _clipped_apart(step) or _multiple(step) or _multiples(step)
    if found:
        return [_unless_drawn(step, found)]
    return [_unless_drawn(step, observation, may_tell=False) for observation in _reweighted(step)]


def _unless_drawn(step: TwinStep, found: Observation, may_tell: bool = True) -> Observation:
    """Doubt what a draw that the twin lacks could give, which is all but exactly the number of ranks."""
    if not (isinstance(found, Violation) and step.twin.other_draw):
        return found
    factor, size = found.figures.get("factor", 1), len(step.ranks)
    is_exact = any(math.isclose(factor, exact, rel_tol=_EXACTLY) for exact in (size, 1 / size))
    return found if may_tell and is_exact else found.as_doubt(f"But {step.twin.other_draw}.")


def rough_scale(step: TwinStep) -> Violation | None:
    """Find a factor of the number of ranks on a gradient that also errs in some other, smaller way."""
    own, theirs = step.vector(step.twin.gradients.delivered), step.vector(step.delivered)
    factor = best_factor(own, theirs)
    clipping = _clipping_ratio(step)
    if clipping is None or not explains(factor * own, theirs, _MOST_LEFT * norm(theirs)):
        return None
    for exact in (len(step.ranks), 1 / len(step.ranks)):
        if math.isclose(factor / clipping, exact, rel_tol=_ROUGHLY):
            found = _scaled(step, exact, is_clipped=not is_near(clipping, 1), is_rough=True)
            return found if isinstance(found, Violation) else None
    return None


def inconclusive(step: TwinStep) -> Doubt:
    """Describe an error of no known form, when the twin may not have had the ranks' inputs."""
    text = f"at step {step.number} {differs(step)}. That proves nothing, since {step.twin.uncertain[0]}."
    return Doubt(text, Stage.LOCAL, waives=(Stage.LOCAL,))


def _clipped_apart(step: TwinStep) -> Observation | None:
    """Try the candidate that each rank has clipped its shards by their own norm."""
    own = step.twin.gradients.clip
    if not (own and step.ranks[0].shards and all(update.gradients.clip for update in step.ranks)):
        return None
    clipped_alike = step.assembled(
        {name: sketch * own / (gradients.clip or 1) for name, sketch in gradients.delivered.items()}
        for gradients in (update.gradients for update in step.ranks)
    )
    if explains(step.vector(clipped_alike), step.vector(step.twin.gradients.delivered), _tolerance(step)):
        return _clipping(step, remedies.for_clipped_shards(_conduct(step)))
    return None


def _multiple(step: TwinStep) -> Observation | None:
    """Try the candidate that the whole gradient is a multiple of the twin's."""
    weights = fit([step.vector(step.twin.gradients.delivered)], step.vector(step.delivered), _tolerance(step))
    if weights is None:
        return None
    factor = float(weights[0])
    theirs, own = step.ranks[0].gradients.clip, step.twin.gradients.clip
    if not (theirs and own and min(theirs, own) < 1 - 1e-6):
        return _scaled(step, factor)
    before_clipping = factor * own / theirs
    if abs(before_clipping - 1) < _MOST_LEFT * abs(factor - 1):
        return _clipping(step, remedies.CLIP_AFTER_EXCHANGE)
    return _scaled(step, before_clipping, is_clipped=True)


def _multiples(step: TwinStep) -> Observation | None:
    """Try a factor for each tensor, as when a temperature is used after a gather and an encoder before it."""
    own = step.twin.gradients.delivered
    factors = {}
    for name in step.beyond_bounds:
        if name not in own or name not in step.delivered or not norm(own[name]):
            return None
        theirs = step.delivered[name]
        factors[name] = factor = best_factor(own[name], theirs)
        is_telling = len(theirs) > SPARE_EQUATIONS or is_by_ranks(abs(factor), len(step.ranks))
        tolerance = min(step.bounds[name], _MOST_LEFT * norm(theirs - own[name]))
        if not (is_telling and explains(factor * own[name], theirs, tolerance)):
            return None
    name = max(factors, key=lambda name: abs(factors[name] - 1))
    alike = sum(is_near(factor, factors[name]) for factor in factors.values())
    others = f" and {alike - 1} more of the {len(own)} tensors" if alike > 1 else ""
    seen = f"the gradient of {name}{others} is {_factor(factors[name])} times one process's."
    remedy = remedies.for_some_scaled(_conduct(step), factors[name])
    return wrong_gradient(step, Cause.GRADIENT_SCALE, seen, remedy, tensor=name, factor=factors[name])


def _reweighted(step: TwinStep) -> Iterator[Observation]:
    """Try the candidate that both sides mix the same backward passes, but with other weights."""
    passes = local_passes(step)
    local = [gradient for _, gradient in passes]
    given = fit(local, step.vector(step.delivered), _tolerance(step))
    due = fit(local, step.vector(step.twin.gradients.delivered), _tolerance(step))
    if given is None or due is None or len(local) < 2:
        return
    if (due <= _NEGLIGIBLE_WEIGHT**2 * abs(due).max()).any():
        yield Doubt(f"at step {step.number} the twin did not use all the ranks' samples.", Stage.LOCAL)
        return
    if len({update.gradients.clip for update in step.ranks}) > 1 and not step.ranks[0].shards:
        yield _clipping(step, remedies.CLIP_AFTER_EXCHANGE)
        return
    ratios = given / abs(given).sum() / (due / due.sum())
    is_accumulated = len(passes) > len(step.ranks)
    if abs(ratios).min() < _NEGLIGIBLE_WEIGHT**2:
        rank = passes[abs(ratios).argmin()][0]
        who = f"a micro-batch of rank {rank}" if is_accumulated else f"rank {rank}"
        seen = f"{differs(step)}: {who} has no part in it."
        remedy = "Every backward pass of every rank must reach the exchange."
        yield wrong_gradient(step, Cause.MISSING_RANK, seen, remedy, rank=rank)
        return

    clipping = _clipping_ratio(step) or 1
    scale = float(given.sum() / due.sum()) / clipping
    is_scaled = is_by_ranks(scale, len(step.ranks))
    if is_scaled:
        yield _scaled(step, scale, is_clipped=not is_near(clipping, 1), is_rough=True)
    worst = abs(ratios - 1).argmax()
    rank = passes[worst][0]
    whose = f"a micro-batch of rank {rank}" if is_accumulated else f"rank {rank}'s share"
    difference = differs(step, scale if is_scaled else 1)
    seen = f"{difference}: {whose} weighs {ratios[worst]:.3f} times what it should."
    # Counts of their own would show in what one process makes of the passes, and not in the exchange.
    if np.ptp(given / given.mean()) > np.ptp(due / due.mean()):
        remedy = "It is the exchange that weighs them so. The ranks' gradients must count alike in it."
    else:
        remedy = remedies.for_weighting(_conduct(step))
    yield wrong_gradient(step, Cause.UNEQUAL_WEIGHTING, seen, remedy, rank=rank, weight=float(ratios[worst]))


def _clipping(step: TwinStep, remedy: str) -> Violation:
    factors = listed(f"{update.gradients.clip or 1:.3g}" for update in step.ranks)
    seen = (
        f"{differs(step)}: clipping scaled it by {factors} on the ranks, and by "
        f"{step.twin.gradients.clip or 1:.3g} in one process."
    )
    return wrong_gradient(step, Cause.LOCAL_GRADIENT, seen, remedy)


def _scaled(step: TwinStep, factor: float, is_clipped: bool = False, is_rough: bool = False) -> Observation:
    """Judge a factor on the whole gradient, which the learning rate or the twin's batch size may excuse."""
    first, twin = step.ranks[0], step.twin
    when = ", before clipping" if is_clipped else ""
    seen = f"every gradient is {'about ' if is_rough else ''}{_factor(factor)} times one process's{when}."
    rates = zip(first.evidence.rates, (group.get("lr", 0) for group in twin.hyperparameters), strict=False)
    # With equal rates, a factor near 1 would otherwise pass as made up for.
    is_made_up_for = all(
        is_near(factor * its, own) and abs(factor * its - own) < _MOST_LEFT * abs(its - own)
        for its, own in rates
    )
    if is_made_up_for and first.is_plain_sgd and not is_clipped:
        return Note(f"{seen} The learning rate makes up for it.", Cause.GRADIENT_SCALE)

    is_divided = is_near(factor * len(step.ranks), 1)
    by_exchange = _scale_by_exchange(step)
    remedy = remedies.for_scale(_conduct(step), factor, by_exchange)
    violation = wrong_gradient(step, Cause.GRADIENT_SCALE, seen, remedy, factor=factor)

    is_from_exchange = by_exchange is not None and is_near(by_exchange, factor)
    if factor < 1 and _may_count_own_batch(twin) and not is_from_exchange:
        return violation.as_doubt(
            "But the twin got the ranks' inputs only where they enter the model, so its loss may be divided "
            "by a count from the smaller batch that it had made itself. Take the batches from a DataLoader, "
            "or give the twin the whole batch's size in twin_args."
        )
    batch_sizes = {first.rows, *(len(batch.indices or ()) for batch in first.batches)} - {0}
    divisors = (first.gradients.divisors & twin.gradients.divisors) - {0, 1}
    constants = [divisor for divisor in divisors if any(divisor % size == 0 for size in batch_sizes)]
    if twin.is_enlarged and is_divided and constants:
        return violation.as_doubt(
            f"But the loss is divided by {max(constants):g}, which may hold one rank's batch size. If so, "
            'give the twin the whole batch\'s, as in twin_args="--batch-size N".'
        )
    return violation


def _may_count_own_batch(twin: TwinUpdate) -> bool:
    """Return whether the twin's batch grew on its way into the model, and its loss is no plain mean."""
    return twin.is_enlarged and _REPLACED in twin.notes and not twin.habits.loss.is_mean


def _scale_by_exchange(step: TwinStep) -> float | None:
    """Return the factor by which the ranks' gradient is more than their mean, or None if that is unknown.

    It is relative to what the twin makes of its own passes, so that a scaler's factor cancels.
    """
    local = [gradient for _, gradient in local_passes(step)]
    own = [step.vector(of_pass) for of_pass in step.twin.gradients.local]
    clipping = _clipping_ratio(step)
    if not (local and own and clipping):
        return None
    mean = np.sum(local, axis=0) / len(step.ranks)
    of_twin = best_factor(np.sum(own, axis=0), step.vector(step.twin.gradients.delivered))
    return best_factor(mean, step.vector(step.delivered)) / of_twin / clipping if of_twin else None


def _clipping_ratio(step: TwinStep) -> float | None:
    """Return by how much more torch's clipping has left of the ranks' gradient, if they all clipped alike."""
    clips = {update.gradients.clip or 1 for update in step.ranks}
    is_alike = is_near(min(clips), max(clips))
    return max(clips) / (step.twin.gradients.clip or 1) if is_alike else None


def _conduct(step: TwinStep) -> Conduct:
    return Conduct(step.ranks, step.twin)


def local_passes(step: TwinStep) -> list[tuple[int, Vector]]:
    """Return the rank and the gradient of each backward pass whose gradient is not zero."""
    passes = ((rank, of_pass) for rank, update in enumerate(step.ranks) for of_pass in update.gradients.local)
    return [(rank, step.vector(of_pass)) for rank, of_pass in passes if any(map(np.any, of_pass.values()))]


def _tolerance(step: TwinStep) -> float:
    """Return what a candidate may leave. A gradient that is too large also rounds by more."""
    return min(step.bound * (1 + step.error / (step.norm or step.error)), _MOST_LEFT * step.error)


def wrong_gradient(
    step: TwinStep, cause: Cause, seen: str, remedy: str, rank: int = 0, tensor: str = "", **figures: float
) -> Violation:
    """Return a violation in the step's gradient, with its error and its bound among the figures."""
    whole = step.comparison()
    figures |= {"error": whole.error, "bound": whole.bound}
    blamed = tensor or next(iter(step.beyond_bounds), None)
    return Violation(Stage.LOCAL, cause, step.number, rank, blamed, seen, remedy, figures)


def differs(step: TwinStep, scale: float = 1) -> str:
    """Say how large the error is and where, or else how much of it a wrong `scale` does not explain."""
    if scale == 1:
        share = as_share(step.comparison().error)
        return f"the gradient differs from one process's by {share}, most in {step.beyond_bounds[0]}"
    own, theirs = step.vector(step.twin.gradients.delivered), step.vector(step.delivered)
    share = as_share(norm(theirs - best_factor(own, theirs) * own) / norm(theirs))
    return f"the gradient differs from one process's by {share} apart from its scale"


def as_share(relative: float) -> str:
    """Format a relative difference, as a percentage unless it is huge."""
    return f"{100 * relative:.3g}%" if relative < 10 else f"{relative:.3g} times its size"


def _factor(factor: float) -> str:
    """Format a factor, and add the fraction if it is one over a whole number, as in "0.25 (1/4)"."""
    fraction = Fraction(factor).limit_denominator(128)
    if fraction.numerator == 1 < fraction.denominator and math.isclose(fraction, factor, rel_tol=1e-3):
        return f"{factor:.4g} ({fraction})"
    return f"{factor:.4g}"
