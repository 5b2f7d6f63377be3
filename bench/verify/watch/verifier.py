"""Applies the rules to a watched script. What it may mean to do stands only once later steps confirm it."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace

import torch

from bench.records import Verdict
from bench.verify.evidence import Evidence
from bench.verify.ledger import Ledger
from bench.verify.observations import Doubt, Note, Violation
from bench.verify.rules.gradients import finite_gradients, zeroed_gradients
from bench.verify.rules.rates import equal_rates
from bench.verify.rules.replicas import equal_buffers, equal_updates, equal_weights
from bench.verify.rules.samples import distinct_inputs, distinct_random_states
from bench.verify.rules.streak import Streak
from bench.verify.watch.exchange import ScaledExchangeCheck
from bench.verify.watch.probe import ScriptProbe
from bench.verify.watch.rendezvous import Rendezvous, Unwatchable
from bench.verify.watch.unwrap import NEEDS_REPLICAS

_STEPS_OF_DUPLICATES = 3
_STEPS_WITHOUT_ZEROING = 32
_NO_BACKWARD = "A step had no backward pass before it, and its exchange was not checked."
_BLIND = "All ranks' own gradients were equal. If a hook exchanges them, it ran before they could be seen."
_NO_FORWARD = "The model was not called as a whole, so its inputs and buffers were not seen."
_STAYED_EQUAL = "Yet the weights stayed equal, as when the optimizer exchanges, or the weights are averaged."


class ScriptVerifier:
    """Its methods are collective, except `abandon`."""

    def __init__(self, rendezvous: Rendezvous, ledger: Ledger, compressed_to: torch.dtype | None) -> None:
        self.steps_checked = 0
        self._rendezvous, self._ledger, self._is_lossy = rendezvous, ledger, bool(compressed_to)
        self._exchange = ScaledExchangeCheck(rendezvous, compressed_to)
        self._duplicates = Streak(_STEPS_OF_DUPLICATES, "They may be constants, or pad an epoch's end.")
        self._stale = Streak(_STEPS_WITHOUT_ZEROING, "The script may mean to accumulate over steps.")
        self._streaks = self._duplicates, self._stale, self._exchange.gone
        # What would drive the replicas apart. It stands once they are apart at the next step.
        self._suspect: Violation | None = None
        self._were_equal = self._has_acquitted = False

    @property
    def needs_next_step(self) -> bool:
        is_open = any(streak.first for streak in self._streaks)
        return is_open or (self._suspect is not None and not self._has_acquitted)

    def before_update(self, evidence: Evidence, probe: ScriptProbe) -> None:
        ledger, ranks = self._ledger, self._gather("step", evidence)
        self._check_weights(ranks)
        ledger.add(*equal_buffers(ranks))
        alike, stale = next(distinct_inputs(ranks), None), next(zeroed_gradients(ranks), None)
        inputs = frozenset(ranks[alike.rank].inputs) if isinstance(alike, Violation) else None
        self._extend(self._duplicates, alike, inputs)
        if evidence.step or stale:  # a first step that starts from zero says nothing of the loop
            self._extend(self._stale, stale, evidence.step)
        if ledger.is_closed:
            return
        # Most scripts set one seed on all ranks, and mean it.
        ledger.add(*(Note(found.message, found.cause) for found in distinct_random_states(ranks)))
        if not ranks[0].saw_forward:
            ledger.add(Note(_NO_FORWARD))
        ledger.add(*finite_gradients(ranks))
        if not stale and all(of_rank.is_finite for of_rank in ranks):
            self._check_exchange(ranks, probe, has_duplicates=bool(alike))
        self._add_or_suspect(equal_rates(ranks))

    def after_update(self, evidence: Evidence) -> None:
        ranks = self._gather("update", evidence)
        if not self._ledger.waived:
            self._add_or_suspect(equal_updates(ranks))

    def conclude(self, evidence: Evidence | None) -> Verdict:
        ledger = self._ledger
        if evidence:
            self._check_weights(self._gather("end", evidence))
        for streak in self._streaks:
            ledger.add(*streak.close())
        self.abandon()
        ledger.add(*self._exchange.scale.close())
        if not (self.steps_checked or ledger.is_in_doubt or ledger.waived):
            ledger.add(Note("No step could be checked."))
        return ledger.verdict(checked=self.steps_checked > 0, lossy=self._is_lossy)

    def abandon(self) -> None:
        """Keep as doubts what later steps were to decide."""
        for found in filter(None, (self._suspect, *(streak.first for streak in self._streaks))):
            self._ledger.add(found.as_doubt("No later step could confirm it."))

    def _gather(self, moment: str, evidence: Evidence) -> list[Evidence]:
        ranks: list[Evidence] = self._rendezvous.all_gather(f"{moment} {evidence.step}", evidence, Evidence)
        if len({of_rank.layout for of_rank in ranks}) > 1:
            raise Unwatchable(f"the ranks do not hold or optimize the same parameters. {NEEDS_REPLICAS}")
        for rank, of_rank in enumerate(ranks):
            if of_rank.has_nan_weights:
                raise Unwatchable(f"rank {rank}'s weights hold NaN.")
        return ranks

    def _check_weights(self, ranks: Sequence[Evidence]) -> None:
        suspect, self._suspect = self._suspect, None
        found = list(equal_weights(ranks))
        apart = [observation for observation in found if isinstance(observation, Violation)]
        if apart and not self._were_equal:
            # Only tensors that get the same gradient are known to be replicas.
            apart = [violation for violation in apart if _was_exchanged(ranks, violation.tensor)]
            if not apart:
                raise Unwatchable(
                    "the ranks start with different weights and get different gradients for them, as shards "
                    "do. If they are meant as replicas, broadcast the weights and exchange the gradients."
                )
        self._were_equal = True
        if apart:
            self._ledger.add(suspect or apart[0])
        elif suspect:
            self._has_acquitted = True
            self._ledger.add(suspect.as_doubt(_STAYED_EQUAL))
        self._ledger.add(*(observation for observation in found if isinstance(observation, Doubt)))

    def _check_exchange(self, ranks: Sequence[Evidence], probe: ScriptProbe, has_duplicates: bool) -> None:
        if not any(of_rank.passes for of_rank in ranks):
            self._ledger.add(Note(_NO_BACKWARD))
            return
        found, splits = (
            self._exchange.check(probe, ranks),
            any(e.gradients != ranks[0].gradients for e in ranks),
        )
        self._add_or_suspect(
            replace(x, splits_replicas=splits) if isinstance(x, Violation) else x for x in found
        )
        is_blind = all(of_rank.local_gradients == ranks[0].local_gradients for of_rank in ranks)
        if is_blind and not (found or has_duplicates):
            self._ledger.add(Note(_BLIND))
        elif not any(isinstance(observation, Doubt) for observation in found):
            self.steps_checked += 1

    def _extend(self, streak: Streak, found: Violation | Doubt | None, occasion: Hashable) -> None:
        if isinstance(found, Doubt) or (found and self._ledger.expects(found)):
            self._ledger.add(found)
            found = None
        self._ledger.add(*streak.add(found, occasion))

    def _add_or_suspect(self, observations: Iterable[Violation | Doubt]) -> None:
        for found in observations:
            if isinstance(found, Doubt) or not found.splits_replicas or self._ledger.expects(found):
                self._ledger.add(found)
            elif found.stage not in self._ledger.waived:
                self._suspect = self._suspect or found


def _was_exchanged(ranks: Sequence[Evidence], tensor: str | None) -> bool:
    received = {of_rank.gradients.get(tensor or "") for of_rank in ranks}
    return len(received) == 1 and None not in received
