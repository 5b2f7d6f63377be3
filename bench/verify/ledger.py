"""What a rule can observe, and how observations become a verdict.

A `Violation` makes the verdict `different`, a `Doubt` makes it `unchecked`, and a `Note` leaves it as it is.
The `Ledger` takes them in the order in which a step can go wrong, and closes at the first violation. What a
user's script may mean to do now and then first goes through a `Streak`. The ledger of a check, which goes on
after a finding, is in `twin/findings.py`.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from functools import partial

from bench.records import Cause, Finding, Verdict

# The excuses for a violation that was to stand once the replicas had drifted apart, and never did.
STAYED_EQUAL = "Yet the weights stayed equal, as when the optimizer exchanges, or the weights are averaged."
UNCONFIRMED = "No later step could confirm it."


class Stage(StrEnum):
    """The parts of a step, in the order in which they can go wrong."""

    WEIGHTS = "weights"
    BUFFERS = "buffers"
    DATA = "data"
    LOCAL = "local gradient"
    EXCHANGE = "exchange"
    UPDATE = "update"


@dataclass(frozen=True)
class Note:
    """A remark that leaves the verdict as it is. Of the notes on one `topic`, only the first is kept."""

    message: str
    topic: str | None = None


@dataclass(frozen=True)
class Doubt:
    """A reason for `unchecked`: a correct run might show the same, or a check could not be made."""

    message: str
    stage: Stage | None = None
    cause: Cause | None = None
    waives: tuple[Stage, ...] = ()  # the stages that cannot be judged from here on


@dataclass(frozen=True)
class Violation:
    """A mistake, which makes the verdict `different` unless the user expects its cause."""

    stage: Stage
    cause: Cause
    step: int
    rank: int
    tensor: str | None
    seen: str  # one sentence, which continues "at step N"
    remedy: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    splits_replicas: bool = False  # the ranks' weights will differ after it
    is_of_an_epoch: bool = False  # no one step shows it, so its message names no step

    @property
    def message(self) -> str:
        return self._followed_by(self.remedy)

    def as_finding(self) -> Finding:
        return Finding(self.cause, self.step, self.rank, self.tensor, self.message, self.figures)

    def as_doubt(self, excuse: str) -> Doubt:
        """Return a doubt that says what was seen, and then why it may be harmless."""
        return Doubt(self._followed_by(excuse), self.stage, self.cause)

    def _followed_by(self, sentence: str) -> str:
        comma = "," if self.seen[0].isdigit() else ""  # or two numbers would read as one
        when = "" if self.is_of_an_epoch else f"at step {self.step}{comma} "
        return f"{when}{self.seen} {sentence}".rstrip()


Observation = Note | Doubt | Violation

# The commonest violation. It takes the fields from `step` on.
wrong_update = partial(Violation, Stage.UPDATE, Cause.OPTIMIZER_UPDATE)


@dataclass
class Streak:
    """Holds a violation back until it has come on several steps in a row, each time on a new occasion.

    The occasion is what tells one instance from the next, such as the inputs that two ranks share. A step
    without the violation, or with an earlier occasion, breaks the streak and leaves only a doubt.
    """

    steps_needed: int
    excuse: str  # why a correct script may show the violation on some steps
    expected_causes: Sequence[str] = ()  # these are passed on at once, as doubts are
    restarts: bool = False  # without it, only a streak from the very first step can stand
    first: Violation | None = None  # the violation that is being held back
    _occasions: set[Hashable] = field(default_factory=set)
    _is_broken: bool = False

    def add(self, found: Violation | Doubt | None, occasion: Hashable) -> list[Violation | Doubt]:
        """Take what one step showed, and return what is now decided."""
        if isinstance(found, Doubt) or (found and found.cause in self.expected_causes):
            return [found, *self.add(None, occasion)]
        if self.restarts and not self.first:
            self._occasions.clear()
            self._is_broken = False
        self.first = self.first or found
        self._is_broken |= found is None or occasion in self._occasions
        if not self._is_broken:
            self._occasions.add(occasion)
        return self.close() if self._is_broken or len(self._occasions) >= self.steps_needed else []

    def close(self) -> list[Violation | Doubt]:
        """Decide now. If the steps have run out, an unbroken streak of two is enough."""
        first, self.first = self.first, None
        if not first:
            return []
        return [first.as_doubt(self.excuse) if self._is_broken or len(self._occasions) < 2 else first]


@dataclass
class Ledger:
    """All that the verdict rests on. Checkpoints store its fields, so their names must stay."""

    expected_causes: Sequence[str] = ()
    finding: Finding | None = None
    excused: set[Cause] = field(default_factory=set)  # the expected causes that were seen
    is_in_doubt: bool = False
    waived: set[Stage] = field(default_factory=set)  # the stages that are no longer judged
    notes_by_topic: dict[str, str] = field(default_factory=dict)

    @property
    def is_closed(self) -> bool:
        """Whether nothing more can be learned. All that follows a finding would be its consequence."""
        return self.finding is not None or self.waived == set(Stage)

    @property
    def is_clear(self) -> bool:
        """Whether nothing so far stands in the way of a passing verdict."""
        return not (self.finding or self.is_in_doubt or self.waived)

    def add(self, *observations: Observation) -> None:
        for found in observations:
            if self.is_closed:
                return
            if isinstance(found, Note):
                self._note(found.message, found.topic)
            elif self.expects(found):
                self._excuse(found)
            elif isinstance(found, Doubt):
                self._doubt(found)
            elif found.stage not in self.waived:
                self._find(found)

    def expects(self, found: Doubt | Violation) -> bool:
        return found.cause in self.expected_causes

    def verdict(self, *, checked: bool, lossy: bool, bit_identical: bool = False) -> Verdict:
        """Return the verdict. It can pass only if the caller says that something was `checked`."""
        if self.finding:
            return Verdict.DIFFERENT
        if not (checked and self.is_clear):
            return Verdict.UNCHECKED
        if lossy:
            return Verdict.APPROXIMATE
        return Verdict.IDENTICAL if bit_identical else Verdict.EQUIVALENT

    def notes(self) -> list[str]:
        notes = list(self.notes_by_topic.values())
        if self.waived and not (self.finding or self.is_closed):
            stages = " and the ".join(stage for stage in Stage if stage in self.waived)
            notes.append(f"That left the {stages} unchecked. No other stage showed a mistake.")
        return notes

    def _find(self, found: Violation) -> None:
        self.finding = found.as_finding()

    def _excuse(self, found: Doubt | Violation) -> None:
        """Turn an intended difference into a note, and waive the stages in which it could hide another."""
        assert found.cause
        self.excused.add(found.cause)
        self._note(f"Expected, {found.cause}: {found.message}", found.cause)
        # With other samples, masks or buffers, all the rest can still be checked.
        if found.stage and found.stage not in (Stage.DATA, Stage.BUFFERS):
            self.waived.add(found.stage)
        always_splits = found.cause in (Cause.NOT_REDUCED, Cause.CORRUPT_GRADIENT)
        if isinstance(found, Violation) and (found.splits_replicas or always_splits):
            self.waived |= {Stage.WEIGHTS, Stage.UPDATE}

    def _doubt(self, doubt: Doubt) -> None:
        if doubt.stage in self.waived or (doubt.waives and self.waived.issuperset(doubt.waives)):
            return
        self.is_in_doubt = True
        self.waived.update(doubt.waives)
        self._note(doubt.message, doubt.cause)

    def _note(self, message: str, topic: str | None) -> None:
        self.notes_by_topic.setdefault(topic or message, message[0].upper() + message[1:])
