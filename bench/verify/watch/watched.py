"""What `bench.watch` found."""

from dataclasses import dataclass, field

from bench.records import Finding, Verdict

_CHECKED = (
    ", and the ranks had the same weights and the mean of their gradients. Not checked: whether each rank's "
    "own gradient, the weighting of the loss, the schedule and the samples are those of one process."
)


@dataclass
class Watched:
    """The same on every rank. The verdict is final when the `with` block ends."""

    verdict: Verdict = Verdict.UNCHECKED
    finding: Finding | None = None
    notes: list[str] = field(default_factory=list)
    steps: int = 0
    steps_checked: int = 0

    def __str__(self) -> str:
        said = f"{self.verdict}: {self.steps_checked} of {self.steps} steps were checked"
        if self.finding:
            said = f"different: {self.finding.message} ({self.finding.cause})"
        elif self.verdict != Verdict.UNCHECKED:
            said += _CHECKED
        return "\n".join(f"lockstep: {line}" for line in (said, *(f"note: {note}" for note in self.notes)))
