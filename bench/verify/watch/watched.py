"""What `bench.watch` found."""

from dataclasses import dataclass, field

from bench.errors import plural
from bench.records import Finding, Verdict

_CHECKED = ", and in them no replicas differed and the optimizer got the mean of the ranks' gradients"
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
    """Return the line that reports a finding."""
    return f"lockstep: different: {finding.message} ({finding.cause})"


def not_checked(watched: Watched, gaps: list[str]) -> list[str]:
    """Return all that the verdict leaves open. `gaps` are what this very script kept out of sight."""
    if watched.finding:
        return [_NEEDS_A_TWIN, *gaps, "anything after this finding"]
    others = watched.steps - watched.steps_checked
    return [_NEEDS_A_TWIN, *gaps, *([f"the exchange in {plural(others, 'step')}"] if others > 0 else [])]
