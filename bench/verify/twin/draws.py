"""Gives the twin the ranks' random numbers, and tells it whose each row of a batch norm is.

Both must follow the rows wherever a model puts them. A draw has no values to go by, so it takes the layout of
the tensor from which the script got its shape: the last of that length with which it computed.
"""

import torch
from torch import Tensor

from bench.verify.evidence.twin import TwinUpdate
from bench.verify.twin.counterparts import Counterparts, Events, parts_at
from bench.verify.twin.events import Event
from bench.verify.twin.layout import RowLayout
from bench.verify.twin.tracing import trace_rows


class DrawsAndNorms:
    """Hands over one step's draws, and splits its batch norms. It notes its doubts in `update`."""

    def __init__(self, ranks: Counterparts, update: TwinUpdate) -> None:
        self._ranks = ranks
        self._update = update
        self._last: RowLayout | None = None  # that was traced. Later rows may be equal, as dropped paths are
        # How often the twin must make each draw in this pass, to have used all of the ranks' numbers.
        self._due: dict[str, tuple[int, str]] = {}  # with the doubt if it does not

    def end_pass(self) -> None:
        for kind, (due, doubt) in self._due.items():
            if self._ranks.counts[kind] < due:
                self._update.doubt(doubt, is_draw=True)
        self._due.clear()

    def draw(self, draw: Event, is_mask: bool, is_unchecked: bool) -> tuple[Tensor, str | None]:
        """Return the ranks' numbers in the shape of the twin's, and why they may not be what those had.

        A draw `is_unchecked` if it goes straight into a model or a loss. An earlier one becomes a part of the
        inputs, and shows there if its rows were mistaken.
        """
        ranks, name, own = self._ranks, draw.name, draw.tensors[()]
        ordinal = ranks.count(draw)
        for_one_sample = self._for_one_sample(draw, ordinal)
        if for_one_sample is not None:
            return for_one_sample, None
        events = ranks.events(draw.kind, ordinal)
        parts = parts_at(events)
        if not parts:
            return own, f"the ranks did not call {name} where the twin did" if is_unchecked else None
        first, *others = parts.values()
        are_equal = all(torch.equal(first, other) for other in others)
        if own.shape == first.shape:
            return (
                first,
                None if are_equal else f"each rank drew its own {name}, where the twin draws only one",
            )
        if name.startswith("randperm") or any(part.dim() != own.dim() for part in parts.values()):
            return own, f"{name} cannot be handed over"
        if draw.is_training:
            due = len(ranks.recorded(next(iter(parts)), draw.kind))
            self._due[draw.kind] = due, f"the ranks called {name} more often than the twin"
        # Equal numbers alone prove nothing: two masks of a few samples each are often the same by chance.
        if others and are_equal and len({event.generator for event in events.values()}) == 1:
            self._note_shared(name, first, is_mask)
        traced = self._traced(draw, events)
        known = [layout for layout in (traced, ranks.layout, ranks.loaded) if layout]
        certain = [layout for layout in known if layout.has_a_row_each(parts)]
        for layout in [*certain, *known, *(RowLayout.along(dim, parts) for dim in range(own.dim()))]:
            given = layout.gather(parts, own)
            if given is not None and given.shape == own.shape:
                is_guess = is_unchecked and layout not in certain
                return (
                    given,
                    f"it is not known for which samples the rows of {name} are" if is_guess else None,
                )
        return own, f"{name} cannot be handed over"

    def shares(self, norm: Event) -> list[Tensor]:
        """Return the indices of each rank's rows in a batch norm's input, or none if it stays whole."""
        ranks, rows = self._ranks, len(norm.marks[0].values)
        events = ranks.events(norm.kind, ranks.count(norm))
        sizes = {source: len(event.marks[0].values) for source, event in events.items()}
        if len(events) < 2 or rows in sizes.values():  # it is synchronised, or all ranks have the whole batch
            return []
        layout = self._traced(norm, events)
        for known in (ranks.layout, ranks.loaded):
            if not layout and known and known.sizes == sizes and known.length == rows:
                layout = known
        if layout:
            return layout.shares()
        if norm.is_training:
            self._update.doubt(f"the ranks' shares of {norm.name} could not be told apart")
        return RowLayout.joined(sizes).shares() if rows == sum(sizes.values()) else []

    def _traced(self, event: Event, events: Events) -> RowLayout | None:
        """Return the layout of the first of an event's marked tensors that is found among the ranks'."""
        for own in event.marks:
            alike = {s: [marks for marks in e.marks if marks.shape == own.shape] for s, e in events.items()}
            for number in range(min(map(len, alike.values()), default=0)):
                parts = {source: marks[number] for source, marks in alike.items()}
                layout = trace_rows(own, parts, [self._ranks.layout or self._ranks.loaded, self._last])
                if layout:
                    self._last = layout
                    return layout
        return None

    def _for_one_sample(self, draw: Event, ordinal: int) -> Tensor | None:
        """Return the ranks' draw for the n-th sample, if they make it in a loop over their samples."""
        ranks = self._ranks
        layout = ranks.loaded if ranks.layout is None else ranks.layout
        if not layout or len(layout.sizes) < 2 or ordinal >= layout.length:
            return None
        theirs = {source: ranks.recorded(source, draw.kind) for source in layout.sizes}
        if any(len(theirs[source]) != size for source, size in layout.sizes.items()):
            return None
        source, number = layout.rows[ordinal]
        drawn = theirs[source][number].tensors[()]
        if drawn.shape != draw.tensors[()].shape:
            return None
        if len({events[0].generator for events in theirs.values()}) > 1 and draw.is_training:
            doubt = f"each rank drew its own {draw.name}, where the twin draws only one"
            self._due[draw.kind] = layout.length, doubt
        return drawn

    def _note_shared(self, name: str, drawn: Tensor, is_mask: bool) -> None:
        if is_mask:
            self._update.shares_masks = True
        elif drawn.unique().numel() > 1:
            self._update.shared_draw = self._update.shared_draw or name
