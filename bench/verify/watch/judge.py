"""From what the ranks saw to a verdict. All ranks judge the same gathered evidence, and so agree."""

from collections.abc import Hashable, Sequence

import torch

from bench.records import Cause, Finding, Verdict
from bench.verify.watch import invariants
from bench.verify.watch.backward import Loss
from bench.verify.watch.evidence import Doubt, Streak
from bench.verify.watch.exchange import ExchangeCheck
from bench.verify.watch.factors import Circumstances
from bench.verify.watch.invariants import Replica, Seen
from bench.verify.watch.meetings import Meetings, Unwatchable
from bench.verify.watch.subjects import NEEDS_REPLICAS
from bench.verify.watch.watched import Watched
from bench.verify.watch.witness import Witness

# Expecting these hides nothing else.
_HARMLESS = {Cause.DUPLICATE_SAMPLES, Cause.BUFFERS_DIFFER}
_STEPS_OF_DUPLICATES = 3
_STEPS_WITHOUT_ZEROING = 32
_NO_STEP = "No step could be checked."
_NO_BACKWARD = "A step had no backward pass before it, and its exchange was not checked."
_BLIND = "All ranks' own gradients were equal. If a hook exchanges them, it ran before they could be seen."
_NO_FORWARD = "The model was not called as a whole, so its inputs and buffers were not seen."
_SAME_MASKS = "The ranks draw the same dropout masks. Seed each differently once the model is built."
_UNLIKE_PARAMETERS = f"the ranks do not hold or optimize the same parameters. {NEEDS_REPLICAS}"
_STAYED_EQUAL = "Yet the weights stayed equal, as when the optimizer exchanges, or the weights are averaged."


class Judge:
    def __init__(
        self, meetings: Meetings, expected: Sequence[str], compressed_to: torch.dtype | None, result: Watched
    ) -> None:
        self._meetings, self._expected, self._result = meetings, expected, result
        self._exchange = ExchangeCheck(meetings, compressed_to)
        self._duplicates = Streak(_STEPS_OF_DUPLICATES, "They may be constants, or pad an epoch's end.")
        self._stale = Streak(_STEPS_WITHOUT_ZEROING, "The script may mean to accumulate over steps.")
        self._streaks = self._duplicates, self._stale, self._exchange.gone
        # What would drive the replicas apart. It stands once they are apart at the next step.
        self._suspect: Finding | None = None
        self._were_equal = self._has_acquitted = False
        self._waived: set[Cause] = set()
        self._doubted: set[Cause] = set()

    @property
    def needs_next_step(self) -> bool:
        is_open = any(streak.first for streak in self._streaks)
        return is_open or (self._suspect is not None and not self._has_acquitted)

    def step(self, weights: Replica, seen: Seen, witness: Witness) -> None:
        step = self._result.steps
        gathered = self._meetings.gather(f"step {step}", [vars(weights), vars(seen)])
        ranks = [Seen(**fields) for _, fields in gathered]
        if len({(seen.layout, len(seen.rates)) for seen in ranks}) > 1:
            raise Unwatchable(_UNLIKE_PARAMETERS)
        self._check_replicas([Replica(**fields) for fields, _ in gathered], ranks)
        self._weigh(invariants.buffers(ranks, step))
        alike, stale = invariants.duplicates(ranks, step), invariants.left_over(ranks, step)
        inputs = frozenset(map(tuple, ranks[alike.rank].inputs)) if isinstance(alike, Finding) else None
        self._extend(self._duplicates, alike, inputs)
        if step or stale:  # a first step that starts from zero says nothing of the loop
            self._extend(self._stale, stale, step)
        if self._result.finding:
            return
        if invariants.share_randomness(ranks):
            self.note(_SAME_MASKS)
        if not ranks[0].saw_forward:
            self.note(_NO_FORWARD)
        for rank, seen in enumerate(ranks):
            if not seen.is_finite and Loss(*seen.loss).by_scaler == 1:
                self.note(f"At step {step} rank {rank}'s own gradient was not finite.")
                break
        if not stale and all(seen.is_finite for seen in ranks):
            self._check_exchange(ranks, witness, has_duplicates=bool(alike))
        self._hold(invariants.rates(ranks, step))

    def update(self, weights: Replica) -> None:
        replicas = self._gather_replicas("update", weights)
        unlike = invariants.unlike_rank_0([replica.trained for replica in replicas])
        if unlike and not self._waived - _HARMLESS:
            self._hold(invariants.update_differs(*unlike[0], self._result.steps))

    def conclude(self, weights: Replica | None) -> None:
        result = self._result
        if weights:
            self._check_replicas(self._gather_replicas("end", weights), [])
        for streak in self._streaks:
            self._weigh(streak.close())
        self.abandon()
        if result.finding:
            return
        notes = self._exchange.factors.notes
        for note in notes:
            self.note(note)
        if any(notes.values()) or self._doubted or self._waived - _HARMLESS:
            return
        if result.steps_checked:
            result.verdict = Verdict.APPROXIMATE if self._exchange.compressed_to else Verdict.EQUIVALENT
        else:
            self.note(_NO_STEP)

    def abandon(self) -> None:
        """Keep as notes what later steps were to decide."""
        for found in filter(None, (self._suspect, *(streak.first for streak in self._streaks))):
            self._weigh(Doubt.about(found, "No later step could confirm it."))

    def note(self, text: str) -> None:
        if text not in self._result.notes:
            self._result.notes.append(text)

    def _gather_replicas(self, moment: str, weights: Replica) -> list[Replica]:
        gathered = self._meetings.gather(f"{moment} {self._result.steps}", vars(weights))
        return _comparable([Replica(**fields) for fields in gathered])

    def _check_replicas(self, replicas: list[Replica], ranks: Sequence[Seen]) -> None:
        step, suspect, self._suspect = self._result.steps, self._suspect, None
        unlike = invariants.unlike_rank_0([replica.trained for replica in _comparable(replicas)])
        if unlike and not self._were_equal:
            # Only tensors that get the same gradient are known to be replicas.
            unlike = [(rank, tensor) for rank, tensor in unlike if invariants.was_exchanged(ranks, tensor)]
            if not unlike:
                raise Unwatchable(
                    "the ranks start with different weights and get different gradients for them, as shards "
                    "do. If they are meant as replicas, broadcast the weights and exchange the gradients."
                )
        self._were_equal = True
        if unlike:
            self._weigh(suspect or invariants.replicas_differ(*unlike[0], step))
        elif suspect:
            self._has_acquitted = True
            self._weigh(Doubt.about(suspect, _STAYED_EQUAL))
        self._weigh(invariants.frozen(replicas, step))

    def _check_exchange(self, ranks: Sequence[Seen], witness: Witness, has_duplicates: bool) -> None:
        if not (active := sorted((seen for seen in ranks if seen.passes), key=lambda seen: -seen.passes)):
            self.note(_NO_BACKWARD)
            return
        circumstances = Circumstances(
            passes=active[0].passes,
            samples=sum(seen.samples for seen in ranks),
            elements_by_rank=[seen.elements for seen in ranks],
            losses=[Loss(*seen.loss) for seen in active],
        )
        found = self._exchange.outcome(witness, self._result.steps, circumstances, ranks)
        if isinstance(found, Finding) and any(seen.delivered != ranks[0].delivered for seen in ranks):
            self._hold(found)
        else:
            self._weigh(found)
        is_blind = all(seen.local_gradient == ranks[0].local_gradient for seen in ranks)
        if is_blind and not (found or has_duplicates):
            self.note(_BLIND)
        elif not isinstance(found, Doubt):
            self._result.steps_checked += 1

    def _is_expected(self, found: Finding | Doubt | None) -> bool:
        return found is not None and found.cause in self._expected

    def _extend(self, streak: Streak, found: Finding | Doubt | None, occasion: Hashable) -> None:
        if isinstance(found, Doubt) or self._is_expected(found):
            self._weigh(found)
            found = None
        self._weigh(streak.add(found, occasion))

    def _hold(self, found: Finding | None) -> None:
        if self._is_expected(found):
            self._weigh(found)
        else:
            self._suspect = self._suspect or found

    def _weigh(self, found: Finding | Doubt | None) -> None:
        if not found or self._result.finding:
            return
        if found.cause == Cause.REPLICAS_DIFFER and self._waived - _HARMLESS - {Cause.GRADIENT_SCALE}:
            return  # a consequence of what is expected
        if self._is_expected(found):
            if found.cause not in self._waived:
                self.note(f"Expected, {found.cause}: {found.message}")
            self._waived.add(found.cause)
        elif isinstance(found, Finding):
            self._result.verdict, self._result.finding = Verdict.DIFFERENT, found
        elif found.cause not in self._doubted:
            self._doubted.add(found.cause)
            self.note(found.message[0].upper() + found.message[1:])


def _comparable(replicas: list[Replica]) -> list[Replica]:
    if len({replica.layout for replica in replicas}) > 1:
        raise Unwatchable(_UNLIKE_PARAMETERS)
    for rank, replica in enumerate(replicas):
        if replica.has_nan:
            raise Unwatchable(f"rank {rank}'s weights hold NaN.")
    return replicas
