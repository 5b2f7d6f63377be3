"""Why the ranks' gradient is not the twin's, or not each other's, and what usually mends that.

The candidates are fitted on sketches: of the delivered gradients, and of each backward pass's own. A remedy
is given in the framework's own terms where the script has one.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction

import numpy as np

from bench.errors import listed
from bench.records import Cause
from bench.verify.causes.exchange import CLIP_SHARDS
from bench.verify.causes.fitting import SPARE_EQUATIONS, best_factor, explains, fit, is_by_ranks, is_near
from bench.verify.evidence.twin import RankUpdate, TwinStep, least_bound
from bench.verify.ledger import Doubt, Note, Observation, Stage, Violation
from bench.verify.sketch import Vector, norm

_MOST_LEFT = 0.25  # the share of the error that a candidate may leave
_NEGLIGIBLE_WEIGHT = 0.01
_MOST_CLIP_MISMATCH = 1.2

PARALLELIZE_ALL = "Give every model that trains to bench.parallelize, and keep all parameters inside them."
_LAST_PASS = "Exchange on the last backward pass before an update: only the earlier ones go under no_sync()."
_CLIP_AFTER_EXCHANGE = "Clip once, after the gradients have been averaged."
_WEIGHTING_REMEDIES = {
    "transformers": (
        "Use average_tokens_across_devices=True. Have a loss of your own divide its sum by "
        "num_items_in_batch, and if it overrides compute_loss, multiply by args.world_size."
    ),
    "accelerate": (
        "Sum the loss, divide by accelerator.reduce(count), and multiply by accelerator.num_processes."
    ),
    "lightning": "Sum the loss, divide by self.all_gather(count).sum(), and multiply by trainer.world_size.",
}
_NAMES_OF_THE_WORLD_SIZE = {
    "transformers": "args.world_size",
    "accelerate": "accelerator.num_processes",
    "lightning": "trainer.world_size",
    "deepspeed": "engine.dp_world_size",
}


def not_reduced(ranks: Sequence[RankUpdate], first: int, rank: int, name: str) -> Violation:
    """Say why `rank` got another gradient for a tensor than the `first` rank that holds the same elements."""
    left, right = (ranks[number].gradients.delivered.get(name, np.zeros(1)) for number in (first, rank))
    distance = norm(left - right) / (max(norm(left), norm(right)) or 1)
    cause = Cause.NOT_REDUCED
    seen = f"rank {rank}'s gradient of {name} differs from rank {first}'s by {_share(distance)}."
    remedy = (
        "Exchange every gradient before the update. Under DDP, call the wrapper and not its .module, and "
        "keep all parameters inside it."
    )
    if ranks[0].strategies:
        remedy = PARALLELIZE_ALL
    tolerance = least_bound(ranks[0].roundoff) * norm(right)
    own, theirs = ([g[name] for g in ranks[number].gradients.local if name in g] for number in (rank, first))
    factors = fit([left], right, tolerance) if len(left) == len(right) else None
    if factors is not None and abs(factors[0] - 1) > 1e-6:
        cause = Cause.LOCAL_GRADIENT
        seen = f"rank {rank}'s gradient of {name} is {factors[0]:.4g} times rank {first}'s."
        remedy = "After the exchange, scale or clip by the same number on every rank."
    elif len(own) > 1 and len(left) == len(right):
        # Find the backward passes that make up the gap between the two ranks' gradients.
        weights = fit(own + theirs, right - left, tolerance)
        sizes = np.zeros(1) if weights is None else abs(weights)
        kept = np.flatnonzero(sizes[: len(own)] > _NEGLIGIBLE_WEIGHT * sizes.max()) + 1
        if 0 < len(kept) < len(own):
            seen += f" A part of it was never exchanged: backward pass {listed(kept)} of {len(own)}."
            remedy = _LAST_PASS
    step, figures = ranks[0].evidence.step, {"difference": distance}
    return Violation(Stage.EXCHANGE, cause, step, rank, name, seen, remedy, figures, splits_replicas=True)


def hidden_by_clipping(step: TwinStep) -> Iterator[Observation]:
    """Find a wrong scale in gradients that agree only because both sides were clipped to one norm."""
    clips = {update.gradients.clip for update in step.ranks}
    theirs, own = clips.pop(), step.twin.gradients.clip
    if not clips and theirs and own and abs(math.log(own / theirs)) > math.log(_MOST_CLIP_MISMATCH):
        yield _scaled(step, own / theirs, is_clipped=True)


def explain(step: TwinStep) -> Observation | None:
    """Return the first known mistake that has the form of the error.

    Other samples could not give the error such a form, but a random weight that the twin lacks could.
    """
    found = _clipped_apart(step) or _multiple(step) or _multiples(step) or _reweighted(step)
    if not (isinstance(found, Violation) and step.twin.other_draw):
        return found
    is_telling = is_by_ranks(found.figures.get("factor", 1), len(step.ranks))
    return found if is_telling else found.as_doubt(f"But {step.twin.other_draw}.")


def inconclusive(step: TwinStep) -> Doubt:
    """Describe an error of no known form, when the twin may not have had the ranks' inputs."""
    text = f"at step {step.number} {_differs(step)}. That proves nothing, since {step.twin.uncertain[0]}."
    return Doubt(text, Stage.LOCAL, waives=(Stage.LOCAL,))


def unexplained(step: TwinStep) -> Violation:
    """Describe an error of no known form, when the twin is known to have had the ranks' inputs."""
    local = [gradient for _, gradient in _passes(step)]
    if not local:
        return _violation(step, Cause.UNEXPLAINED, f"{_differs(step)}, and the ranks' own were not seen.", "")
    own_local = [step.vector(of_pass) for of_pass in step.twin.gradients.local]
    sides = (local, step.delivered), (own_local, step.twin.gradients.delivered)
    if all(fit(passes, step.vector(delivered), step.bound) is not None for passes, delivered in sides):
        seen = f"{_differs(step)}, and no weighting of the ranks' own gradients gives it."
        remedy = (
            "The loss ties samples together, and each rank sees only its own: a contrastive or ratio loss, "
            "or terms with counts of their own. Gather or all-reduce what it needs, with "
            "torch.distributed.nn to keep the gradient."
        )
        return _violation(step, Cause.COUPLED_SAMPLES, seen, remedy)
    seen = f"{_differs(step)}, and it was changed between the backward pass and the update."
    remedy = (
        "Look for clipping or normalising that is done before the exchange or on a shard, and for an "
        "exchange that loses precision or is not waited for."
    )
    return _violation(step, Cause.LOCAL_GRADIENT, seen, remedy)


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
        return _clipping(step, CLIP_SHARDS)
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
        return _clipping(step, _CLIP_AFTER_EXCHANGE)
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
    remedy = (
        "A plain all_gather carries no gradient, so what comes before it gets 1/N of what comes after. "
        "Gather with torch.distributed.nn.all_gather. If you exchange by hand, divide every tensor by the "
        "number of ranks."
    )
    return _violation(step, Cause.GRADIENT_SCALE, seen, remedy, tensor=name, factor=factors[name])


def _reweighted(step: TwinStep) -> Observation | None:
    """Try the candidate that both sides mix the same backward passes, but with other weights."""
    passes = _passes(step)
    local = [gradient for _, gradient in passes]
    given = fit(local, step.vector(step.delivered), _tolerance(step))
    due = fit(local, step.vector(step.twin.gradients.delivered), _tolerance(step))
    if given is None or due is None or len(local) < 2:
        return None
    if (due <= _NEGLIGIBLE_WEIGHT**2 * abs(due).max()).any():
        return Doubt(f"at step {step.number} the twin did not use all the ranks' samples.", Stage.LOCAL)
    if len({update.gradients.clip for update in step.ranks}) > 1 and not step.ranks[0].shards:
        return _clipping(step, _CLIP_AFTER_EXCHANGE)
    ratios = given / abs(given).sum() / (due / due.sum())
    is_accumulated = len(passes) > len(step.ranks)
    if abs(ratios).min() < _NEGLIGIBLE_WEIGHT**2:
        rank = passes[abs(ratios).argmin()][0]
        who = f"a micro-batch of rank {rank}" if is_accumulated else f"rank {rank}"
        seen = f"{_differs(step)}: {who} has no part in it."
        remedy = "Every backward pass of every rank must reach the exchange."
        return _violation(step, Cause.MISSING_RANK, seen, remedy, rank=rank)
    worst = abs(ratios - 1).argmax()
    rank = passes[worst][0]
    whose = f"a micro-batch of rank {rank}" if is_accumulated else f"rank {rank}'s share"
    seen = f"{_differs(step)}: {whose} weighs {ratios[worst]:.3f} times what it should."
    by_hand = "Sum the loss, divide by the all-reduced count, and multiply by the number of ranks."
    how = _for_framework(_WEIGHTING_REMEDIES, step.ranks[0].frameworks, by_hand)
    remedy = f"Each rank takes the mean over its own targets, and their numbers differ. {how}"
    return _violation(step, Cause.UNEQUAL_WEIGHTING, seen, remedy, rank=rank, weight=float(ratios[worst]))


def _clipping(step: TwinStep, remedy: str) -> Violation:
    factors = listed(f"{update.gradients.clip or 1:.3g}" for update in step.ranks)
    seen = (
        f"{_differs(step)}: clipping scaled it by {factors} on the ranks, and by "
        f"{step.twin.gradients.clip or 1:.3g} in one process."
    )
    return _violation(step, Cause.LOCAL_GRADIENT, seen, remedy)


def _scaled(step: TwinStep, factor: float, is_clipped: bool = False) -> Observation:
    """Judge a factor on the whole gradient, which the learning rate or the twin's batch size may excuse."""
    first, twin = step.ranks[0], step.twin
    when = ", before clipping" if is_clipped else ""
    seen = f"every gradient is {_factor(factor)} times one process's{when}."
    rates = zip(first.evidence.rates, (group.get("lr", 0) for group in twin.hyperparameters), strict=False)
    is_made_up_for = all(own and is_near(factor * its, own) for its, own in rates)
    if is_made_up_for and first.is_plain_sgd and not is_clipped:
        return Note(f"{seen} The learning rate makes up for it.", Cause.GRADIENT_SCALE)

    is_divided = is_near(factor * len(step.ranks), 1)
    if is_divided:
        remedy = (
            "The ranks' gradients are averaged where they should add up: the loss is a sum, is divided by "
            "the ranks or by the whole batch's count, or comes after a plain all_gather. Multiply the loss "
            f"by {_for_framework(_NAMES_OF_THE_WORLD_SIZE, first.frameworks, 'the number of ranks')}."
        )
    elif is_near(factor, len(step.ranks)):
        remedy = "The ranks' gradients are summed, not averaged. Divide by the number of ranks, once."
    else:
        remedy = "Look for a factor in the loss or the gradients that depends on the number of ranks."
    violation = _violation(step, Cause.GRADIENT_SCALE, seen, remedy, factor=factor)

    batch_sizes = {first.rows, *(len(batch.indices or ()) for batch in first.batches)} - {0}
    divisors = (first.gradients.divisors & twin.gradients.divisors) - {0, 1}
    constants = [divisor for divisor in divisors if any(divisor % size == 0 for size in batch_sizes)]
    if twin.is_enlarged and is_divided and constants:
        return violation.as_doubt(
            f"But the loss is divided by {max(constants):g}, which may hold one rank's batch size. If so, "
            'give the twin the whole batch\'s, as in twin_args="--batch-size N".'
        )
    return violation


def _passes(step: TwinStep) -> list[tuple[int, Vector]]:
    """Return the rank and the gradient of each backward pass whose gradient is not zero."""
    passes = ((rank, of_pass) for rank, update in enumerate(step.ranks) for of_pass in update.gradients.local)
    return [(rank, step.vector(of_pass)) for rank, of_pass in passes if any(map(np.any, of_pass.values()))]


def _tolerance(step: TwinStep) -> float:
    """Return what a candidate may leave. A gradient that is too large also rounds by more."""
    return min(step.bound * (1 + step.error / (step.norm or step.error)), _MOST_LEFT * step.error)


def _violation(
    step: TwinStep, cause: Cause, seen: str, remedy: str, rank: int = 0, tensor: str = "", **figures: float
) -> Violation:
    whole = step.comparison()
    figures |= {"error": whole.error, "bound": whole.bound}
    blamed = tensor or next(iter(step.beyond_bounds), None)
    return Violation(Stage.LOCAL, cause, step.number, rank, blamed, seen, remedy, figures)


def _for_framework(choices: Mapping[str, str], frameworks: Collection[str], otherwise: str) -> str:
    return next((text for framework, text in choices.items() if framework in frameworks), otherwise)


def _differs(step: TwinStep) -> str:
    share = _share(step.comparison().error)
    return f"the gradient differs from one process's by {share}, most in {step.beyond_bounds[0]}"


def _share(relative: float) -> str:
    return f"{100 * relative:.3g}%" if relative < 10 else f"{relative:.3g} times its size"


def _factor(factor: float) -> str:
    """Format a factor, and add the fraction if it is one over a whole number, as in "0.25 (1/4)"."""
    fraction = Fraction(factor).limit_denominator(128)
    if fraction.numerator == 1 < fraction.denominator and math.isclose(fraction, factor, rel_tol=1e-3):
        return f"{factor:.4g} ({fraction})"
    return f"{factor:.4g}"
