"""Applies the rules to a watched script, and words the result.

There is no reference, and the script's intent is unknown. So what it may mean to do stands only once later
steps confirm it: by a streak, or by driving the replicas apart.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import torch

from bench.errors import plural
from bench.probe.hooks import Unwatchable
from bench.probe.parallelized import ExchangeStrategy
from bench.records import Finding, Verdict
from bench.verify.bounds import unit_roundoff
from bench.verify.evidence import LEAST_ELEMENTS, WatchEvidence
from bench.verify.ledger import STAYED_EQUAL, UNCONFIRMED, Doubt, Ledger, Note, Stage, Streak, Violation
from bench.verify.rules import replicas
from bench.verify.watch.exchange import ScaledExchangeCheck, with_whole_hashes
from bench.verify.watch.gradients import StepGradients
from bench.verify.watch.meeting import Meeting
from bench.verify.watch.trainee import NEEDS_REPLICAS

_STEPS_WITHOUT_ZEROING = 32
_BOUND_WORTH_SAYING = 1e-3  # as with 16 bits. That of float32 is about a millionth
_BLIND = "All ranks' own gradients were equal. If a hook exchanges them, it ran before they could be seen."
_NO_BACKWARD = "No backward pass was seen before a step, so its exchange was not checked."
_NO_FORWARD = "The model was not called as a whole, so its inputs and buffers were not seen."
_NOT_CALLED = "the inputs and buffers of a model that was not called as a whole"
_CHECKED = ", and in them no replicas differed and the optimizer got the mean of the ranks' gradients"
_LATE_UPDATES = "updates that cross the barrier, since a checked step waits for its whole exchange"
_DRIFTS = (
    "The ranks trained apart, as the lossy method lets them. Whether it brings them together again is "
    "checked only in Lockstep's own loop, without a script."
)
_NEEDS_A_TWIN = (
    "whether each rank's own gradient, the weighting of the loss, the schedule and the samples are those of "
    "one process, which `python -m bench check` finds out"
)


@dataclass
class Watched:
    """The outcome of one block, which is the same on every rank.

    The verdict and `not_checked` are final only when the `with` block has ended.
    """

    verdict: Verdict = Verdict.UNCHECKED
    finding: Finding | None = None
    notes: list[str] = field(default_factory=list)
    steps: int = 0
    steps_checked: int = 0
    not_checked: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        if self.finding:
            first = said(self.finding)
        else:
            first = f"lockstep: {self.verdict}: {self.steps_checked} of {self.steps} steps were checked"
            first += "." if self.verdict == Verdict.UNCHECKED else f"{_CHECKED}."
        if self.not_checked:
            first += "\nlockstep: " if self.finding else " "
            first += f"Not checked: {'; '.join(self.not_checked)}."
        return "\n".join([first, *(f"lockstep: note: {note}" for note in self.notes)])


def said(finding: Finding) -> str:
    return f"lockstep: different: {finding.message} ({finding.cause})"


class Findings:
    """What the verifiers of one block share, and the `result` that they make. Each has one optimizer."""

    def __init__(self, expected_causes: Sequence[str], compressed_to: torch.dtype | None) -> None:
        self.result = Watched()
        self.ledger = Ledger(expected_causes)
        self.verifiers: list[ScriptVerifier] = []  # in the order of their first steps, which all ranks share
        self.gaps = {_NEEDS_A_TWIN: None}  # what was not checked, as an ordered set
        self.compressed_to = compressed_to
        self.is_lossy = bool(compressed_to)
        self.approximates = False  # the exchange is meant to deliver only something like the mean
        self.may_drift = False  # and even to leave the ranks apart for a while
        self.gradient_errors: list[float] = []  # of a lossy exchange, relative, in each checked step

    def declare(self, compressed_to: torch.dtype | None, approximates: bool) -> None:
        """Take what is known of the exchange only once the script has set it up, before its first step."""
        self.compressed_to, self.approximates = compressed_to, approximates
        self.is_lossy = bool(compressed_to) or approximates

    def update(self) -> None:
        """Bring the result up to date, which the script may read at any time."""
        self.result.finding = self.ledger.finding
        self.result.notes = self.ledger.notes()
        self.result.steps_checked = sum(verifier.steps_checked for verifier in self.verifiers)
        if self.result.finding:
            self.result.verdict = Verdict.DIFFERENT

    def conclude(self) -> None:
        """Give the block's verdict. It cannot pass unless a step of every optimizer was checked."""
        ledger, count = self.ledger, len(self.verifiers)
        missed = sum(not verifier.steps_checked for verifier in self.verifiers)
        if not count:
            ledger.add(Note("No torch optimizer stepped inside the block."))
        elif missed and ledger.is_clear:
            whose = f" of {missed} of the {count} optimizers" if missed < count else ""
            ledger.add(Doubt(f"No step{whose} could be checked."))
        verdict = ledger.verdict(checked=missed < count, lossy=self.is_lossy)
        # Nothing was compared with one process, so the ranks are only known to agree with each other.
        self.result.verdict = Verdict.CONSISTENT if verdict == Verdict.EQUIVALENT else verdict

    def list_what_was_not_checked(self) -> None:
        others = self.result.steps - self.result.steps_checked
        if self.result.finding:
            self.gaps["anything after this finding"] = None
        elif others > 0:
            self.gaps[f"the exchange in {plural(others, 'step')}"] = None
        self.result.not_checked = list(self.gaps)


class ScriptVerifier:
    """Judges one optimizer's steps. All ranks must call `before_update`, `after_update` and `conclude`."""

    def __init__(
        self, meeting: Meeting, findings: Findings, strategies: Sequence[ExchangeStrategy] = ()
    ) -> None:
        """`strategies` are those under which `bench.parallelize` has any of the optimizer's parameters."""
        self.steps_checked = 0
        self.saw_distinct_inputs = False
        # This is what would drive the replicas apart. It stands once they are apart at the next step.
        self.suspect: Violation | None = None
        self._meeting = meeting
        self._findings = findings
        self._ledger = findings.ledger
        self._number = len(findings.verifiers)
        findings.verifiers.append(self)
        compressed_to = findings.compressed_to
        for strategy in strategies:
            self._ledger.add(Note(str(strategy)))
            if strategy.may_cross:
                self.note_gap(_LATE_UPDATES)
            if strategy.is_compressed:
                compressed_to = compressed_to or torch.float16
                findings.is_lossy = True
            if strategy.is_method:
                findings.is_lossy = findings.approximates = True
                findings.may_drift |= strategy.backend == "local_sgd"
        self._exchange = ScaledExchangeCheck(meeting, compressed_to)
        expected = self._ledger.expected_causes
        self._duplicates = replicas.duplicates_streak(expected)
        excuse = "The script may mean to accumulate over steps."
        self._stale = Streak(_STEPS_WITHOUT_ZEROING, excuse, expected)
        self._streaks = self._duplicates, self._stale, self._exchange.gone
        self._were_equal = self._has_acquitted = self._saw_inputs = False

    @property
    def needs_next_step(self) -> bool:
        """Whether something is waiting to be confirmed, so that the very next step should be checked."""
        is_open = any(streak.first for streak in self._streaks)
        return is_open or (self.suspect is not None and not self._has_acquitted)

    def before_update(self, evidence: WatchEvidence, own: StepGradients, is_partitioned: bool) -> None:
        """Judge a step up to its update. `is_partitioned` says that each rank updates a part for all."""
        ledger = self._ledger
        ranks = self._gather("step", evidence)
        self._note_gaps(ranks, own, is_partitioned)
        if self._findings.may_drift and _have_parted(ranks):
            ledger.add(Doubt(_DRIFTS, waives=(Stage.WEIGHTS, Stage.BUFFERS, Stage.EXCHANGE, Stage.UPDATE)))
        self._check_weights(ranks)
        ledger.add(*replicas.equal_buffers(ranks))
        has_duplicates = self._check_inputs(ranks)
        stale = replicas.zeroed_gradients(ranks)
        if evidence.step or stale:  # a first step that starts from zero says nothing of the loop
            ledger.add(*self._stale.add(stale, evidence.step))
        if ledger.is_closed:
            return
        # Most scripts set one seed on all ranks, and mean it.
        ledger.add(*(Note(found.message, found.cause) for found in replicas.distinct_random_states(ranks)))
        # A gradient scaler overflows on purpose.
        overflowed = [rank for rank, e in enumerate(ranks) if not e.is_finite and e.loss.by_scaler == 1]
        if overflowed:
            ledger.add(Note(f"At step {evidence.step} rank {overflowed[0]}'s own gradient was not finite."))
        if not stale and all(of_rank.is_finite and not of_rank.missed_passes for of_rank in ranks):
            self._check_exchange(ranks, own, has_duplicates)
        self._add_or_suspect(replicas.equal_rates(ranks), splits_replicas=not is_partitioned)

    def after_update(self, evidence: WatchEvidence) -> None:
        ranks = self._gather("update", evidence)
        if not (self._ledger.waived or self._findings.may_drift):
            self._add_or_suspect(replicas.equal_updates(ranks), splits_replicas=True)

    def conclude(self, evidence: WatchEvidence | None) -> None:
        """Decide all that was waiting. `evidence` has the final weights, if they can be compared."""
        if evidence:
            self._check_weights(self._gather("end", evidence), is_final=True)
        else:
            self.note_gap("the final weights")
        if not (self._saw_inputs or _NOT_CALLED in self._findings.gaps):
            self.note_gap(f"the inputs, since none were tensors of {LEAST_ELEMENTS} elements or more")
        bound = self._exchange.widest_bound
        if bound > _BOUND_WORTH_SAYING:
            self.note_gap(f"errors of under {bound:.1%} in the exchange, which 16-bit rounding could explain")
        for streak in self._streaks:
            self._ledger.add(*streak.close())
        self.abandon()
        self._ledger.add(*self._exchange.scale.close())

    def abandon(self) -> None:
        """Keep as doubts what later steps were to decide."""
        for found in filter(None, (self.suspect, *(streak.first for streak in self._streaks))):
            self._ledger.add(found.as_doubt(UNCONFIRMED))

    def note_gap(self, what: str) -> None:
        """Add something to the list of what was not checked."""
        self._findings.gaps[what] = None

    def _gather(self, moment: str, evidence: WatchEvidence) -> list[WatchEvidence]:
        place = f"{moment} {evidence.step} of optimizer {self._number}"
        ranks: list[WatchEvidence] = self._meeting.all_gather(place, evidence, WatchEvidence)
        if len({of_rank.layout for of_rank in ranks}) > 1:
            raise Unwatchable(f"the ranks do not hold or optimize the same parameters. {NEEDS_REPLICAS}")
        for rank, of_rank in enumerate(ranks):
            if of_rank.has_nan_weights:
                raise Unwatchable(f"rank {rank}'s weights hold NaN.")
        return with_whole_hashes(ranks)

    def _note_gaps(self, ranks: Sequence[WatchEvidence], own: StepGradients, is_partitioned: bool) -> None:
        if not (ranks[0].saw_forward or any(of_rank.missed_passes for of_rank in ranks)):
            self.note_gap(_NOT_CALLED)
            self._ledger.add(Note(_NO_FORWARD))
        if own.sharded:
            self.note_gap("single elements of sharded gradients, whose sketches were compared")
        if is_partitioned:
            self.note_gap("the part of the update that only one rank makes")
        finest = min(map(unit_roundoff, own.dtypes), default=1)
        self._findings.is_lossy |= any(unit_roundoff(dtype) > finest for dtype in own.mixed_precision)

    def _check_inputs(self, ranks: Sequence[WatchEvidence]) -> bool:
        """Look for ranks that got the same inputs, and return whether there are any."""
        are_seen = any(of_rank.inputs for of_rank in ranks)
        self._saw_inputs |= are_seen
        if not self._saw_inputs:  # if the optimizer steps inside the model's call, they show a step late
            return False
        alike = replicas.distinct_inputs(ranks)
        self.saw_distinct_inputs |= are_seen and not alike
        inputs = None
        if isinstance(alike, Violation):
            inputs = frozenset(ranks[alike.rank].inputs)
            if any(other.saw_distinct_inputs for other in self._findings.verifiers if other is not self):
                excuse = "Another model gets each rank's own, so these may have been gathered from all ranks."
                alike = alike.as_doubt(excuse)
        self._ledger.add(*self._duplicates.add(alike, inputs))
        return bool(alike)

    def _check_weights(self, ranks: Sequence[WatchEvidence], is_final: bool = False) -> None:
        """Hold the replicas against each other, which either convicts the suspect or acquits it."""
        suspect, self.suspect = self.suspect, None
        found = replicas.equal_weights(ranks)
        # It is for the other verifiers to say why their tensors differ.
        if any(other.suspect for other in self._findings.verifiers):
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
            excuse = "That may have come after the training, as when one rank loads its best weights."
            self._ledger.add(apart[0].as_doubt(excuse))
        elif apart:
            self._ledger.add(suspect or next(replicas.equal_rates(ranks), apart[0]))
        elif suspect:
            self._has_acquitted = True
            self._ledger.add(suspect.as_doubt(STAYED_EQUAL))
        self._ledger.add(*(observation for observation in found if isinstance(observation, Doubt)))

    def _check_exchange(self, ranks: list[WatchEvidence], own: StepGradients, has_duplicates: bool) -> None:
        """Check the exchange, and count the step as checked if that could have shown a mistake."""
        if not any(of_rank.passes for of_rank in ranks):
            self._ledger.add(Note(_NO_BACKWARD))
            return
        for name in own.sharded:
            if name in ranks[0].gradients and not any(name in of_rank.local_gradients for of_rank in ranks):
                seen = f"The ranks' own gradients of {name} were not seen, as in a compiled model."
                self._ledger.add(Doubt(seen, Stage.EXCHANGE))
                return
        if self._findings.is_lossy and not own.sharded:
            self._findings.gradient_errors.append(self._exchange.relative_error(own, len(ranks)))
        if self._findings.approximates:
            self.note_gap("whether the lossy exchange delivers what its method defines")
            found = self._exchange.check_likeness(ranks, self._findings.gradient_errors[-1])
        else:
            found = self._exchange.check(own, ranks)
        self._add_or_suspect(found, splits_replicas=any(e.gradients != ranks[0].gradients for e in ranks))
        is_blind = all(of_rank.local_gradients == ranks[0].local_gradients for of_rank in ranks)
        if is_blind and not (found or has_duplicates):
            self._ledger.add(Note(_BLIND))
        elif not any(isinstance(observation, Doubt) for observation in found):
            self.steps_checked += 1

    def _add_or_suspect(self, observations: Iterable[Violation | Doubt], splits_replicas: bool) -> None:
        """Pass observations to the ledger, but hold back one that the next step's weights can confirm."""
        for found in observations:
            if isinstance(found, Doubt):
                self._ledger.add(found)
            elif not splits_replicas or self._ledger.expects(found):
                self._ledger.add(replace(found, splits_replicas=splits_replicas))
            elif found.stage not in self._ledger.waived:
                self.suspect = self.suspect or found


def _have_parted(ranks: Sequence[WatchEvidence]) -> bool:
    """Return whether the ranks have different gradients, or different weights after the first update."""
    first = ranks[0]
    return any(e.gradients != first.gradients or (first.step and e.weights != first.weights) for e in ranks)


def _was_exchanged(ranks: Sequence[WatchEvidence], tensor: str | None) -> bool:
    received = {of_rank.gradients.get(tensor or "") for of_rank in ranks}
    return len(received) == 1 and None not in received
