"""Applies the rules to a watched script. What it may mean to do stands only once later steps confirm it."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from bench.records import Verdict
from bench.verify.bounds import unit_roundoff
from bench.verify.evidence import Evidence
from bench.verify.ledger import Ledger
from bench.verify.observations import Doubt, Note, Stage, Violation
from bench.verify.rules.gradients import finite_gradients, zeroed_gradients
from bench.verify.rules.rates import equal_rates
from bench.verify.rules.replicas import equal_buffers, equal_updates, equal_weights
from bench.verify.rules.samples import distinct_inputs, distinct_random_states
from bench.verify.rules.streak import Streak
from bench.verify.watch.exchange import ScaledExchangeCheck
from bench.verify.watch.gradients import Gradients
from bench.verify.watch.probe import LEAST_ELEMENTS
from bench.verify.watch.rendezvous import Rendezvous, Unwatchable
from bench.verify.watch.sharding import with_whole_hashes
from bench.verify.watch.unwrap import NEEDS_REPLICAS

_STEPS_OF_DUPLICATES = 3
_STEPS_WITHOUT_ZEROING = 32
_BOUND_WORTH_SAYING = 1e-3  # as with 16 bits. That of float32 is about a millionth
_NO_BACKWARD = "No backward pass was seen before a step, so its exchange was not checked."
_BLIND = "All ranks' own gradients were equal. If a hook exchanges them, it ran before they could be seen."
_NO_FORWARD = "The model was not called as a whole, so its inputs and buffers were not seen."
_OWN_DATA = "Another model gets each rank's own, so these may have been gathered from all ranks."
_AFTER_TRAINING = "That may have come after the training, as when one rank loads its best weights."
_NOT_CALLED = "the inputs and buffers of a model that was not called as a whole"
_NO_INPUTS = f"the inputs, since none were tensors of {LEAST_ELEMENTS} elements or more"
_STAYED_EQUAL = "Yet the weights stayed equal, as when the optimizer exchanges, or the weights are averaged."


@dataclass
class Findings:
    """What the verifiers of one block share. There is one of them for each optimizer."""

    ledger: Ledger
    verifiers: list["ScriptVerifier"] = field(default_factory=list)
    gaps: dict[str, None] = field(default_factory=dict)  # what was not checked, in order
    is_lossy: bool = False

    @property
    def steps_checked(self) -> int:
        return sum(verifier.steps_checked for verifier in self.verifiers)

    def verdict(self) -> Verdict:
        ledger, missed = self.ledger, sum(not verifier.steps_checked for verifier in self.verifiers)
        if not self.verifiers:
            ledger.add(Note("No torch optimizer stepped inside the block."))
        elif missed and not (ledger.is_in_doubt or ledger.waived):
            whose = f" of {missed} of the {len(self.verifiers)} optimizers" if self.steps_checked else ""
            ledger.add(Doubt(f"No step{whose} could be checked."))
        verdict = ledger.verdict(checked=self.steps_checked > 0, lossy=self.is_lossy)
        # Nothing was compared with one process, so the ranks are only known to agree with each other.
        return Verdict.CONSISTENT if verdict == Verdict.EQUIVALENT else verdict

    def abandon(self) -> None:
        for verifier in self.verifiers:
            verifier.abandon()


class ScriptVerifier:
    """Of one optimizer's steps. Its methods are collective, except `abandon`."""

    def __init__(self, rendezvous: Rendezvous, findings: Findings, compressed_to: torch.dtype | None) -> None:
        self.steps_checked = 0
        self._rendezvous, self._findings, self._ledger = rendezvous, findings, findings.ledger
        self._number = len(findings.verifiers)
        findings.verifiers.append(self)
        findings.is_lossy |= bool(compressed_to)
        self._exchange = ScaledExchangeCheck(rendezvous, compressed_to)
        self._duplicates = Streak(_STEPS_OF_DUPLICATES, "They may be constants, or pad an epoch's end.")
        self._stale = Streak(_STEPS_WITHOUT_ZEROING, "The script may mean to accumulate over steps.")
        self._streaks = self._duplicates, self._stale, self._exchange.gone
        # What would drive the replicas apart. It stands once they are apart at the next step.
        self._suspect: Violation | None = None
        self._were_equal = self._has_acquitted = False
        self._saw_inputs = self._saw_distinct_inputs = False

    @property
    def needs_next_step(self) -> bool:
        is_open = any(streak.first for streak in self._streaks)
        return is_open or (self._suspect is not None and not self._has_acquitted)

    def before_update(self, evidence: Evidence, gradients: Gradients, is_partitioned: bool) -> None:
        """`is_partitioned` says that each rank updates a part of the weights for all."""
        ledger, ranks = self._ledger, self._gather("step", evidence)
        self._note_gaps(ranks, gradients, is_partitioned)
        self._check_weights(ranks)
        ledger.add(*equal_buffers(ranks))
        has_duplicates, stale = self._check_inputs(ranks), next(zeroed_gradients(ranks), None)
        if evidence.step or stale:  # a first step that starts from zero says nothing of the loop
            self._extend(self._stale, stale, evidence.step)
        if ledger.is_closed:
            return
        # Most scripts set one seed on all ranks, and mean it.
        ledger.add(*(Note(found.message, found.cause) for found in distinct_random_states(ranks)))
        ledger.add(*finite_gradients(ranks))
        if not stale and all(of_rank.is_finite and not of_rank.missed_passes for of_rank in ranks):
            self._check_exchange(ranks, gradients, has_duplicates)
        self._add_or_suspect(replace(x, splits_replicas=not is_partitioned) for x in equal_rates(ranks))

    def note_gap(self, what: str) -> None:
        self._findings.gaps[what] = None

    def after_update(self, evidence: Evidence) -> None:
        ranks = self._gather("update", evidence)
        if not self._ledger.waived:
            self._add_or_suspect(equal_updates(ranks))

    def conclude(self, evidence: Evidence | None) -> None:
        ledger = self._ledger
        if evidence:
            self._check_weights(self._gather("end", evidence), is_final=True)
        else:
            self._findings.gaps["the final weights"] = None
        if not (self._saw_inputs or _NOT_CALLED in self._findings.gaps):
            self._findings.gaps[_NO_INPUTS] = None
        if (bound := self._exchange.widest_bound) > _BOUND_WORTH_SAYING:
            self.note_gap(f"errors of under {bound:.1%} in the exchange, which 16-bit rounding could explain")
        for streak in self._streaks:
            ledger.add(*streak.close())
        self.abandon()
        ledger.add(*self._exchange.scale.close())

    def abandon(self) -> None:
        """Keep as doubts what later steps were to decide."""
        for found in filter(None, (self._suspect, *(streak.first for streak in self._streaks))):
            self._ledger.add(found.as_doubt("No later step could confirm it."))

    def _gather(self, moment: str, evidence: Evidence) -> list[Evidence]:
        place = f"{moment} {evidence.step} of optimizer {self._number}"
        ranks: list[Evidence] = self._rendezvous.all_gather(place, evidence, Evidence)
        if len({of_rank.layout for of_rank in ranks}) > 1:
            raise Unwatchable(f"the ranks do not hold or optimize the same parameters. {NEEDS_REPLICAS}")
        for rank, of_rank in enumerate(ranks):
            if of_rank.has_nan_weights:
                raise Unwatchable(f"rank {rank}'s weights hold NaN.")
        return with_whole_hashes(ranks)

    def _note_gaps(self, ranks: Sequence[Evidence], gradients: Gradients, is_partitioned: bool) -> None:
        findings = self._findings
        if not (ranks[0].saw_forward or any(of_rank.missed_passes for of_rank in ranks)):
            findings.gaps[_NOT_CALLED] = None
            self._ledger.add(Note(_NO_FORWARD))
        if gradients.sharded:
            findings.gaps["single elements of sharded gradients, whose sketches were compared"] = None
        if is_partitioned:
            findings.gaps["the part of the update that only one rank makes"] = None
        finest = min(map(unit_roundoff, gradients.dtypes), default=1)
        findings.is_lossy |= any(unit_roundoff(dtype) > finest for dtype in gradients.mixed_precision)

    def _check_inputs(self, ranks: Sequence[Evidence]) -> bool:
        """Returns whether some ranks got the same."""
        self._saw_inputs |= (are_seen := any(of_rank.inputs for of_rank in ranks))
        if not self._saw_inputs:  # if the optimizer steps inside the model's call, they show a step late
            return False
        alike, inputs = next(distinct_inputs(ranks), None), None
        self._saw_distinct_inputs |= are_seen and not alike
        if isinstance(alike, Violation):
            inputs = frozenset(ranks[alike.rank].inputs)
            if any(other._saw_distinct_inputs for other in self._findings.verifiers if other is not self):
                alike = alike.as_doubt(_OWN_DATA)
        self._extend(self._duplicates, alike, inputs)
        return bool(alike)

    def _check_weights(self, ranks: Sequence[Evidence], is_final: bool = False) -> None:
        suspect, self._suspect = self._suspect, None
        found = list(equal_weights(ranks))
        # It is for the others to say why their tensors differ.
        if any(other._suspect for other in self._findings.verifiers):
            found = [x for x in found if isinstance(x, Violation) and x.tensor in ranks[0].gradients]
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
        if apart and is_final and not suspect:
            self._ledger.add(apart[0].as_doubt(_AFTER_TRAINING))
        elif apart:
            self._ledger.add(suspect or next(equal_rates(ranks), apart[0]))
        elif suspect:
            self._has_acquitted = True
            self._ledger.add(suspect.as_doubt(_STAYED_EQUAL))
        self._ledger.add(*(observation for observation in found if isinstance(observation, Doubt)))

    def _check_exchange(self, ranks: Sequence[Evidence], gradients: Gradients, has_duplicates: bool) -> None:
        if not any(of_rank.passes for of_rank in ranks):
            self._ledger.add(Note(_NO_BACKWARD))
            return
        for name in gradients.sharded:
            if name in ranks[0].gradients and not any(name in of_rank.local_gradients for of_rank in ranks):
                seen = f"The ranks' own gradients of {name} were not seen, as in a compiled model."
                self._ledger.add(Doubt(seen, Stage.EXCHANGE))
                return
        found, splits = (
            self._exchange.check(gradients, ranks),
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
