"""The ledger of a check, which goes on after a finding, and keeps all that do not follow from an earlier one.

A finding settles its own stage, since one mistake in a gradient may take another form on the next step. If it
sets the ranks' weights apart, it also settles every stage from the next step on. Only the data is never
settled: which samples the ranks draw does not depend on what they compute.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from bench.records import Cause, Finding
from bench.verify.ledger import Doubt, Ledger, Observation, Stage, Streak, Violation

# A message in the mailbox, with the number of updates after which a launch is to end, if that is now fewer.
LAST_STEP = "last_step"

_STEPS_THAT_CONFIRM = 3
_BY_CHANCE = "It came on too few steps in a row to rule out rounding at a kink or a tie."
_COMPUTING = frozenset(Stage) - {Stage.DATA}
# With one of these, the twin no longer makes the ranks' step, not even the one at which it is found.
_INCOMPARABLE = (Cause.OUT_OF_STEP, Cause.PARAMETERS_DIFFER)
# Ranks that repeat each other's samples also lack others, and so draw at other frequencies.
_ONE_MISTAKE = (Cause.DUPLICATE_SAMPLES, Cause.SAMPLES_DROPPED, Cause.SAMPLING_DIFFERS)


@dataclass
class ScriptLedger(Ledger):
    """All that the verdict on one launch rests on. `finding` is the first of `findings`."""

    findings: list[Finding] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)  # their notes
    # By stage, the step from which a difference there would only follow from a finding.
    settled_from: dict[Stage, int] = field(default_factory=dict)
    _streaks: dict[Hashable, Streak] = field(default_factory=dict)

    @property
    def is_closed(self) -> bool:
        return self.waived == set(Stage)

    def has_nothing_but_data(self, step: int) -> bool:
        """Return whether findings have left nothing else to learn, from this step on."""
        settled = {stage for stage, first in self.settled_from.items() if first <= step}
        return bool(settled) and _COMPUTING.issubset(settled | self.waived)

    def is_open(self, stage: Stage) -> bool:
        """Return whether a difference in this stage would still be news."""
        return stage not in self.waived and stage not in self.settled_from

    def has_found(self, cause: Cause) -> bool:
        return any(finding.cause == cause for finding in self.findings)

    def add(self, *observations: Observation) -> None:
        """Add what one rule has observed. None of these is taken for a consequence of another."""
        super().add(*[found for found in observations if not self._is_consequence(found)])

    def streak(self, key: Hashable, excuse: str = _BY_CHANCE) -> Streak:
        """Return the streak for one kind of difference."""
        fresh = Streak(_STEPS_THAT_CONFIRM, excuse, self.expected_causes, restarts=True)
        return self._streaks.setdefault(key, fresh)

    def close_streaks(self) -> None:
        """Decide all that was waiting for later steps, the earliest first."""
        streaks = sorted(self._streaks.values(), key=lambda streak: streak.first.step if streak.first else 0)
        self.add(*[found for streak in streaks for found in streak.close()])

    def is_holding(self, cause: Cause, stage: Stage) -> bool:
        """Return whether a streak is waiting to confirm this cause."""
        held = (streak.first for streak in self._streaks.values() if streak.first)
        return any((found.cause, found.stage) == (cause, stage) for found in held)

    def take_over(self, other: "ScriptLedger", where: str) -> None:
        """Add the outcome of a further launch. `where` introduces each doubt that only it has."""
        for finding in other.findings:
            self._keep(finding)
        self.settled_from |= other.settled_from
        for text in other.doubts:
            if text not in self.doubts:
                self._doubt(Doubt(f"{where}: {text}"))
        for cause in other.excused - self.excused:
            self._note(other.notes_by_topic[cause], cause)
        self.waived |= other.waived
        self.excused |= other.excused

    def notes(self) -> list[str]:
        """Return the notes, without any earlier doubt about what has since been found."""
        overtaken = {self.notes_by_topic.get(finding.cause) for finding in self.findings}
        return [note for note in super().notes() if note not in overtaken]

    def _is_consequence(self, found: Observation) -> bool:
        if isinstance(found, Violation):
            return found.step >= self.settled_from.get(found.stage, found.step + 1)
        return isinstance(found, Doubt) and found.stage in self.settled_from

    def _find(self, found: Violation) -> None:
        self._keep(found.as_finding())
        if found.stage == Stage.DATA:
            return
        self.settled_from[found.stage] = 0
        if found.cause in _INCOMPARABLE:
            self._settle_all(found.step)
        elif found.splits_replicas or found.stage == Stage.WEIGHTS:
            self._settle_all(found.step + 1)

    def _settle_all(self, step: int) -> None:
        for stage in _COMPUTING:
            self.settled_from[stage] = min(step, self.settled_from.get(stage, step))

    def _keep(self, finding: Finding) -> None:
        alike = _ONE_MISTAKE if finding.cause in _ONE_MISTAKE else (finding.cause,)
        if not any(map(self.has_found, alike)):
            self.findings.append(finding)
            self.finding = self.findings[0]

    def _doubt(self, doubt: Doubt) -> None:
        super()._doubt(doubt)
        note = self.notes_by_topic.get(doubt.cause or doubt.message)
        if self.is_in_doubt and note and note not in self.doubts:
            self.doubts.append(note)
