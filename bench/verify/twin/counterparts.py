"""Says which of the ranks' events correspond to one of the twin's.

The n-th event of a kind in one of the twin's passes corresponds to the n-th of that kind in each of the
ranks' passes for which it stands. Those are its sources.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

from torch import Tensor

from bench.probe.batches import Place
from bench.verify.twin.events import Event, LossPath, StepData
from bench.verify.twin.layout import RowLayout, Source, SourceRow

Events = dict[Source, Event]


class Counterparts:
    """Follows the twin through the passes of one step, given each rank's data and number of passes."""

    def __init__(self, ranks: Sequence[StepData], passes: list[int], interleaved: bool) -> None:
        self.ranks = ranks
        self.all_sources = sorted(Source(n, rank) for rank, count in enumerate(passes) for n in range(count))
        self.passes_needed = len(self.all_sources) if interleaved else max(passes)
        self.used: set[SourceRow] = set()  # by earlier passes
        self.loaded_sizes: Sequence[int] = ()  # the ranks' shares of the last batch that a loader gave
        self._passes = passes
        self._interleaved = interleaved
        self._pass = 0
        # Of this pass:
        self.layout: RowLayout | None = None  # of the last call's inputs
        self.counts = Counter[str]()  # of the events, by kind

    def end_pass(self) -> None:
        if self.layout:
            self.used.update(self.layout.rows)
        self._pass += 1
        self.layout = None
        self.counts.clear()

    def count(self, event: Event) -> int:
        """Count one of the twin's events, and return how many of its kind came before it."""
        self.counts[event.kind] += 1
        return self.counts[event.kind] - 1

    @property
    def sources(self) -> list[Source]:
        """The ranks' micro-batches for which this pass stands."""
        if self.layout:
            return list(self.layout.sizes)
        if not self._interleaved:
            return [Source(self._pass, rank) for rank in range(len(self._passes))]
        used = {row.source for row in self.used}
        unused = [source for source in self.all_sources if source not in used]
        if used and unused:
            return unused[:1]
        if self._pass < len(self.all_sources):
            return [self.all_sources[self._pass]]
        return [Source(self._passes[0], 0)]  # what rank 0 did after its last pass

    @property
    def loaded(self) -> RowLayout | None:
        """The layout of the last batch that a loader gave, if that has a share for each source."""
        sources = self.sources
        if len(sources) != len(self.loaded_sizes):
            return None
        return RowLayout.joined(dict(zip(sources, self.loaded_sizes, strict=True)))

    def recorded(self, source: Source, kind: str) -> list[Event]:
        return self.ranks[source.rank].events.get((source.backward_pass, kind), [])

    def loss(self, source: Source) -> LossPath:
        return self.ranks[source.rank].losses.get(source.backward_pass, LossPath(is_opaque=True))

    def events(self, kind: str, ordinal: int, sources: Iterable[Source] | None = None) -> Events:
        """Return each source's counterpart of one of the twin's events."""
        found = {}
        for source in self.sources if sources is None else sources:
            events = self.recorded(source, kind)
            # The twin runs rank 0's code. What only that does, such as an evaluation, comes before the rest.
            extra = len(self.recorded(source._replace(rank=0), kind)) - len(events)
            index = ordinal - extra if self._pass == source.backward_pass else ordinal
            if 0 <= index < len(events):
                found[source] = events[index]
        return found


def parts_at(events: Events, place: Place = ()) -> dict[Source, Tensor]:
    """Return the sources' tensors at one place."""
    return {source: event.tensors[place] for source, event in events.items() if place in event.tensors}
