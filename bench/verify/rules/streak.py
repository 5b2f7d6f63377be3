"""A violation that stands only if every step shows it anew, since a script may mean to do it on some."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from bench.verify.observations import Doubt, Violation


@dataclass
class Streak:
    steps_needed: int
    excuse: str
    first: Violation | None = None
    _occasions: set[Hashable] = field(default_factory=set)
    _is_broken: bool = False

    def add(self, found: Violation | None, occasion: Hashable) -> list[Violation | Doubt]:
        """An occasion that comes twice breaks the streak too."""
        self.first = self.first or found
        self._is_broken |= found is None or occasion in self._occasions
        if not self._is_broken:
            self._occasions.add(occasion)
        return self.close() if self._is_broken or len(self._occasions) >= self.steps_needed else []

    def close(self) -> list[Violation | Doubt]:
        first, self.first = self.first, None
        if not first:
            return []
        return [first.as_doubt(self.excuse) if self._is_broken or len(self._occasions) < 2 else first]
