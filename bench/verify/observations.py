"""What a rule can say of the evidence."""

from dataclasses import dataclass, field
from enum import StrEnum

from bench.records import Cause, Finding


class Stage(StrEnum):
    """In the order in which a step can go wrong."""

    WEIGHTS = "weights"
    BUFFERS = "buffers"
    DATA = "data"
    LOCAL = "local gradient"
    EXCHANGE = "exchange"
    UPDATE = "update"


@dataclass(frozen=True)
class Note:
    """It leaves the verdict as it is. Of those with one `topic`, only the first is kept."""

    message: str
    topic: str | None = None


@dataclass(frozen=True)
class Doubt:
    """It leaves the verdict `unchecked`: a correct run might show the same, or a check could not be made."""

    message: str
    stage: Stage | None = None
    cause: Cause | None = None
    waives: tuple[Stage, ...] = ()  # the stages that cannot be judged from here on


@dataclass(frozen=True)
class Violation:
    """It makes the verdict `different`, unless the user expects its cause."""

    stage: Stage
    cause: Cause
    step: int
    rank: int
    tensor: str | None
    seen: str  # one sentence
    remedy: str = ""
    figures: dict[str, float] = field(default_factory=dict)
    splits_replicas: bool = False  # the ranks' weights will differ after it

    @property
    def message(self) -> str:
        return self._followed_by(self.remedy)

    def as_finding(self) -> Finding:
        return Finding(self.cause, self.step, self.rank, self.tensor, self.message, self.figures)

    def as_doubt(self, excuse: str) -> Doubt:
        return Doubt(self._followed_by(excuse), self.stage, self.cause)

    def _followed_by(self, sentence: str) -> str:
        comma = "," if self.seen[0].isdigit() else ""  # or two numbers would read as one
        return f"at step {self.step}{comma} {self.seen} {sentence}".rstrip()


Observation = Note | Doubt | Violation
