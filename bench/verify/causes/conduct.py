"""Answers, from the habits of the ranks and the twin, what a script does already.

A remedy asks here before it proposes anything.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from bench.probe.arrangement import OWN_EXCHANGE
from bench.verify.causes.fitting import is_near
from bench.verify.evidence.habits import FEW_ELEMENTS, Moment, SeenCollective
from bench.verify.evidence.twin import RankUpdate, TwinUpdate


@dataclass(frozen=True)
class Conduct:
    """What a script was seen to do in one step."""

    ranks: Sequence[RankUpdate]
    twin: TwinUpdate | None = None

    @property
    def strategy(self) -> str:
        return self.ranks[0].arrangement.strategy

    @property
    def has_no_wrapper(self) -> bool:
        """Whether it is known that no library exchanges the gradients."""
        return self.strategy == OWN_EXCHANGE

    def in_own_terms(self, choices: Mapping[str, str], otherwise: str) -> str:
        """Return the text for the first of these frameworks that the script uses."""
        return next((text for name, text in choices.items() if name in self.ranks[0].frameworks), otherwise)

    @property
    def in_forward(self) -> SeenCollective | None:
        """The first collective by which a forward pass or its loss takes in all the ranks."""
        return next((c for c in self._collectives(Moment.FORWARD) if c.kind != "broadcast"), None)

    @property
    def shared_features(self) -> SeenCollective | None:
        """The first of those that carries more than a few numbers, as a contrastive loss needs."""
        shared = (c for c in self._collectives(Moment.FORWARD) if c.kind != "broadcast")
        return next(filter(_is_large, shared), None)

    @property
    def returns_gradient(self) -> bool:
        """Whether a gradient goes back to the other ranks through a collective."""
        return any(collective.carries_gradient for collective in self.ranks[0].habits.collectives)

    @property
    def exchange_by_hand(self) -> SeenCollective | None:
        """The first collective of the script's own that could be its exchange of the gradients."""
        later = self._collectives(Moment.BACKWARD, Moment.AFTER)
        sums = (c for c in later if c.kind in ("all_reduce", "reduce_scatter") and not c.carries_gradient)
        return next(filter(_is_large, sums), None)

    @property
    def broadcast(self) -> SeenCollective | None:
        """The first broadcast so far, which could be that of the weights."""
        return next((c for c in self._collectives(*Moment) if c.kind == "broadcast"), None)

    @property
    def shared_count(self) -> SeenCollective | None:
        """The first collective to which the ranks bring different whole numbers, as they would counts."""
        for place, first in enumerate(self.ranks[0].habits.collectives):
            alike = (c for update in self.ranks for c in update.habits.collectives[place : place + 1])
            for numbers in zip(*(collective.numbers for collective in alike), strict=False):
                is_count = len(set(numbers)) > 1 and all(float(number).is_integer() for number in numbers)
                if is_count and first.kind != "broadcast":
                    return first
        return None

    @property
    def multiplications(self) -> int:
        """How often the loss is multiplied by the number of ranks, by the script or its framework."""
        return self._factors_of_loss(len(self.ranks))

    @property
    def divisions(self) -> int:
        """How often it is divided by that number."""
        return self._factors_of_loss(1 / len(self.ranks))

    def _factors_of_loss(self, factor: float) -> int:
        """Count a factor among the constants of the ranks' loss, unless one process's has it too."""
        theirs = self.ranks[0].habits.loss.by_script
        own = self.twin.habits.loss.by_script if self.twin else ()
        return max(0, sum(is_near(x, factor) for x in theirs) - sum(is_near(x, factor) for x in own))

    def _collectives(self, *moments: Moment) -> Iterator[SeenCollective]:
        return (collective for collective in self.ranks[0].habits.collectives if collective.moment in moments)


def _is_large(collective: SeenCollective) -> bool:
    return collective.is_floating and collective.elements > FEW_ELEMENTS
