"""Why the ranks' gradient is not the twin's. An explanation must leave no more than rounding."""

import math
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from bench.errors import listed
from bench.records import Cause
from bench.verify.observations import Doubt, Note, Observation, Stage, Violation
from bench.verify.twin.messages import RankUpdate, Sketches
from bench.verify.twin.rules import remedies
from bench.verify.twin.rules.gradients import Step, Vector, assembled, floor_of, norm

_MOST_LEFT_UNEXPLAINED = 0.25  # of the error
_SPARE_EQUATIONS = 3  # or anything would fit
_NEGLIGIBLE_WEIGHT = 0.01
_MOST_CLIP_MISMATCH = 1.2


def unequal_replicas(ranks: Sequence[RankUpdate]) -> Violation | None:
    """Ranks that hold the same elements must get the same gradient for them."""
    first_holders: dict[tuple[str, object], int] = {}
    names = dict.fromkeys(name for update in ranks for name in update.evidence.gradients)
    for rank, update in enumerate(ranks):
        for name in names:
            first = first_holders.setdefault((name, update.shards.get(name)), rank)
            if update.evidence.gradients.get(name) != ranks[first].evidence.gradients.get(name):
                return _not_reduced(ranks, first, rank, name)
    return None


def _not_reduced(ranks: Sequence[RankUpdate], first: int, rank: int, name: str) -> Violation:
    sketches = [ranks[number].gradients.delivered.get(name) for number in (first, rank)]
    left, right = (np.zeros(1) if sketch is None else sketch for sketch in sketches)
    distance = norm(left - right) / (max(norm(left), norm(right)) or 1)
    cause, seen = (
        Cause.NOT_REDUCED,
        f"rank {rank}'s gradient of {name} differs from rank {first}'s by {_share(distance)}.",
    )
    remedy = remedies.NOT_REDUCED
    passes = [of_pass[name] for of_pass in ranks[rank].gradients.local if name in of_pass]
    tolerance = floor_of(ranks[0].roundoff) * norm(right)
    if (
        len(left) == len(right)
        and (fit := _fit(right, [left], tolerance)) is not None
        and abs(fit[0] - 1) > 1e-6
    ):
        cause, remedy = Cause.LOCAL_GRADIENT, remedies.SCALED_APART
        seen = f"rank {rank}'s gradient of {name} is {fit[0]:.4g} times rank {first}'s."
    elif len(passes) > 1 and len(left) == len(right):
        theirs = [of_pass[name] for of_pass in ranks[first].gradients.local if name in of_pass]
        if (fit := _fit(right - left, passes + theirs, tolerance)) is not None:
            kept = np.flatnonzero(abs(fit[: len(passes)]) > _NEGLIGIBLE_WEIGHT * abs(fit).max()) + 1
            if 0 < len(kept) < len(passes):
                seen += f" A part of it was never exchanged: backward pass {listed(kept)} of {len(passes)}."
                remedy = remedies.LAST_PASS
    step, figures = ranks[0].evidence.step, {"difference": distance}
    return Violation(Stage.EXCHANGE, cause, step, rank, name, seen, remedy, figures, splits_replicas=True)


def hidden_by_clipping(step: Step) -> Iterator[Observation]:
    """Where both sides are clipped to one norm, their gradients agree whatever their scale was."""
    clips = {update.gradients.clip for update in step.ranks}
    theirs, own = clips.pop(), step.twin.gradients.clip
    if not clips and theirs and own and abs(math.log(own / theirs)) > math.log(_MOST_CLIP_MISMATCH):
        yield _scaled(step, own / theirs, is_clipped=True)


def explain(step: Step) -> Observation | None:
    """From the form of the error. Other samples could not give it that form, but a random weight could."""
    found = _clipped_apart(step) or _multiple(step) or _multiples(step) or _reweighted(step)
    if not (isinstance(found, Violation) and step.twin.other_draw):
        return found
    is_telling = is_by_ranks(found.figures.get("factor", 1), len(step.ranks))
    return found if is_telling else found.as_doubt(f"But {step.twin.other_draw}.")


def is_by_ranks(factor: float, world_size: int) -> bool:
    """Whether it multiplies or divides by the number of ranks."""
    return _is_near(factor, world_size) or _is_near(factor * world_size, 1)


def inconclusive(step: Step) -> str:
    return f"at step {step.number} {_differs(step)}. That proves nothing, since {step.twin.uncertain[0]}."


def unexplained(step: Step) -> Violation:
    """For when the twin is known to have had the ranks' inputs."""
    theirs, own = step.vector(step.delivered), step.vector(step.twin.gradients.delivered)
    local = [step.vector(of_pass) for _, of_pass in _sources(step)]
    own_local = [step.vector(of_pass) for of_pass in step.twin.gradients.local]
    if not local or (
        _fit(theirs, local, step.bound) is not None and _fit(own, own_local, step.bound) is not None
    ):
        cause = Cause.COUPLED_SAMPLES if local else Cause.UNEXPLAINED
        seen = (
            "and no weighting of the ranks' own gradients gives it."
            if local
            else "and the ranks' own were not seen."
        )
        return _violation(step, cause, f"{_differs(step)}, {seen}", remedies.COUPLED if local else "")
    seen = f"{_differs(step)}, and it was changed between the backward pass and the update."
    return _violation(step, Cause.LOCAL_GRADIENT, seen, remedies.CHANGED)


def _clipped_apart(step: Step) -> Observation | None:
    clips = [update.gradients.clip for update in step.ranks]
    if not (all(clips) and (own := step.twin.gradients.clip)) or not step.ranks[0].shards:
        return None
    unclipped = (
        {
            name: sketch * own / (update.gradients.clip or 1)
            for name, sketch in update.gradients.delivered.items()
        }
        for update in step.ranks
    )
    left = norm(step.vector(assembled(step.ranks, unclipped)) - step.vector(step.twin.gradients.delivered))
    return _clipping(step, remedies.CLIP_SHARDS) if left <= _tolerance(step) else None


def _clipping(step: Step, remedy: str) -> Violation:
    factors = listed(f"{update.gradients.clip or 1:.3g}" for update in step.ranks)
    seen = (
        f"{_differs(step)}: clipping scaled it by {factors} on the ranks, and by "
        f"{step.twin.gradients.clip or 1:.3g} in one process."
    )
    return _violation(step, Cause.LOCAL_GRADIENT, seen, remedy)


def _multiple(step: Step) -> Observation | None:
    own = step.vector(step.twin.gradients.delivered)
    if (fit := _fit(step.vector(step.delivered), [own], _tolerance(step))) is None:
        return None
    theirs, clip = step.ranks[0].gradients.clip, step.twin.gradients.clip
    if not (theirs and clip and min(theirs, clip) < 1 - 1e-6):
        return _scaled(step, float(fit[0]))
    factor = float(fit[0]) * clip / theirs
    if abs(factor - 1) < _MOST_LEFT_UNEXPLAINED * abs(fit[0] - 1):
        return _clipping(step, remedies.CLIP_AFTER_EXCHANGE)
    return _scaled(step, factor, is_clipped=True)


def _scaled(step: Step, factor: float, is_clipped: bool = False) -> Observation:
    first, twin, world_size = step.ranks[0], step.twin, len(step.ranks)
    seen = (
        f"every gradient is {_factor(factor)} times one process's{', before clipping' if is_clipped else ''}."
    )
    rates = zip(first.evidence.rates, (group.get("lr", 0) for group in twin.hyperparameters), strict=False)
    if (
        first.is_plain_sgd
        and not is_clipped
        and all(_is_near(factor * theirs, own) and own for theirs, own in rates)
    ):
        return Note(f"{seen} The learning rate makes up for it.", Cause.GRADIENT_SCALE)
    remedy = remedies.for_factor(factor, world_size, first.frameworks)
    violation = _violation(step, Cause.GRADIENT_SCALE, seen, remedy, factor=factor)
    divisors = first.gradients.divisors & twin.gradients.divisors - {0, 1}
    constants = [n for n in divisors if any(rows and n % rows == 0 for rows in _batch_sizes(first))]
    if twin.is_enlarged and _is_near(factor * world_size, 1) and constants:
        return violation.as_doubt(
            f"But the loss is divided by {max(constants):g}, which may hold one rank's batch size. If so, "
            'give the twin the whole batch\'s, as in twin_args="--batch-size N".'
        )
    return violation


def _batch_sizes(update: RankUpdate) -> set[int]:
    return {update.rows, *(len(batch.indices or ()) for batch in update.batches)}


def _multiples(step: Step) -> Observation | None:
    """As when a temperature is used after a gather, and an encoder before it."""
    own, world_size, factors = step.twin.gradients.delivered, len(step.ranks), {}
    for name in step.beyond_bounds:
        if name not in own or name not in step.delivered or not norm(own[name]):
            return None
        theirs = step.delivered[name]
        factors[name] = factor = float(theirs @ own[name] / (own[name] @ own[name]))
        left = norm(theirs - factor * own[name])
        is_telling = len(theirs) > _SPARE_EQUATIONS or is_by_ranks(abs(factor), world_size)
        if not is_telling or left > min(step.bounds[name], _MOST_LEFT_UNEXPLAINED * norm(theirs - own[name])):
            return None
    name = max(factors, key=lambda name: abs(factors[name] - 1))
    alike = sum(_is_near(factor, factors[name]) for factor in factors.values())
    others = f" and {alike - 1} more of the {len(own)} tensors" if alike > 1 else ""
    seen = f"the gradient of {name}{others} is {_factor(factors[name])} times one process's."
    return _violation(
        step, Cause.GRADIENT_SCALE, seen, remedies.SOME_SCALED, tensor=name, factor=factors[name]
    )


def _reweighted(step: Step) -> Observation | None:
    sources = _sources(step)
    local = [step.vector(of_pass) for _, of_pass in sources]
    given = _fit(step.vector(step.delivered), local, _tolerance(step))
    due = _fit(step.vector(step.twin.gradients.delivered), local, _tolerance(step))
    if given is None or due is None or len(local) < 2:
        return None
    if (due <= _NEGLIGIBLE_WEIGHT * _NEGLIGIBLE_WEIGHT * abs(due).max()).any():
        return Doubt(f"at step {step.number} the twin did not use all the ranks' samples.", Stage.LOCAL)
    clips = {update.gradients.clip for update in step.ranks}
    if len(clips) > 1 and not step.ranks[0].shards:
        return _clipping(step, remedies.CLIP_AFTER_EXCHANGE)
    ratios = given / abs(given).sum() / (due / due.sum())
    is_missing = abs(ratios).min() < _NEGLIGIBLE_WEIGHT * _NEGLIGIBLE_WEIGHT
    worst = int(abs(ratios).argmin() if is_missing else abs(ratios - 1).argmax())
    rank, is_accumulated = sources[worst][0], len(sources) > len(step.ranks)
    if is_missing:
        seen = (
            f"{_differs(step)}: {'a micro-batch of ' if is_accumulated else ''}rank {rank} has no part in it."
        )
        return _violation(step, Cause.MISSING_RANK, seen, remedies.MISSING, rank=rank)
    whose = f"a micro-batch of rank {rank}" if is_accumulated else f"rank {rank}'s share"
    seen = f"{_differs(step)}: {whose} weighs {ratios[worst]:.3f} times what it should."
    remedy = remedies.for_weighting(step.ranks[0].frameworks)
    return _violation(step, Cause.UNEQUAL_WEIGHTING, seen, remedy, rank=rank, weight=float(ratios[worst]))


def _sources(step: Step) -> list[tuple[int, Sketches]]:
    """Each backward pass's own gradient, with its rank."""
    passes = ((rank, of_pass) for rank, update in enumerate(step.ranks) for of_pass in update.gradients.local)
    return [(rank, of_pass) for rank, of_pass in passes if any(map(np.any, of_pass.values()))]


def _fit(target: Vector, parts: Sequence[Vector], tolerance: float) -> Vector | None:
    """The weights under which the parts add up to the target, if there are any."""
    if not parts or np.count_nonzero(np.any(parts, axis=0)) < len(parts) + _SPARE_EQUATIONS:
        return None
    if not (np.isfinite(parts).all() and np.isfinite(target).all()):
        return None
    weights = np.linalg.lstsq(np.transpose(parts), target, rcond=None)[0]
    return np.asarray(weights, np.float64) if norm(target - weights @ parts) <= tolerance else None


def _tolerance(step: Step) -> float:
    return min(step.bound * (1 + step.error / (step.norm or step.error)), _MOST_LEFT_UNEXPLAINED * step.error)


def _violation(
    step: Step,
    cause: Cause,
    seen: str,
    remedy: str,
    rank: int = 0,
    tensor: str | None = None,
    **figures: float,
) -> Violation:
    whole, tensor = step.comparison(), tensor or next(iter(step.beyond_bounds), None)
    figures |= {"error": whole.error, "bound": whole.bound}
    return Violation(Stage.LOCAL, cause, step.number, rank, tensor, seen, remedy, figures)


def _differs(step: Step) -> str:
    return (
        f"the gradient differs from one process's by {_share(step.comparison().error)}, most in "
        f"{step.beyond_bounds[0]}"
    )


def _share(relative: float) -> str:
    return f"{100 * relative:.3g}%" if relative < 10 else f"{relative:.3g} times its size"


def _factor(factor: float) -> str:
    fraction = Fraction(factor).limit_denominator(128)
    is_reciprocal = fraction.numerator == 1 < fraction.denominator and math.isclose(
        fraction, factor, rel_tol=1e-3
    )
    return f"{factor:.4g}" + (f" ({fraction})" if is_reciprocal else "")


def _is_near(left: float, right: float) -> bool:
    return math.isclose(left, right, rel_tol=0.01)
