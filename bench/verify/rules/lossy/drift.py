"""The replicas of a lossy method may drift apart, but not for good.

Nothing says when such a method synchronises, so the rule looks at the second half of the run, in which every
period that fits into the run ends at least once. Replicas that become equal there have not parted for good.

Under gossip they never do. But the optimizer's part of each step is known, and the rest is the method's. That
rest *pulls* if it takes away some of the distance between the ranks. A rank can do so without hearing from
any other, by shrinking its own latest steps. So the pulls must also take away the *old* distance, which the
ranks had half way.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from bench.errors import listed, plural
from bench.records import Cause
from bench.verify.evidence import Hashes
from bench.verify.ledger import Doubt, Note, Observation, Stage, Violation
from bench.verify.rules.lossy.sketches import LEAST_STEPS, RARER, StepSketches

_LEAST_PULL, _STRONG_PULL = 1e-4, 0.1  # as shares of the distance
# Shares of the old distance: it is gone if at most the first is left, and has stayed from the second on.
_GONE, _STAYED = 0.5, 0.7
_LONGER_WAIT = 4  # times the longest so far, after which the method may have stopped


@dataclass
class DriftState:
    """What the rule has seen so far. Checkpoints store its fields, so their names must stay."""

    # By tensor: the last step that pulled it or left it equal, the longest wait for one, and whether the
    # run's second half had one.
    last_pulled: list[int]
    longest_wait: list[int]
    pulled: list[bool]
    met: list[bool]  # it was equal on all ranks in the second half
    furthest: float = 0.0
    pulls_in_part: bool = False  # some pull has left the ranks apart
    # The ranks' old offsets from their mean, as a pull left them if there was any. Since then: the pulls, as
    # shares of the distance that each found, and the share of the old offsets that they took away.
    old: list[list[float]] = field(default_factory=list)
    old_follows_pull: bool = False
    pulled_since: float = 0.0
    old_pulled: float = 0.0
    # Of the second half's steps that pulled: their number, the inner products of the ranks' pulls, and how
    # much of those may be rounding.
    pulling_steps: int = 0
    products: list[list[float]] = field(default_factory=list)
    rounding: float = 0.0


class Drift:
    """Measures how far the replicas drift, and at the end judges whether the method held them together."""

    def __init__(self, names: Sequence[str], total_steps: int, has_plain_update: bool) -> None:
        """Without `has_plain_update`, the method may put its own in the place of the optimizer's."""
        self._names = names
        self._total_steps = total_steps
        self._real_moments = [0, 1, 2, 3] if has_plain_update else [0, 1, 3]
        self._offsets = np.zeros((0, 0))  # of each rank from the mean, after the last step
        count = len(names)
        self.state = DriftState([-1] * count, [0] * count, pulled=[False] * count, met=[False] * count)

    def add(self, step: StepSketches) -> None:
        if step.norm:
            squares = np.square(step.offsets[self._real_moments]).sum(2).mean(1)
            self.state.furthest = max(self.state.furthest, float(np.sqrt(squares.max())) / step.norm)
        self._offsets = step.offsets[-1]
        self._see_pulls(step)

    def conclude(
        self, step: int, final: Sequence[Hashes], is_silent: bool, momentum: float
    ) -> Iterator[Observation]:
        """Judge the run that ended with that step. `final` has each rank's weights, after any `close`.

        `is_silent` says that the ranks were seen to send nothing. `momentum` is the optimizer's.
        """
        apart: dict[int, int] = {}  # by a tensor's index, the first rank that ended unlike rank 0 in it
        for index, name in enumerate(self._names):
            for rank in (rank for rank, hashes in enumerate(final) if hashes[name] != final[0][name]):
                apart.setdefault(index, rank)
        if not apart:
            return
        index, rank = next(iter(apart.items()))
        parted = partial(Violation, Stage.WEIGHTS, Cause.REPLICAS_DIFFER, step, rank, self._names[index])
        if is_silent and self._total_steps >= LEAST_STEPS:
            seen = f"the ranks were apart, and had sent nothing at all in {self._total_steps} steps."
            yield parted(seen, f"Look at the method's collectives. {RARER}")
        if not any(self.state.pulled) and self._old_share_left() <= _GONE:
            seen = "the ranks were apart, and the method had never written to their weights to join them."
            yield parted(seen).as_doubt(
                "Yet their earlier distance was gone. A pull through the gradient cannot be checked."
            )
            return
        for index, rank in apart.items():
            yield from self._on_tensor(step, index, rank)
        yield from self._on_groups(step)
        if not all(self.state.met[index] for index in apart):
            yield from self._on_old_distance(parted, momentum)

    def _see_pulls(self, sketches: StepSketches) -> None:
        state, step, offsets = self.state, sketches.ranks[0].step, sketches.offsets
        before, moves = offsets[0::2], offsets[1::2] - offsets[0::2]
        squares, overlap = sketches.by_tensor(before * before), sketches.by_tensor(before * moves)
        shares = np.divide(-overlap, squares, out=np.zeros_like(squares), where=squares > 0).sum(0)
        are_equal = sketches.by_tensor(np.abs(offsets[-1])) == 0
        are_pulled = shares > _LEAST_PULL
        state.pulls_in_part |= bool((are_pulled & ~are_equal).any())
        is_late = step >= self._total_steps // 2
        for index in np.flatnonzero(are_equal | are_pulled):
            state.longest_wait[index] = max(state.longest_wait[index], step - state.last_pulled[index])
            state.last_pulled[index] = step
            if is_late:
                state.met[index] |= bool(are_equal[index])
                state.pulled[index] = True
        if is_late and are_pulled.any():
            state.pulling_steps += 1
            state.products = (np.array(state.products or 0) + sum(move @ move.T for move in moves)).tolist()
            state.rounding += sketches.rounding
        if state.old_follows_pull and is_late:
            old = np.array(state.old)
            state.pulled_since += float(-overlap.sum() / squares.sum(1).max()) if are_pulled.any() else 0
            state.old_pulled -= float((moves * old).sum() / np.square(old).sum())
        elif are_pulled.any() or not (state.old_follows_pull or is_late):
            state.old = offsets[-1].tolist()
            state.old_follows_pull = bool(are_pulled.any() and offsets[-1].any())

    def _on_tensor(self, step: int, index: int, rank: int) -> Iterator[Observation]:
        """Judge a tensor in which that rank ended apart from rank 0."""
        state, name = self.state, self._names[index]
        wait = step - state.last_pulled[index]
        seen = (
            f"rank {rank}'s {name} differs from rank 0's, and nothing has brought the ranks closer in it for "
            f"{plural(wait, 'step')}."
        )
        remedy = f"Give all ranks the same gradient, or average their weights now and then. {RARER}"
        found = Violation(Stage.WEIGHTS, Cause.REPLICAS_DIFFER, step, rank, name, seen, remedy)
        if not state.pulled[index]:
            # A method that picks elements by chance may have missed a small tensor.
            may_be_missed = state.pulls_in_part and any(state.pulled)
            yield found.as_doubt("Use more steps.") if wait < LEAST_STEPS or may_be_missed else found
        elif wait >= max(LEAST_STEPS, _LONGER_WAIT * state.longest_wait[index]):
            yield found.as_doubt(f"Before, that took at most {state.longest_wait[index]}. {RARER}")

    def _old_share_left(self) -> float:
        old = np.array(self.state.old)
        return float((self._offsets * old).sum() / np.square(old).sum()) if old.any() else 1.0

    def _on_old_distance(self, parted: Callable[..., Violation], momentum: float) -> Iterator[Observation]:
        """Judge replicas that were pulled, but never became equal."""
        state, left = self.state, self._old_share_left()
        # The loss's own curvature wears a distance away too, in time, so the pulls must account for it. They
        # do if they point against it, or are strong: those around a ring turn it as they shrink it.
        are_strong = state.pulled_since >= _STRONG_PULL * state.pulling_steps
        if (left <= _GONE and state.old_pulled >= _GONE / 2) or (left <= _GONE / 2 and are_strong):
            return
        # Momentum may keep a distance up that the pulls do take away.
        is_kept_up = (
            momentum ** (self._total_steps / 2) > _GONE / 2 or 2 * state.old_pulled > state.pulled_since
        )
        if left >= _STAYED and state.pulled_since >= _STAYED and state.pulling_steps > 1 and not is_kept_up:
            seen = (
                f"the ranks still had {min(left, 1):.0%} of their distance of half way. The method shrinks "
                "each rank's own latest steps, and takes away nothing older."
            )
            yield parted(seen, "Look at whether each rank uses what the others have sent.")
        else:
            text = (
                "The ranks never became equal, nor was the method seen to halve their distance of half way."
            )
            yield Doubt(f"{text} Use more steps.", Stage.WEIGHTS, Cause.REPLICAS_DIFFER)

    def _on_groups(self, step: int) -> Iterator[Observation]:
        """Find groups of ranks that are each pulled together, but never towards each other.

        The pulls then cancel within each group, so that some weighted sum of them is always zero.
        """
        state, ranks = self.state, len(self._offsets)
        if not (state.pulling_steps and ranks > 2):
            return
        products = np.array(state.products)
        # All pulls together always cancel, since they are taken from the mean. The addition rules that out.
        pulls, weightings = np.linalg.eigh(products + np.trace(products) / ranks)
        weighting = weightings[:, 0]
        if pulls[0] > state.rounding or np.square(weighting @ self._offsets).sum() <= state.rounding:
            return
        group = np.flatnonzero(np.isclose(weighting, weighting[0], atol=0.01)).tolist()
        other = next((rank for rank in range(ranks) if rank not in group), 0)
        who = f"ranks {listed(group)}" if len(group) > 1 else "rank 0"
        seen = f"nothing in the second half of the run has brought {who} closer to rank {other}."
        remedy = "Every rank must hear from every other in time, if only through a third."
        found = Violation(Stage.WEIGHTS, Cause.REPLICAS_DIFFER, step, other, None, seen, remedy)
        yield found if state.pulling_steps >= 2 * ranks else found.as_doubt("Use more steps.")


def note_on_end(final: Sequence[Hashes]) -> Iterator[Note]:
    if any(hashes != final[0] for hashes in final):
        yield Note("The ranks ended apart. The weights, their hash and the accuracy are those of rank 0.")
