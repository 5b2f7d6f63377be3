"""The rules that hold a checked script's state against its twin's.

Given the ranks' gradient and rates, the twin must make their update and end with their buffers. Differences
that people mean get a note with their size.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from bench.records import Cause
from bench.verify.causes import fitting
from bench.verify.causes.conduct import Conduct
from bench.verify.causes.remedies import NO_SINGLE_CAUSE
from bench.verify.evidence.twin import FLOAT32_ROUNDOFF, TIMES_THE_CONTROL, RankUpdate, TwinStep, least_bound
from bench.verify.ledger import Note, Observation, Stage, Violation, wrong_update
from bench.verify.sketch import Vector, norm

# Two updates may differ by a share of their size, and by some roundings of the weights.
_SHARE_OF_THE_UPDATE = 0.02
_ROUNDINGS_OF_THE_WEIGHTS = 32


def can_compare_updates(step: TwinStep) -> bool:
    """Return whether the twin began as the ranks did, and ended finite, so that it gives a tolerance."""
    own = step.twin.weights_after
    is_finite = all(np.isfinite(weights).all() for weights in own.values())
    return bool(step.twin.has_same_state and own and is_finite and step.ranks[0].weights_after)


def same_update(step: TwinStep) -> Violation | None:
    """The ranks' update must be the twin's."""
    before, after = step.twin.weights_before, step.twin.weights_after
    theirs = step.assembled(update.weights_after for update in step.ranks)
    for name in (name for name in after if name in theirs):
        change = norm(after[name] - before[name])
        error = norm(theirs[name] - after[name])
        if not error <= _tolerance(change, after[name]):  # so that a rank's NaN counts
            share = error / (change or error)
            seen = (
                f"from the same gradient and rate, the update of {name} differs from one process's by "
                f"{share:.1%}."
            )
            remedy = _why_other_update(step, name, theirs[name] - before[name], after[name] - before[name])
            return wrong_update(step.number, 0, name, seen, remedy, {"error": share})
    return None


def _why_other_update(step: TwinStep, name: str, theirs: Vector, own: Vector) -> str:
    """Return what the evidence says of a change `theirs` to a tensor, where the twin made `own`."""
    state = step.twin.optimizer_state.get(name)
    states = [update.optimizer_state[name] for update in step.ranks if name in update.optimizer_state]
    is_sharded = name in step.ranks[0].shards
    if state is not None and states:
        has_other_entries = all(of_rank.keys() != state.keys() for of_rank in states)
        if has_other_entries or (not is_sharded and state not in states):
            return (
                "The ranks' optimizer began with another state than one process's. Look at how a checkpoint "
                "is loaded into it."
            )
    factor = fitting.best_factor(own, theirs)
    if fitting.explains(factor * own, theirs, _SHARE_OF_THE_UPDATE * norm(own)):
        return f"It is {factor:.3g} times as large. Look for a factor that depends on the number of ranks."
    if is_sharded:
        return "The optimizer gets a shard of it, which will not do for a rule that needs a whole tensor."
    return f"{NO_SINGLE_CAUSE}: look for settings or state that depend on the number of ranks."


def _tolerance(change: float, weights: Vector) -> float:
    return _SHARE_OF_THE_UPDATE * change + _ROUNDINGS_OF_THE_WEIGHTS * FLOAT32_ROUNDOFF * norm(weights)


class BetweenUpdates:
    """What the script itself does to the weights, as by clamping or averaging them, the twin must do too."""

    def __init__(self) -> None:
        # The ranks' weights as their last update left them, and how far the twin's may have been from those.
        self._after: dict[str, tuple[Vector, float]] = {}
        # The twin's weights and the ranks', when these first replaced those since then.
        self._replaced: dict[str, tuple[Vector, Vector]] = {}

    def __call__(self, step: TwinStep) -> Iterator[Observation]:
        self._replaced = step.twin.replaced_weights | self._replaced
        before = step.assembled(update.weights_before for update in step.ranks)
        for name, weights in before.items():
            after, tolerance = self._after.pop(name, (weights, 0))
            replaced = self._replaced.pop(name, None)
            if weights.shape != after.shape:  # the name has passed to another tensor
                continue
            # A change that is undone, as when an average is swapped in for a test, does not count.
            change = norm(weights - after)
            if replaced and change > tolerance:
                own, theirs = replaced
                if norm(theirs - own) > tolerance + _SHARE_OF_THE_UPDATE * change:
                    yield _changed_between_updates(step, name, own, theirs)
        if can_compare_updates(step) and not same_update(step):
            for name, after in step.assembled(update.weights_after for update in step.ranks).items():
                self._after[name] = after, _tolerance(norm(after - before[name]), after)


def _changed_between_updates(step: TwinStep, name: str, own: Vector, theirs: Vector) -> Observation:
    """Return a violation if the weights were summed over the ranks, and a doubt for any other change."""
    error = norm(theirs - own) / max(norm(own), norm(theirs))
    factor = fitting.best_factor(own, theirs)
    is_multiple = fitting.explains(factor * own, theirs, 0.01 * norm(theirs))
    is_summed = is_multiple and fitting.is_by_ranks(factor, len(step.ranks))
    result = f"is {factor:.3g} times one process's" if is_summed else f"is {error:.2%} from one process's"
    seen = f"the script has changed {name} since the last update, and it {result}."
    remedy = "An all_reduce of the weights sums them. Divide by the number of ranks, once."
    found = wrong_update(step.number, 0, name, seen, remedy, {"error": error})
    return found if is_summed else found.as_doubt("That may come of noise, or of a copy that the twin keeps.")


def same_buffers(step: TwinStep) -> Violation | None:
    """The buffers that the step changed on both sides must agree. A norm layer's are left to a note."""
    disturbed = step.control.buffers if step.control else {}
    for rank, update in enumerate(step.ranks):
        for name, own in step.twin.buffers.items():
            theirs = update.buffers.get(name)
            if theirs is None or theirs.shape != own.shape:
                continue
            error = norm(theirs - own)
            size = max(norm(own), norm(theirs))
            other = disturbed.get(name, own)
            noise = norm(other - own) if other.shape == own.shape else 0
            if error > max(least_bound(update.roundoff) * size, TIMES_THE_CONTROL * noise):
                seen = f"rank {rank}'s buffer {name} differs from one process's by {100 * error / size:.3g}%."
                remedy = _to_update_alike(step, name)
                figures = {"error": error / size}
                return Violation(
                    Stage.BUFFERS, Cause.BUFFERS_DIFFER, step.number, rank, name, seen, remedy, figures
                )
    return None


def _to_update_alike(step: TwinStep, name: str) -> str:
    """Return the remedy for a buffer, by whether the ranks at least agree with each other on it."""
    first, *others = (update.buffers.get(name) for update in step.ranks)
    if first is not None and all(other is not None and np.array_equal(first, other) for other in others):
        return (
            "The ranks agree on it, so they do share something, but not the whole batch's value: perhaps one "
            "rank's, or a sum for a mean."
        )
    shared = Conduct(step.ranks).in_forward
    if shared:
        return f"The script does call {shared}, but some of what goes into it is still the rank's own."
    return "It is updated from the rank's own batch. All-reduce or gather what goes into it."


def dropout_notes(ranks: Sequence[RankUpdate], shares_masks: bool) -> Iterator[Note]:
    """Say that dropout was switched off, and whether the ranks would have drawn the same masks."""
    states = [update.dropout_state for update in ranks]
    if any(states):
        yield Note("Dropout was switched off on both sides, so that they could be compared.")
    if (all(states) and len(set(states)) == 1) or shares_masks:
        yield Note(
            f"All {len(ranks)} ranks draw the same dropout masks, so a batch has 1/{len(ranks)} as many "
            "distinct ones as in one process. A seed for each rank avoids that."
        )


def batch_norm_note(change: float, module: str) -> Note:
    """Say how much it matters that batch norm sees only each rank's share."""
    text = (
        "Batch norm takes its statistics from each rank's share, and the twin was made to do so too. Those "
        f"of the whole batch would change the output of {module} by {change:.1%}. SyncBatchNorm uses them."
    )
    return Note(text, "batch norm")
