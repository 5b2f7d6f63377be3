"""Sees to it that the twin's step has the ranks' inputs, and says where that is not certain.

Most twins come by the right inputs, from a loader or by slicing for one rank. Those are only looked up. Any
others are replaced where they enter the model, and their targets where they enter one of torch's losses.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from bench.verify.twin.inputs import Event, Inputs, call_name
from bench.verify.twin.layout import Layout, Row, Source, are_close, find_layout
from bench.verify.twin.probe import Call

_ELEMENTS_LOOKED_AT = 4096


class Handover:
    """For one step."""

    def __init__(self, ranks: Sequence[Inputs], passes: Sequence[int], interleaved: bool) -> None:
        self.layout: Layout | None = None
        self.has_replaced = self.is_enlarged = self.has_loaded = False
        self.shared_draw: str | None = None
        self.shared_mask: str | None = None
        self.other_draw: str | None = None
        self._ranks, self._interleaved = ranks, interleaved
        self._all = sorted(Source(n, rank) for rank, count in enumerate(passes) for n in range(count))
        self._passes = passes
        self._pass = 0
        self._used: set[Row] = set()
        self._counts = Counter[str]()  # in this pass
        self._drawn: set[str] = set()  # likewise, for each sample
        self._uncertain: dict[str, None] = {}

    @property
    def passes_needed(self) -> int:
        return len(self._all) if self._interleaved else max(self._passes)

    @property
    def uncertain(self) -> list[str]:
        return list(self._uncertain)

    def doubt(self, reason: str) -> None:
        self._uncertain[reason] = None

    def doubt_draw(self, reason: str) -> None:
        self.doubt(reason)
        self.other_draw = self.other_draw or reason

    def end_pass(self) -> None:
        for name in self._drawn:
            first = self._sources()[0]
            if self._counts[name] < len(self._ranks[first.rank].events.get((first.backward_pass, name), ())):
                self.doubt(f"the ranks called {name} more often than the twin")
        self._drawn.clear()
        self._used |= set(self.layout.rows if self.layout else ())
        self._pass, self.layout = self._pass + 1, None
        self._counts.clear()

    def call(self, call: Call) -> dict[str, Tensor]:
        name = call_name(call.name, call.is_training)
        ordinal = self._next(name)
        events = self._events(name, ordinal, self._sources())
        if not events:
            if call.is_training:
                self.doubt(f"the ranks did not call {call.name} where the twin did")
            return {}
        expected = self.layout if self.layout and self._has_sizes(self.layout, events) else None
        expected = expected or Layout.joined({source: event.rows for source, event in events.items()})
        varying = {
            place: own
            for place, own in call.tensors.items()
            if all(place in event.tensors for event in events.values())
            if not all(are_close(own, event.tensors[place]) for event in events.values())
        }
        if not varying:
            return self._without_data(call, expected, events)
        main = max(varying, key=lambda place: _variety(varying[place]))
        if not (layout := self._locate(name, ordinal, main, varying[main], expected, events)):
            return self._replace(call, expected, events) if call.is_training else {}
        self.layout, events = layout, self._events(name, ordinal, layout.sizes)
        if call.is_training and not all(_has(layout, events, place, own) for place, own in varying.items()):
            self.doubt(f"some of {name} were not the ranks'")
        return {}

    def target(self, operation: str, prediction: Tensor, own: Tensor) -> Tensor:
        name = f"the target of {operation}"
        ordinal = self._next(name)
        if not (self.has_replaced and self.layout):
            return own
        given = self.layout.gather(_parts(self._events(name, ordinal, self.layout.sizes), ""), own)
        return given if given is not None and len(given) == len(prediction) else own

    def draw(self, name: str, own: Tensor, is_training: bool, is_mask: bool) -> Tensor:
        parts = _parts(self._events(name, self._next(name), self._sources()), "")
        if not parts:
            if is_training and self.layout:
                self.doubt_draw(f"the ranks did not call {name} where the twin did")
            return own
        first, *others = parts.values()
        are_equal = all(torch.equal(first, other) for other in others)
        if own.shape == first.shape:
            if not are_equal:
                self.doubt_draw(f"each rank drew its own {name}, where the twin draws only one")
            return first.to(own.device, own.dtype)
        given = None
        if own.dim() and not name.startswith("randperm"):
            by_dim = [
                {source: part.shape[dim] for source, part in parts.items()} for dim in range(first.dim())
            ]
            layouts = [self.layout, *(Layout.joined(sizes) for sizes in by_dim)]
            gathered = (layout.gather(parts, own) for layout in layouts if layout)
            given = next(
                (found for found in gathered if found is not None and found.shape == own.shape), None
            )
        if given is None:
            self.doubt_draw(f"{name} cannot be handed over")
            return own
        self._drawn.add(name)
        if are_equal and others and first.unique().numel() > 1:
            if is_mask:
                self.shared_mask = name
            else:
                self.shared_draw = self.shared_draw or name
        return given

    def _next(self, name: str) -> int:
        self._counts[name] += 1
        return self._counts[name] - 1

    def _sources(self) -> list[Source]:
        """The ranks' micro-batches for which this pass stands."""
        if self.layout:
            return list(self.layout.sizes)
        if not self._interleaved:
            return [Source(self._pass, rank) for rank in range(len(self._passes))]
        used = {row.source for row in self._used}
        unused = [source for source in self._all if source not in used]
        return (
            unused[:1] if used and unused else (self._all[self._pass :] or [Source(self._passes[0], 0)])[:1]
        )

    def _events(self, name: str, ordinal: int, sources: Iterable[Source]) -> dict[Source, Event]:
        """The twin runs rank 0's code. What only that does, such as a test, comes before what all do."""
        found = {}
        for source in sources:
            events = self._ranks[source.rank].events.get((source.backward_pass, name), [])
            extra = len(self._ranks[0].events.get((source.backward_pass, name), [])) - len(events)
            index = ordinal - extra if self._pass == source.backward_pass else ordinal
            if 0 <= index < len(events):
                found[source] = events[index]
        return found

    @staticmethod
    def _has_sizes(layout: Layout, events: dict[Source, Event]) -> bool:
        return layout.sizes == {source: event.rows for source, event in events.items()}

    def _without_data(self, call: Call, expected: Layout, events: dict[Source, Event]) -> dict[str, Tensor]:
        """Its inputs carry gradients, are the same everywhere, or are in objects that hide them."""
        if call.rows == len(expected.rows) > 0:
            self.layout = expected
        elif call.is_training and not (call.tensors or self.layout or self.has_loaded):
            self.doubt(f"the inputs of {call.name} could not be seen")
        return {}

    def _locate(
        self, name: str, ordinal: int, place: str, own: Tensor, expected: Layout, events: dict[Source, Event]
    ) -> Layout | None:
        parts = _parts(events, place)
        for dim in range(own.dim()):  # a batch's may not be the first
            sizes = {source: part.shape[dim] for source, part in parts.items() if part.dim() == own.dim()}
            layout = expected if dim == 0 else Layout.joined(sizes)
            if sizes and _has(layout, events, place, own):
                return layout
        if len(own) != len(expected.rows):
            return None
        everything = _parts(self._events(name, ordinal, self._all), place)
        return find_layout(own, parts, self._used) or find_layout(own, everything, self._used)

    def _replace(self, call: Call, layout: Layout, events: dict[Source, Event]) -> dict[str, Tensor]:
        replaced = {}
        for place, own in call.tensors.items():
            if (given := layout.gather(_parts(events, place), own)) is not None:
                replaced[place] = given
            elif not all(are_close(own, part) for part in _parts(events, place).values()):
                self.doubt(f"the inputs of {call.name} were not the ranks', and could not be replaced")
                return {}
        self.layout, self.has_replaced = layout, True
        self.is_enlarged |= len(layout.rows) > call.rows
        return replaced


def _parts(events: dict[Source, Event], place: str) -> dict[Source, Tensor]:
    return {source: event.tensors[place] for source, event in events.items() if place in event.tensors}


def _has(layout: Layout, events: dict[Source, Event], place: str, own: Tensor) -> bool:
    """Whether the twin's tensor is the ranks', in this layout, and padded on the right or on the left."""
    parts, trailing = _parts(events, place), list(range(1, own.dim()))
    if (given := layout.gather(parts, own)) is not None and are_close(own, given):
        return True
    if not trailing or any(part.dim() != own.dim() for part in parts.values()):
        return False
    given = layout.gather({source: part.flip(trailing) for source, part in parts.items()}, own.flip(trailing))
    return given is not None and are_close(own.flip(trailing), given)


def _variety(tensor: Tensor) -> int:
    """Tokens or pixels tell samples apart, and a mask does not."""
    flat = tensor.flatten()
    return len(set(flat[:: len(flat) // _ELEMENTS_LOOKED_AT + 1].tolist()))
