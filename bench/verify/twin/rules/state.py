"""Given the ranks' gradient and rates, the twin must make their update, and end with their buffers."""

from bench.records import Cause
from bench.verify.observations import Stage, Violation
from bench.verify.twin.rules.gradients import FLOAT32_ROUNDOFF, Step, assembled, floor_of, norm

_SHARE_OF_THE_UPDATE = 0.02
_ROUNDINGS_OF_THE_WEIGHTS = 32


def can_compare_updates(step: Step) -> bool:
    return bool(step.twin.has_same_state and step.twin.weights_after and step.ranks[0].weights_after)


def unequal_update(step: Step) -> Violation | None:
    before, after = step.twin.weights_before, step.twin.weights_after
    theirs = assembled(step.ranks, (update.weights_after for update in step.ranks))
    for name in (name for name in after if name in theirs):
        change, error = norm(after[name] - before[name]), norm(theirs[name] - after[name])
        rounding = _ROUNDINGS_OF_THE_WEIGHTS * FLOAT32_ROUNDOFF * norm(after[name])
        if error > _SHARE_OF_THE_UPDATE * change + rounding:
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
