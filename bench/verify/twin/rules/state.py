"""Given the ranks' gradient and rates, the twin must make their update, and end with their buffers."""

from collections.abc import Iterator

import numpy as np

from bench.records import Cause
from bench.verify.observations import Observation, Stage, Violation
from bench.verify.twin.rules.causes import is_by_ranks
from bench.verify.twin.rules.gradients import FLOAT32_ROUNDOFF, Step, Vector, assembled, floor_of, norm

_SHARE_OF_THE_UPDATE = 0.02
_ROUNDINGS_OF_THE_WEIGHTS = 32


def can_compare_updates(step: Step) -> bool:
    """A twin whose weights are not finite gives no tolerance, and so nothing to compare with."""
    own = step.twin.weights_after
    is_finite = all(np.isfinite(weights).all() for weights in own.values())
    return bool(step.twin.has_same_state and own and is_finite and step.ranks[0].weights_after)


def unequal_update(step: Step) -> Violation | None:
    before, after = step.twin.weights_before, step.twin.weights_after
    theirs = assembled(step.ranks, (update.weights_after for update in step.ranks))
    for name in (name for name in after if name in theirs):
        change, error = norm(after[name] - before[name]), norm(theirs[name] - after[name])
        if not error <= _tolerance(change, after[name]):  # so that a rank's NaN counts
            share = error / (change or error)
            seen = (
                f"from the same gradient and rate, the update of {name} differs from one process's by "
                f"{share:.1%}."
            )
            remedy = (
                "Look for an optimizer that needs whole tensors and is given shards, and for state that "
                "depends on the number of ranks."
            )
            return Violation(
                Stage.UPDATE, Cause.OPTIMIZER_UPDATE, step.number, 0, name, seen, remedy, {"error": share}
            )
    return None


def _tolerance(change: float, weights: Vector) -> float:
    return _SHARE_OF_THE_UPDATE * change + _ROUNDINGS_OF_THE_WEIGHTS * FLOAT32_ROUNDOFF * norm(weights)


class BetweenUpdates:
    """What the script itself does to the weights, as by clamping or averaging them, the twin must do too."""

    def __init__(self) -> None:
        self._after: dict[str, tuple[Vector, float]] = {}  # the ranks' weights, and the twin's tolerance
        self._replaced: dict[str, tuple[Vector, Vector]] = {}  # for the first time since then

    def __call__(self, step: Step) -> Iterator[Observation]:
        self._replaced = step.twin.replaced_weights | self._replaced
        before = assembled(step.ranks, (update.weights_before for update in step.ranks))
        for name, weights in before.items():
            replaced, (after, tolerance) = self._replaced.pop(name, None), self._after.pop(name, (weights, 0))
            # A change that is undone, as when an average is swapped in for a test, does not count.
            if replaced and (change := norm(weights - after)) > tolerance:
                own, theirs = replaced
                if norm(theirs - own) > tolerance + _SHARE_OF_THE_UPDATE * change:
                    yield _changed_between_updates(step, name, own, theirs)
        if can_compare_updates(step) and not unequal_update(step):
            for name, after in assembled(step.ranks, (update.weights_after for update in step.ranks)).items():
                self._after[name] = after, _tolerance(norm(after - before[name]), after)


def _changed_between_updates(step: Step, name: str, own: Vector, theirs: Vector) -> Observation:
    factor, error = float(theirs @ own / (own @ own or 1)), norm(theirs - own) / max(norm(own), norm(theirs))
    is_summed = is_by_ranks(factor, len(step.ranks)) and norm(theirs - factor * own) < 0.01 * norm(theirs)
    result = f"is {factor:.3g} times one process's" if is_summed else f"is {error:.2%} from one process's"
    seen = f"the script has changed {name} since the last update, and it {result}."
    remedy = "An all_reduce of the weights sums them. Divide by the number of ranks, once."
    found = Violation(
        Stage.UPDATE, Cause.OPTIMIZER_UPDATE, step.number, 0, name, seen, remedy, {"error": error}
    )
    return found if is_summed else found.as_doubt("That may come of noise, or of a copy that the twin keeps.")


def unequal_buffer(step: Step) -> Violation | None:
    """Of those that the step changed on both sides. A norm layer's statistics are left to a note."""
    disturbed = step.control.buffers if step.control else {}
    for rank, update in enumerate(step.ranks):
        for name, own in step.twin.buffers.items():
            if (theirs := update.buffers.get(name)) is None or theirs.shape != own.shape:
                continue
            error, size = norm(theirs - own), max(norm(own), norm(theirs))
            other = disturbed.get(name, own)
            noise = norm(other - own) if other.shape == own.shape else 0
            if error > max(floor_of(update.roundoff) * size, 3 * noise):
                seen = f"rank {rank}'s buffer {name} differs from one process's by {100 * error / size:.3g}%."
                remedy = "It is updated from the rank's own batch. All-reduce or gather what goes into it."
                figures = {"error": error / size}
                return Violation(
                    Stage.BUFFERS, Cause.BUFFERS_DIFFER, step.number, rank, name, seen, remedy, figures
                )
    return None
