"""Holds a checked script's ranks against each other, which needs no twin.

Much that differs between the ranks is harmless as long as their weights stay equal. So it is only kept in
mind, and named as the cause once the weights are apart.
"""

from collections.abc import Sequence

from bench.verify.causes import apart
from bench.verify.evidence.twin import RankUpdate
from bench.verify.ledger import STAYED_EQUAL, UNCONFIRMED, Doubt, Stage, Violation
from bench.verify.rules import ranks as rules
from bench.verify.twin.findings import ScriptLedger


class ReplicaJudge:
    """Tells the ledger where the ranks' weights, gradients, rates or optimizers differ."""

    def __init__(self, ledger: ScriptLedger) -> None:
        self._ledger = ledger
        self._suspect: Violation | None = None  # unequal gradients, which stand once the weights are apart
        self._other_optimizer: Violation | None = None  # a rank's state or settings, likewise
        self._before: Sequence[RankUpdate] = ()  # the last step

    def judge_weights(self, ranks: Sequence[RankUpdate], has_twin: bool) -> None:
        """Judge the weights with which a step began. If they are apart, an earlier step may say why."""
        ledger, suspect = self._ledger, self._suspect
        place = rules.first_weight_apart(ranks)
        before, self._before = self._before, ranks
        if suspect:
            if place or ranks[0].shards:  # shards are not hashed, and so cannot be seen to stay equal
                ledger.add(suspect)
                self._suspect = None
            elif all(suspect.tensor in update.evidence.weights for update in ranks):
                ledger.add(suspect.as_doubt(STAYED_EQUAL))
                self._suspect = None
        elif place and self._other_optimizer:
            ledger.add(self._other_optimizer)
        elif place and before and not rules.first_weight_apart(before):
            ledger.add(apart.weights_parted(before, ranks, *place))
        elif place and not before:
            found = apart.weights_began_apart(ranks, *place)
            unsure = Doubt(found.as_doubt("They may be shards.").message, waives=tuple(Stage))
            ledger.add(found if has_twin else unsure)

    def judge_update(self, ranks: Sequence[RankUpdate]) -> bool:
        """Judge what reached the optimizers, and return whether that was the same gradient on all ranks."""
        ledger = self._ledger
        ledger.add(*rules.buffers_in_one_order(ranks))
        skipped = rules.skip_together(ranks)
        if skipped:
            ledger.add(skipped)
            return False
        ledger.add(*rules.equal_rates(ranks))
        other_state = rules.equal_state(ranks)
        if other_state and other_state.tensor in ranks[0].shards:
            ledger.add(other_state)
        self._other_optimizer = self._other_optimizer or other_state or rules.equal_settings(ranks)
        unequal = rules.equal_gradients(ranks)
        self._suspect = self._suspect or unequal
        return not unequal

    def conclude(self) -> None:
        if self._suspect:
            self._ledger.add(self._suspect.as_doubt(UNCONFIRMED))
