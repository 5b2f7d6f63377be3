"""Why a checked script's ranks have other weights or gradients than each other, and what mends that."""

from collections.abc import Sequence

import numpy as np

from bench.errors import listed
from bench.records import Cause
from bench.verify.causes.conduct import Conduct
from bench.verify.causes.fitting import fit
from bench.verify.causes.remedies import NO_SINGLE_CAUSE
from bench.verify.causes.twin import PARALLELIZE_ALL, as_share
from bench.verify.evidence import Hashes
from bench.verify.evidence.twin import RankUpdate, least_bound
from bench.verify.ledger import Stage, Violation, wrong_update
from bench.verify.sketch import norm

IN_ONE_ORDER = "Register them in the same order on every rank: that of a set, for one, differs by process."
_NEGLIGIBLE_WEIGHT = 0.01
_LAST_PASS = "Exchange on the last backward pass before an update: only the earlier ones go under no_sync()."
# The strategies that give every rank the weights of rank 0, as they wrap a model.
_BROADCASTING = ("DDP", "DeepSpeed", "bench.parallelize")


def misplaced(first: Hashes, other: Hashes) -> tuple[str, str] | None:
    """Return a name under which `other` holds what `first` has under a second, if their orders differ."""
    if [name for name in first if name in other] == [name for name in other if name in first]:
        return None
    holders = {digest: name for name, digest in first.items()}
    wrong = (name for name, digest in other.items() if first.get(name, digest) != digest)
    return next(((name, holders[other[name]]) for name in wrong if other[name] in holders), None)


def to_start_alike(ranks: Sequence[RankUpdate]) -> str:
    """Return the remedy for a tensor that has differed between the ranks from the start."""
    conduct = Conduct(ranks)
    wrapper = next((name for name in _BROADCASTING if name in conduct.strategy), None)
    if wrapper:
        return (
            f"{wrapper} broadcasts a model as it wraps it, so this tensor is outside that, or was loaded or "
            "initialised afterwards. Give it the same values on every rank."
        )
    if conduct.broadcast:
        return (
            f"The script does call {conduct.broadcast}, so that leaves this tensor out, or comes too early."
        )
    if conduct.has_no_wrapper:
        return "Nothing broadcasts it. Broadcast the weights before training, or build them from one seed."
    return "Every rank must begin with the same values of it."


def weights_began_apart(ranks: Sequence[RankUpdate], rank: int, name: str) -> Violation:
    """Say why a rank began its first step with other weights than rank 0."""
    seen, remedy = f"rank {rank}'s {name} differs from rank 0's.", to_start_alike(ranks)
    swapped = misplaced(ranks[0].evidence.weights, ranks[rank].evidence.weights)
    if swapped:
        name = swapped[0]
        seen = f"rank {rank} has its parameters in another order, so its {name} is rank 0's {swapped[1]}."
        remedy = f"They are broadcast and averaged by position. {IN_ONE_ORDER}"
    return Violation(Stage.WEIGHTS, Cause.REPLICAS_DIFFER, ranks[0].evidence.step, rank, name, seen, remedy)


def weights_parted(
    before: Sequence[RankUpdate], ranks: Sequence[RankUpdate], rank: int, name: str
) -> Violation:
    """Say why a rank's weights are no longer rank 0's, although the step `before` showed no difference."""
    left, right = (before[number].weights_after.get(name) for number in (0, rank))
    if left is not None and right is not None and not np.array_equal(left, right, equal_nan=True):
        seen = f"rank {rank}'s update of {name} is not rank 0's."
        if before[0].exchanges_in_step:
            remedy = "The optimizer exchanges within its step, and must leave every rank the same weights."
        else:
            remedy = (
                f"They had the same gradient and rate. {NO_SINGLE_CAUSE}: the optimizer may draw at random, "
                "or its state may have been changed on some ranks."
            )
        return wrong_update(before[0].evidence.step, rank, name, seen, remedy, splits_replicas=True)
    seen = f"rank {rank}'s {name} differs from rank 0's."
    if name in before[0].evidence.weights:
        remedy = "They agreed before: look for anything that changes weights on some ranks only."
    else:  # this is the first step of its model
        remedy = to_start_alike(ranks)
    return Violation(Stage.WEIGHTS, Cause.REPLICAS_DIFFER, ranks[0].evidence.step, rank, name, seen, remedy)


def not_reduced(ranks: Sequence[RankUpdate], first: int, rank: int, name: str) -> Violation:
    """Say why `rank` got another gradient for a tensor than the `first` rank that holds the same elements."""
    left, right = (ranks[number].gradients.delivered.get(name, np.zeros(1)) for number in (first, rank))
    distance = norm(left - right) / (max(norm(left), norm(right)) or 1)
    cause = Cause.NOT_REDUCED
    seen = f"rank {rank}'s gradient of {name} differs from rank {first}'s by {as_share(distance)}."
    tolerance = least_bound(ranks[0].roundoff) * norm(right)
    own, theirs = ([g[name] for g in ranks[number].gradients.local if name in g] for number in (rank, first))
    is_comparable = len(left) == len(right)
    has_others = is_comparable and fit(own, right, tolerance) is None and bool(own and theirs)
    remedy = _to_exchange(ranks, name, has_others and fit([*own, *theirs], right, np.inf) is not None)
    factors = fit([left], right, tolerance) if is_comparable else None
    if factors is not None and abs(factors[0] - 1) > 1e-6:
        cause = Cause.LOCAL_GRADIENT
        seen = f"rank {rank}'s gradient of {name} is {factors[0]:.4g} times rank {first}'s."
        remedy = _to_scale_alike(ranks[first], ranks[rank])
    elif len(own) > 1 and is_comparable:
        # Find the backward passes that make up the gap between the two ranks' gradients.
        weights = fit(own + theirs, right - left, tolerance)
        sizes = np.zeros(1) if weights is None else abs(weights)
        kept = np.flatnonzero(sizes[: len(own)] > _NEGLIGIBLE_WEIGHT * sizes.max()) + 1
        if 0 < len(kept) < len(own):
            seen += f" A part of it was never exchanged: backward pass {listed(kept)} of {len(own)}."
            remedy = _to_exchange_all_passes(ranks[0])
    step, figures = ranks[0].evidence.step, {"difference": distance}
    return Violation(Stage.EXCHANGE, cause, step, rank, name, seen, remedy, figures, splits_replicas=True)


def _to_exchange(ranks: Sequence[RankUpdate], name: str, is_changed: bool) -> str:
    """Return the remedy for a gradient that differs. If it `is_changed`, it is not simply the rank's own."""
    conduct, calls = Conduct(ranks), ranks[0].habits.ddp_calls
    if ranks[0].strategies:
        return PARALLELIZE_ALL
    if calls and not calls[-1]:
        return _LAST_PASS
    if "DDP" in conduct.strategy and not calls:
        return "DDP exchanges only after its own forward pass. Call the wrapper, and not its .module."
    if conduct.has_no_wrapper and not conduct.exchange_by_hand:
        return "Nothing was seen to exchange it. Wrap the model in DDP, or all-reduce every gradient."
    if name in ranks[0].updated and conduct.has_no_wrapper:
        return (
            f"The script does call {conduct.exchange_by_hand}, but the optimizer's step leaves the ranks "
            "with different weights. If each updates a shard, it must then gather all the others'."
        )
    if is_changed:
        return (
            f"It is not the rank's own gradient either. {NO_SINGLE_CAUSE}: each rank may change it after the "
            "exchange, or not wait for the exchange."
        )
    if conduct.has_no_wrapper:
        return (
            f"The script does exchange, by {conduct.exchange_by_hand}, but the result never reaches {name}."
        )
    return (
        f"{conduct.strategy or 'The exchange'} leaves this tensor out. It must be inside the wrapped model, "
        "and require a gradient when that is wrapped."
    )


def _to_exchange_all_passes(update: RankUpdate) -> str:
    calls = update.habits.ddp_calls
    if calls and calls[-1]:
        return "Its forward pass did not go through DDP's wrapper. Call that for every pass."
    return _LAST_PASS


def _to_scale_alike(first: RankUpdate, other: RankUpdate) -> str:
    scales = first.habits.loss.by_scaler, other.habits.loss.by_scaler
    if scales[0] != scales[1]:
        return (
            f"Their gradient scalers have the scales {scales[0]:g} and {scales[1]:g}. Give every rank the "
            "same state of the scaler, also when resuming."
        )
    return "After the exchange, scale or clip by the same number on every rank."
