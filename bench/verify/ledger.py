"""From observations to a verdict."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from bench.records import Cause, Finding, Verdict
from bench.verify.evidence import Evidence, Rule
from bench.verify.observations import Doubt, Note, Observation, Stage, Violation

# With other samples, masks or buffers, all the rest can still be checked. An intended difference in any other
# stage hides every further one in it.
_HIDE_NOTHING = (Stage.DATA, Stage.BUFFERS)
_SPLIT_REPLICAS = (Cause.NOT_REDUCED, Cause.CORRUPT_GRADIENT)


@dataclass
class Ledger:
    expected_causes: Sequence[str] = ()
    finding: Finding | None = None
    excused: set[Cause] = field(default_factory=set)  # the expected causes that were seen
    is_in_doubt: bool = False
    waived: set[Stage] = field(default_factory=set)
    notes_by_topic: dict[str, str] = field(default_factory=dict)

    @property
    def is_closed(self) -> bool:
        """Nothing more can be learned: all that follows a finding would be its consequence."""
        return self.finding is not None or self.waived == set(Stage)

    @property
    def is_clear(self) -> bool:
        """Nothing so far stands in the way of a passing verdict."""
        return not (self.finding or self.is_in_doubt or self.waived)

    def take_over(self, other: "Ledger") -> None:
        """Adds the outcome of another look at the same training, and its notes where they explain that."""
        self.finding = self.finding or other.finding
        self.is_in_doubt |= other.is_in_doubt
        self.waived |= other.waived
        if other.is_in_doubt or other.excused - self.excused:
            self.notes_by_topic = other.notes_by_topic | self.notes_by_topic
        self.excused |= other.excused

    def apply(self, rules: Iterable[Rule], ranks: Sequence[Evidence]) -> None:
        for rule in rules:
            if not self.is_closed:
                self.add(*rule(ranks))

    def add(self, *observations: Observation) -> None:
        for observation in observations:
            if self.is_closed:
                return
            if isinstance(observation, Note):
                self._note(observation.message, observation.topic)
            elif self.expects(observation):
                self._excuse(observation)
            elif isinstance(observation, Doubt):
                self._doubt(observation)
            elif observation.stage not in self.waived:
                self.finding = observation.as_finding()

    def expects(self, observation: Doubt | Violation) -> bool:
        return observation.cause in self.expected_causes

    def verdict(self, *, checked: bool, lossy: bool, bit_identical: bool = False) -> Verdict:
        if self.finding:
            return Verdict.DIFFERENT
        if not (checked and self.is_clear):
            return Verdict.UNCHECKED
        if lossy:
            return Verdict.APPROXIMATE
        return Verdict.IDENTICAL if bit_identical else Verdict.EQUIVALENT

    def notes(self) -> list[str]:
        notes = list(self.notes_by_topic.values())
        if self.waived and not self.is_closed:
            stages = " and the ".join(stage for stage in Stage if stage in self.waived)
            notes.append(f"That left the {stages} unchecked. No other stage showed a mistake.")
        return notes

    def _excuse(self, observation: Doubt | Violation) -> None:
        assert observation.cause
        self.excused.add(observation.cause)
        self._note(f"Expected, {observation.cause}: {observation.message}", observation.cause)
        if observation.stage and observation.stage not in _HIDE_NOTHING:
            self.waived.add(observation.stage)
        if isinstance(observation, Violation) and (
            observation.splits_replicas or observation.cause in _SPLIT_REPLICAS
        ):
            self.waived |= {Stage.WEIGHTS, Stage.UPDATE}

    def _doubt(self, doubt: Doubt) -> None:
        if doubt.stage in self.waived or (doubt.waives and self.waived.issuperset(doubt.waives)):
            return
        self.is_in_doubt = True
        self.waived.update(doubt.waives)
        self._note(doubt.message, doubt.cause)

    def _note(self, message: str, topic: str | None) -> None:
        self.notes_by_topic.setdefault(topic or message, message[0].upper() + message[1:])
