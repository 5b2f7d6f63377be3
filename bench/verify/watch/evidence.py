"""What is short of a finding: something that a correct script may also do."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from bench.records import Cause, Finding


@dataclass(frozen=True)
class Doubt:
    """It leaves the verdict `unchecked`."""

    cause: Cause
    message: str

    @classmethod
    def about(cls, finding: Finding, excuse: str) -> "Doubt":
        """Keeps what was seen, which is a finding's first sentence, and drops its advice."""
        return cls(finding.cause, f"{finding.message.partition('. ')[0]}. {excuse}")


@dataclass
class Streak:
    """A finding that stands only if every step shows it anew. A script may mean to do it on some."""

    steps_needed: int
    excuse: str
    first: Finding | None = None
    _occasions: set[Hashable] = field(default_factory=set)
    _is_broken: bool = False

    def add(self, found: Finding | None, occasion: Hashable) -> Finding | Doubt | None:
        self.first = self.first or found
        self._is_broken |= found is None or occasion in self._occasions
        if not self._is_broken:
            self._occasions.add(occasion)
        return self.close() if self._is_broken or len(self._occasions) >= self.steps_needed else None

    def close(self) -> Finding | Doubt | None:
        first, self.first = self.first, None
        if first and (self._is_broken or len(self._occasions) < 2):
            return Doubt.about(first, self.excuse)
        return first
