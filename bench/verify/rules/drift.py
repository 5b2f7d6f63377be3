"""What must hold of any lossy method: it delivers something, and its replicas do not part for good.

Nothing says when such a method synchronises, or that its replicas ever become equal: under gossip they do
not. But the optimizer's part of each step is known, and the rest is the method's. So the rule asks whether
that rest *pulls*: whether it takes away some of the distance between the ranks. It looks at the second half
of the run, in which every period that fits into the run ends at least once.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from bench.errors import listed, plural
from bench.records import Cause
from bench.verify.evidence import Hashes, RunEvidence
from bench.verify.ledger import Doubt, Note, Observation, Stage, Violation
from bench.verify.sketch import Vector

_LEAST_STEPS = 5  # without a sign of the method, for it to be called absent
# Pulls are shares of the distance. One below the first is none, and together they must come to the second.
_LEAST_PULL, _ENOUGH_PULL = 1e-4, 0.1
_LONGER_WAIT = 4  # times the longest so far, after which the method may have stopped
_ROUNDINGS = 8  # of a weight, by which an average may move it that is equal on all ranks
_RARER = "If the method synchronises more rarely than that, use more steps."


@dataclass
class DriftState:
    """What the rule has seen so far. Checkpoints store its fields, so their names must stay."""

    furthest: float = 0.0
    # By tensor: the last step that pulled it or left it equal, the longest wait for one, and the pulls of
    # the run's second half.
    last_pulled: list[int] = field(default_factory=list)
    longest_wait: list[int] = field(default_factory=list)
    pulled: list[float] = field(default_factory=list)
    pulls_in_part: bool = False  # some pull has left the ranks apart
    # Of the second half's steps that pulled: their number, the inner products of the ranks' pulls, and how
    # much of those may be rounding.
    pulling_steps: int = 0
    products: list[list[float]] = field(default_factory=list)
    rounding: float = 0.0
    starved: int = 0  # the steps with a gradient since the last that delivered anything
    # A meeting is a step that leaves all ranks equal.
    starved_at_meeting: int = 0
    was_undone: bool = False  # the last one went back to the weights of the one before
    steps_since_meeting: int = 0
    weights_at_meeting: list[float] = field(default_factory=list)


class Drift:
    """Measures how far the replicas drift, and at the end judges whether the method held them together."""

    def __init__(self, widths: Mapping[str, int], total_steps: int, roundoff: float) -> None:
        """`widths` has the length of each tensor's sketch."""
        self._names = list(widths)
        self._starts = np.cumsum([0, *widths.values()])[:-1]
        self._total_steps = total_steps
        self._roundoff = roundoff
        self._offsets = np.zeros((0, 0))  # of each rank from the mean, after the last step
        count = len(widths)
        self.state = DriftState(last_pulled=[-1] * count, longest_wait=[0] * count, pulled=[0.0] * count)

    def add(self, ranks: Sequence[RunEvidence]) -> None:
        """Take one step's evidence."""
        # By moment, then by rank. The optimizer leads from `found` to `plain`, and the method does the rest.
        sketches = np.array([[np.frombuffer(part) for part in e.moves or ()] for e in ranks]).swapaxes(0, 1)
        if not np.isfinite(sketches).all():
            return
        begun, found, plain, left = sketches
        size = float(np.linalg.norm(left.mean(0)))
        rounding = len(ranks) * (_ROUNDINGS * self._roundoff * size) ** 2
        offsets = _from_their_mean(sketches)
        if size:
            distance = float(np.sqrt(np.square(offsets).sum((1, 2)).max() / len(ranks)))
            self.state.furthest = max(self.state.furthest, distance / size)
        self._offsets = offsets[-1]
        self._see_pulls(ranks[0].step, offsets, rounding)
        has_written = bool(np.square(found - begun + left - plain).sum() > rounding)
        self._see_delivery(ranks, begun[0], None if offsets[-1].any() else left[0], has_written)

    def conclude(self, step: int, final: Sequence[Hashes]) -> Iterator[Observation]:
        """Judge the run that ended with that step. `final` has each rank's weights, after any `close`."""
        starved = max(self.state.starved, self.state.starved_at_meeting if self.state.was_undone else 0)
        if 2 * starved > self._total_steps:
            seen = (
                f"the backend had delivered nothing of the ranks' gradients in {plural(starved, 'step')}: "
                "the weights did not learn from them."
            )
            remedy = f"Look at what it leaves in each parameter's grad, and at its own updates. {_RARER}"
            found = Violation(Stage.EXCHANGE, Cause.CORRUPT_GRADIENT, step, 0, None, seen, remedy)
            yield found if starved >= _LEAST_STEPS else found.as_doubt("Use more steps.")
        for index, name in enumerate(self._names):
            apart = [rank for rank, hashes in enumerate(final) if hashes[name] != final[0][name]]
            if apart:
                yield from self._on_tensor(step, index, apart[0])
        if any(hashes != final[0] for hashes in final):
            yield from self._on_groups(step)

    def _see_pulls(self, step: int, offsets: Vector, rounding: float) -> None:
        state = self.state
        before, moves = offsets[0::2], offsets[1::2] - offsets[0::2]
        squares, overlap = self._by_tensor(before * before), self._by_tensor(before * moves)
        shares = np.divide(-overlap, squares, out=np.zeros_like(squares), where=squares > 0).sum(0)
        are_equal = self._by_tensor(np.abs(offsets[-1:]))[0] == 0
        are_pulled = shares > _LEAST_PULL
        state.pulls_in_part |= bool((are_pulled & ~are_equal).any())
        is_late = step >= self._total_steps // 2
        for index in np.flatnonzero(are_equal | are_pulled):
            state.longest_wait[index] = max(state.longest_wait[index], step - state.last_pulled[index])
            state.last_pulled[index] = step
            if is_late:
                state.pulled[index] += 1.0 if are_equal[index] else float(shares[index])
        if is_late and are_pulled.any():
            state.pulling_steps += 1
            state.products = (np.array(state.products or 0) + sum(move @ move.T for move in moves)).tolist()
            state.rounding += rounding

    def _see_delivery(
        self, ranks: Sequence[RunEvidence], begun: Vector, meeting: Vector | None, has_written: bool
    ) -> None:
        """Count the steps whose gradients came to nothing. `meeting` has the weights, if all ranks agree."""
        state = self.state
        state.weights_at_meeting = state.weights_at_meeting or begun.tolist()
        has_gradient = any(any(evidence.sums.local_norms) for evidence in ranks)
        state.steps_since_meeting += has_gradient
        has_delivered = has_written or any(any(evidence.sums.delivered) for evidence in ranks)
        state.starved = 0 if has_delivered else state.starved + has_gradient
        if meeting is not None:
            state.was_undone = has_written and meeting.tolist() == state.weights_at_meeting
            if state.was_undone:
                state.starved = state.starved_at_meeting + state.steps_since_meeting
            state.weights_at_meeting = meeting.tolist()
            state.starved_at_meeting, state.steps_since_meeting = state.starved, 0

    def _on_tensor(self, step: int, index: int, rank: int) -> Iterator[Observation]:
        """Judge a tensor in which that rank ended apart from rank 0."""
        state, name = self.state, self._names[index]
        wait = step - state.last_pulled[index]
        seen = (
            f"rank {rank}'s {name} differs from rank 0's, and nothing has brought the ranks closer in it for "
            f"{plural(wait, 'step')}."
        )
        remedy = f"Give all ranks the same gradient, or average their weights now and then. {_RARER}"
        found = Violation(Stage.WEIGHTS, Cause.REPLICAS_DIFFER, step, rank, name, seen, remedy)
        if not state.pulled[index]:
            # A method that picks elements by chance may have missed a small tensor.
            may_be_missed = state.pulls_in_part and any(state.pulled)
            yield found.as_doubt("Use more steps.") if wait < _LEAST_STEPS or may_be_missed else found
        elif wait >= max(_LEAST_STEPS, _LONGER_WAIT * state.longest_wait[index]):
            yield found.as_doubt(f"Before, that took at most {state.longest_wait[index]}. {_RARER}")
        elif state.pulled[index] < _ENOUGH_PULL:
            text = (
                f"In the second half of the run, the method took away only {state.pulled[index]:.2%} of the "
                f"ranks' distance in {name}. Use more steps, to show that it holds them together."
            )
            yield Doubt(text, Stage.WEIGHTS, Cause.REPLICAS_DIFFER)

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

    def _by_tensor(self, values: Vector) -> Vector:
        """Add up an array by moment, rank and place, over the ranks and over each tensor's places."""
        return np.add.reduceat(values.sum(1), self._starts, axis=1)


def note_on_end(final: Sequence[Hashes]) -> Iterator[Note]:
    if any(hashes != final[0] for hashes in final):
        yield Note("The ranks ended apart. The weights, their hash and the accuracy are those of rank 0.")


def _from_their_mean(sketches: Vector) -> Vector:
    """Return each rank's offset from the mean. It is exactly zero where they are equal."""
    from_first = sketches - sketches[:, :1]
    return np.asarray(from_first - from_first.mean(1, keepdims=True))
