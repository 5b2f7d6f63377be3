"""Sees to it that the twin's step has the ranks' inputs, and says where that is not certain.

Most twins come by the right inputs, from a loader or by slicing for one rank. Those are only looked up, which
gives the layout of the batch. Any others are replaced where they enter the model, and their targets where
they enter one of torch's losses. Random draws are always replaced, in that same layout.

The n-th event of a kind in one of the twin's passes corresponds to the n-th of that kind in each rank's pass.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from bench.verify.evidence.twin import TwinUpdate
from bench.verify.twin.layout import RowLayout, Source, SourceRow, are_close, find_layout
from bench.verify.twin.protocol import Event, Inputs

_ELEMENTS_LOOKED_AT = 4096

Events = dict[Source, Event]


class Handover:
    """Hands over one step's events, given each rank's inputs and number of passes. It notes in `update`."""

    def __init__(
        self, ranks: Sequence[Inputs], passes: list[int], interleaved: bool, update: TwinUpdate
    ) -> None:
        self.has_replaced = False  # the inputs of a model
        self._ranks = ranks
        self._passes = passes
        self._interleaved = interleaved
        self._all = sorted(Source(n, rank) for rank, count in enumerate(passes) for n in range(count))
        self.passes_needed = len(self._all) if interleaved else max(passes)
        self._update = update
        self._pass = 0
        self._used: set[SourceRow] = set()  # by earlier passes
        # Of this pass:
        self.layout: RowLayout | None = None
        self._counts = Counter[str]()  # of the events, by kind
        self._draws_for_each_sample: set[str] = set()

    def end_pass(self) -> None:
        for name in self._draws_for_each_sample:
            if self._counts[name] < len(self._recorded(self._sources()[0], name)):
                self._update.doubt(f"the ranks called {name} more often than the twin")
        if self.layout:
            self._used.update(self.layout.rows)
        self._pass += 1
        self.layout = None
        self._counts.clear()
        self._draws_for_each_sample.clear()

    def call(self, call: Event, has_loaded: bool) -> dict[str, Tensor]:
        """Find a call's inputs among the ranks', or else return the tensors that are to replace them."""
        name = call.kind
        ordinal = self._next(name)
        events = self._events(name, ordinal, self._sources())
        if not events:
            if call.is_training:
                self._update.doubt(f"the ranks did not call {call.name} where the twin did")
            return {}
        sizes = {source: event.rows for source, event in events.items()}
        expected = self.layout if self.layout and self.layout.sizes == sizes else RowLayout.joined(sizes)
        varying = {
            place: own
            for place, own in call.tensors.items()
            if all(place in event.tensors for event in events.values())
            if not all(are_close(own, event.tensors[place]) for event in events.values())
        }
        if not varying:  # the inputs carry gradients, are the same everywhere, or are hidden in objects
            if call.rows == len(expected.rows) > 0:
                self.layout = expected
            elif call.is_training and not (call.tensors or self.layout or has_loaded):
                self._update.doubt(f"the inputs of {call.name} could not be seen")
            return {}
        main = max(varying, key=lambda place: _variety(varying[place]))
        everywhere = _parts(self._events(name, ordinal, self._all), main)
        layout = self._locate(varying[main], expected, _parts(events, main), everywhere)
        if not layout:
            return self._replace(call, expected, events) if call.is_training else {}
        self.layout = layout
        events = self._events(name, ordinal, layout.sizes)
        if call.is_training and not all(layout.gives(_parts(events, p), own) for p, own in varying.items()):
            self._update.doubt(f"some of the inputs of {name} were not the ranks'")
        return {}

    def target(self, target: Event) -> Tensor:
        """Return the ranks' targets if the model's inputs were replaced, and else the twin's own."""
        own = target.tensors[""]
        ordinal = self._next(target.kind)
        if not (self.has_replaced and self.layout):
            return own
        given = self.layout.gather(_parts(self._events(target.kind, ordinal, self.layout.sizes)), own)
        return given if given is not None and len(given) == target.rows else own

    def draw(self, draw: Event, is_mask: bool) -> Tensor:
        """Return the ranks' random numbers in the shape of the twin's, or its own if they do not fit."""
        name, own = draw.kind, draw.tensors[""]
        parts = _parts(self._events(name, self._next(name), self._sources()))
        if not parts:
            if draw.is_training and self.layout:
                self._update.doubt(f"the ranks did not call {name} where the twin did", is_draw=True)
            return own
        first, *others = parts.values()
        are_equal = all(torch.equal(first, other) for other in others)
        if own.shape == first.shape:
            if not are_equal:
                reason = f"each rank drew its own {name}, where the twin draws only one"
                self._update.doubt(reason, is_draw=True)
            return first.to(own.device, own.dtype)
        given = None if name.startswith("randperm") else self._joined_draws(parts, own, first.dim())
        if given is None:
            self._update.doubt(f"{name} cannot be handed over", is_draw=True)
            return own
        self._draws_for_each_sample.add(name)
        if are_equal and others and first.unique().numel() > 1:
            if is_mask:
                self._update.shares_masks = True
            else:
                self._update.shared_draw = self._update.shared_draw or name
        return given

    def _joined_draws(self, parts: dict[Source, Tensor], own: Tensor, dims: int) -> Tensor | None:
        """Join the ranks' draws in the batch's layout, or else one after another along any dimension."""
        by_dim = (RowLayout.along(dim, parts) for dim in range(dims))
        for layout in filter(None, [self.layout, *by_dim]):
            given = layout.gather(parts, own)
            if given is not None and given.shape == own.shape:
                return given
        return None

    def _next(self, name: str) -> int:
        self._counts[name] += 1
        return self._counts[name] - 1

    def _sources(self) -> list[Source]:
        """Return the ranks' micro-batches for which this pass stands."""
        if self.layout:
            return list(self.layout.sizes)
        if not self._interleaved:
            return [Source(self._pass, rank) for rank in range(len(self._passes))]
        used = {row.source for row in self._used}
        unused = [source for source in self._all if source not in used]
        if used and unused:
            return unused[:1]
        if self._pass < len(self._all):
            return [self._all[self._pass]]
        return [Source(self._passes[0], 0)]  # what rank 0 did after its last pass

    def _recorded(self, source: Source, name: str) -> list[Event]:
        return self._ranks[source.rank].events.get((source.backward_pass, name), [])

    def _events(self, name: str, ordinal: int, sources: Iterable[Source]) -> Events:
        """Return each source's counterpart of one of the twin's events."""
        found = {}
        for source in sources:
            events = self._recorded(source, name)
            # The twin runs rank 0's code. What only that does, such as an evaluation, comes before the rest.
            extra = len(self._recorded(source._replace(rank=0), name)) - len(events)
            index = ordinal - extra if self._pass == source.backward_pass else ordinal
            if 0 <= index < len(events):
                found[source] = events[index]
        return found

    def _locate(
        self, own: Tensor, expected: RowLayout, parts: dict[Source, Tensor], everywhere: dict[Source, Tensor]
    ) -> RowLayout | None:
        """Return the layout in which a tensor is the ranks' `parts`, or else rows of any of their passes."""
        alike = {source: part for source, part in parts.items() if part.dim() == own.dim()}
        for dim in range(own.dim()):  # the batch's may not be the first
            layout = RowLayout.along(dim, alike) if dim else expected
            if alike and layout.gives(parts, own):
                return layout
        if len(own) != len(expected.rows):
            return None
        return find_layout(own, parts, self._used) or find_layout(own, everywhere, self._used)

    def _replace(self, call: Event, layout: RowLayout, events: Events) -> dict[str, Tensor]:
        replaced = {}
        for place, own in call.tensors.items():
            parts = _parts(events, place)
            given = layout.gather(parts, own)
            if given is not None:
                replaced[place] = given
            elif not all(are_close(own, part) for part in parts.values()):
                self._update.doubt(
                    f"the inputs of {call.name} were not the ranks', and could not be replaced"
                )
                return {}
        self.layout = layout
        self.has_replaced = True
        self._update.is_enlarged |= len(layout.rows) > call.rows
        return replaced


def _parts(events: Events, place: str = "") -> dict[Source, Tensor]:
    return {source: event.tensors[place] for source, event in events.items() if place in event.tensors}


def _variety(tensor: Tensor) -> int:
    """Estimate how many values a tensor has. Tokens or pixels tell samples apart, and a mask does not."""
    flat = tensor.flatten()
    return len(set(flat[:: len(flat) // _ELEMENTS_LOOKED_AT + 1].tolist()))
