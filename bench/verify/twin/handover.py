"""Sees to it that the twin's step has the ranks' inputs and labels, and says where that is not certain.

Most twins come by the right data, from a loader or by slicing for one rank. That is only looked up, which
gives the layout of the batch. Any other inputs are replaced where they enter the model, and the other
operands of the loss at their first use. Whatever is neither found among the ranks' nor replaced is a doubt,
so that a difference which it may have caused is never an alarm.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from bench.probe.batches import Place
from bench.verify.evidence.twin import TwinUpdate
from bench.verify.sketch import real
from bench.verify.twin.counterparts import Counterparts, Events, parts_at
from bench.verify.twin.events import Event, LossPath, Operand
from bench.verify.twin.layout import RowLayout, Source, are_close, find_layout
from bench.verify.twin.tracing import distance, marks_of, trace_rows

_ELEMENTS_LOOKED_AT = 4096
_ROUNDING = 1e-4  # of an output
PADDED = "the twin pads to the largest of all the ranks' samples"

Parts = Mapping[Source, Tensor]


class Handover:
    """Hands over one step's inputs and operands. It notes its doubts in `update`."""

    def __init__(self, ranks: Counterparts, update: TwinUpdate) -> None:
        self.has_replaced = False
        # The step draws numbers outside the models that the twin was not handed.
        self.has_other_draws = any(data.drawn_outside for data in ranks.ranks)
        # Each pass went the same way from the model to the loss as the ranks', with the same plain numbers.
        self.has_same_losses = True
        self._ranks = ranks
        self._update = update
        # Of this pass:
        self._has_trained = self._is_enlarged = False
        self._padded: torch.dtype | None = None  # the type of an input that has more padding than a rank's

    # The inputs of a model.

    def call(self, call: Event) -> dict[Place, Tensor]:
        """Find a call's inputs among the ranks', or else return the tensors that are to replace them."""
        ranks = self._ranks
        ordinal = ranks.count(call)
        if self._has_trained and not call.is_training:
            return {}
        if not self._has_trained:  # what was called without gradients may have been an evaluation
            ranks.layout = None
        self._has_trained = call.is_training
        events = ranks.events(call.kind, ordinal)
        if len(events) < len(ranks.sources):
            if call.is_training:
                self._update.doubt(f"the ranks did not all call {call.name} where the twin did")
            return {}
        sizes = {source: event.rows for source, event in events.items()}
        expected = ranks.layout if ranks.layout and ranks.layout.sizes == sizes else RowLayout.joined(sizes)
        listed = _in_lists_of_samples(call, events)
        if listed and call.is_training:
            self._check_lists(call, listed, events)
        varying = {
            place: own
            for place, own in call.tensors.items()
            if place not in listed and not _is_everywhere(own, parts_at(events, place), events)
        }
        batched = [place for place, own in varying.items() if own.dim()]
        if not batched:  # the inputs carry gradients, are the same everywhere, or come in lists
            if not listed and call.rows == expected.length > 0:
                ranks.layout = expected
            elif call.is_training and not (call.tensors or ranks.layout or ranks.loaded_sizes):
                self._update.doubt(f"the inputs of {call.name} could not be seen")
            return self._check_others(call, varying, events) if call.is_training else {}
        main = max(batched, key=lambda place: _variety(varying[place]))
        everywhere = parts_at(ranks.events(call.kind, ordinal, ranks.all_sources), main)
        layout = self._locate(varying[main], expected, parts_at(events, main), everywhere)
        if not call.is_training:
            ranks.layout = layout
            return {}
        if layout:
            ranks.layout = layout
            events = ranks.events(call.kind, ordinal)
            if _is_padded(varying[main], parts_at(events, main), layout):
                self._padded = varying[main].dtype
            return self._check_others(call, varying, events)
        if not ranks.used.isdisjoint(expected.rows):
            ranks.layout = expected = self._left_over(call, ordinal, expected)
            events = ranks.events(call.kind, ordinal)
        return self._replace(call, main, listed, expected, events)

    def _left_over(self, call: Event, ordinal: int, expected: RowLayout) -> RowLayout:
        """Return rows that the twin has not had yet, when an earlier pass has come upon some of `expected`.

        A loader that packs documents gives one process some of the ranks' rows, but in other batches.
        """
        ranks = self._ranks
        events = ranks.events(call.kind, ordinal, ranks.all_sources)
        every = RowLayout.joined({source: event.rows for source, event in events.items()})
        rows = [row for row in every.rows if row not in ranks.used][: expected.length]
        if len(rows) == expected.length:
            return RowLayout.of(rows, every.sizes)
        self._update.doubt("the twin had some of the ranks' samples twice")
        return expected

    @property
    def is_padded(self) -> bool:
        """Whether the last call's inputs had more padding than a rank's."""
        return self._padded is not None

    def output(self, output: Event) -> bool:
        """Return whether further padding has changed a model's output. Doubt it if that cannot be seen."""
        ranks, padded = self._ranks, self._padded
        events = ranks.events(output.kind, ranks.count(output))
        if padded is None:
            return False
        self._padded = None
        layout = ranks.layout or ranks.loaded
        distances = []
        for number, own in enumerate(output.marks):
            parts = {source: e.marks[number] for source, e in events.items() if number < len(e.marks)}
            distances.append(distance(own, parts, layout) if layout else None)
        known = [found for found in distances if found is not None]
        if not known and padded.is_floating_point:  # a model of tokens has a mask, and a convolution has none
            self._update.doubt(f"{PADDED}, and that may change {output.name}")
        return bool(known) and max(known) > _ROUNDING

    def _locate(self, own: Tensor, expected: RowLayout, parts: Parts, everywhere: Parts) -> RowLayout | None:
        """Return the layout in which a tensor is the ranks' `parts`, or else rows of any of their passes."""
        alike = {source: part for source, part in parts.items() if part.dim() == own.dim()}
        if len(alike) < len(expected.sizes):
            return None
        for dim in range(own.dim()):  # the batch's may not be the first
            layout = RowLayout.along(dim, alike) if dim else expected
            if layout.gives(parts, own):
                return layout
        if len(own) != sum(map(len, parts.values())):
            return None
        marks = {source: marks_of(part) for source, part in parts.items()}
        stacked = trace_rows(marks_of(own), marks, [self._ranks.loaded])
        if stacked and stacked.gives(parts, own):
            return stacked
        used = self._ranks.used
        return find_layout(own, parts, used) or find_layout(own, everywhere, used)

    def _check_lists(self, call: Event, listed: set[Place], events: Events) -> None:
        theirs = [tensor for event in events.values() for tensor in event.tensors.values()]
        items = [call.tensors[place] for place in listed]
        if not all(_is_among(item, theirs) for item in items):
            self._update.doubt(f"the lists that {call.name} was given were not the ranks'")
        images = [item for item in items if item.is_floating_point() and item.dim() > 2]
        if len({image.shape for image in images}) > 1:  # the model has to pad them itself
            self._padded = images[0].dtype

    def _check_others(
        self, call: Event, varying: Mapping[Place, Tensor], events: Events
    ) -> dict[Place, Tensor]:
        """Account for each further input of a call whose samples are the ranks'."""
        replaced = {}
        for place, own in varying.items():
            parts = parts_at(events, place)
            if self._is_theirs(own, parts):
                continue
            given = self._rows_for(own, parts) if self._may_replace else None
            if given is None:
                self._doubt_about(own, parts, f"an input of {call.name}")
            else:
                replaced[place] = given
                self.has_replaced = True
        return replaced

    def _replace(
        self, call: Event, main: Place, listed: set[Place], layout: RowLayout, events: Events
    ) -> dict[Place, Tensor]:
        loaded, parts = self._ranks.loaded, parts_at(events, main)
        if loaded and layout.length > loaded.length and len(parts) == len(events) > 1:
            # Each sample has several rows, and the script will take them apart again.
            marks = {source: marks_of(part) for source, part in parts.items() if part.dim()}
            traced = trace_rows(marks_of(call.tensors[main]), marks, [loaded])
            if not traced:
                self._update.doubt(f"it is not known which of the rows of {call.name} belong together")
            layout = traced or layout
        is_enlarged = layout.length > call.rows
        replaced, counts = {}, {}
        for place, own in call.tensors.items():
            parts = parts_at(events, place)
            is_constant = _is_everywhere(own, parts, events)
            if place in listed or (is_constant and not (is_enlarged and layout.has_a_row_each(parts))):
                continue
            given = layout.gather(parts, own)
            if not own.dim():
                counts[place] = own
            elif given is None or (listed and given.shape != own.shape):
                self._update.doubt(
                    f"the inputs of {call.name} were not the ranks', and could not be replaced"
                )
                return {}
            else:
                replaced[place] = given
                if _is_padded(given, parts, layout):
                    self._update.doubt(f"the inputs of {call.name} were replaced, but not their padding")
        self._ranks.layout = layout
        self.has_replaced = True
        self._is_enlarged |= is_enlarged
        self._update.is_enlarged |= is_enlarged
        return replaced | self._check_others(call, counts, events)

    # The operands of a loss.

    def operand(self, operand: Operand) -> Tensor | None:
        """Return the ranks' tensor for one that the twin is about to use, if it is to be replaced."""
        if not (self._may_replace and operand.value.dim()):
            return None
        own, parts = operand.value, self._operands_like(operand)
        if len(parts) < len(self._ranks.sources) or _is_normalised(parts):
            return None
        if self._is_enlarged:
            layout = self._ranks.layout
            if _is_everywhere(own, parts, parts) and not (layout and layout.has_a_row_each(parts)):
                return None
            return layout.gather(parts, own) if layout else None
        if self._is_theirs(own, parts):
            return None
        given = self._rows_for(own, parts)
        self.has_replaced |= given is not None
        return given

    def end_pass(self, path: LossPath) -> None:
        """Account for all that has gone into the twin's loss."""
        theirs = [self._ranks.loss(source) for source in self._ranks.sources]
        everywhere = [operand.value for of_source in theirs for operand in of_source.operands]
        for operand in path.operands:
            own, parts = operand.value, self._operands_like(operand)
            is_whole = len(parts) == len(theirs)
            if is_whole and (_is_everywhere(own, parts, parts) or self._is_theirs(own, parts)):
                continue
            # A loss may take a list of targets apart, and then each is one rank's.
            if len(path.operands) > len(theirs[0].operands) and _is_among(own, everywhere):
                continue
            self._doubt_about(own, parts, f"what {operand.first_use} brought into the loss")
        are_alike = all(other.constants == path.constants and not other.is_opaque for other in theirs)
        needs_order = path.picks_rows and len(theirs) > 1 and not self._ranks.loaded
        self.has_same_losses &= are_alike and not (path.is_opaque or needs_order)
        self._has_trained = self._is_enlarged = False
        self._padded = None

    def _operands_like(self, operand: Operand) -> dict[Source, Tensor]:
        """Return the sources' operands that correspond to one of the twin's.

        The twin first uses it where rank 0 does, which may be in a log. The others reach the loss in order.
        """
        sources = self._ranks.sources
        of_rank_0 = self._ranks.loss(sources[0]._replace(rank=0)).operands
        number = next((n for n, theirs in enumerate(of_rank_0) if theirs[:2] == operand[:2]), None)
        if number is None:
            return {}
        found = {source: self._ranks.loss(source).operands for source in sources}
        return {source: each[number].value for source, each in found.items() if number < len(each)}

    # What both have in common.

    @property
    def _may_replace(self) -> bool:
        """Whether a tensor that is not the ranks' may come of other samples or draws."""
        return self.has_replaced or self.has_other_draws

    def _layouts(self, own: Tensor, parts: Parts) -> list[RowLayout]:
        """Return the layouts that a tensor may have: the batch's, or that of a plain concatenation."""
        if not own.dim() or not parts or any(part.dim() != own.dim() for part in parts.values()):
            return []
        known = [layout for layout in (self._ranks.layout, self._ranks.loaded) if layout]
        fitting = [layout for layout in known if layout.has_a_row_each(parts)]
        return [*fitting, *(layout for layout in known if layout not in fitting), RowLayout.along(0, parts)]

    def _is_theirs(self, own: Tensor, parts: Parts) -> bool:
        if len(parts) == 1 and len(self._ranks.sources) == 1 and are_close(own, *parts.values()):
            return True
        layouts = [layout for layout in self._layouts(own, parts) if layout.length]
        if any(layout.gives(parts, own) for layout in layouts):
            return True
        batch = self._ranks.layout or self._ranks.loaded
        return batch is not None and any(each.gives_but_for_places(parts, own, batch) for each in layouts)

    def _rows_for(self, own: Tensor, parts: Parts) -> Tensor | None:
        """Return the ranks' tensors in the very shape of the twin's, if they have rows for the samples."""
        if any(part.shape[1:] != own.shape[1:] for part in parts.values()):
            return None
        for layout in self._layouts(own, parts)[:-1]:
            given = layout.gather(parts, own)
            if given is not None and given.shape == own.shape:
                return given
        return None

    def _doubt_about(self, own: Tensor, parts: Parts, what: str) -> None:
        """Doubt a tensor that is not the ranks', unless it just describes the batch as a whole.

        A count, or the bounds of packed sequences, is one process's own if its samples are the ranks'.
        """
        has_loaded = bool(self._ranks.loaded_sizes)
        if not own.dim():
            is_certain = not self._may_replace or (has_loaded and _is_count(own))
        else:
            is_certain = has_loaded and not self._may_replace and self._rows_for(own, parts) is None
        if not is_certain:
            # A wrong factor in the loss gives the difference the very form of a known mistake.
            self._update.doubt(f"{what} was not the ranks'", is_draw=self._may_replace)


def _in_lists_of_samples(call: Event, events: Events) -> set[Place]:
    """Return the places within those of a call's lists that are longer or shorter than a rank's."""
    lists = set()
    for event in events.values():
        for longer, shorter in ((call.tensors, event.tensors), (event.tensors, call.tensors)):
            shared = {place[:length] for place in shorter for length in range(len(place) + 1)}
            for place in longer.keys() - shorter.keys():
                length = max((n for n in range(len(place)) if place[:n] in shared), default=0)
                if length > 1 and isinstance(place[length], int):  # the arguments themselves are no such list
                    lists.add(place[:length])
    return {place for place in call.tensors if any(place[: len(start)] == start for start in lists)}


def _is_everywhere(own: Tensor, parts: Parts, sources: Mapping[Source, object]) -> bool:
    return len(parts) == len(sources) and all(are_close(own, part) for part in parts.values())


def _is_count(number: Tensor) -> bool:
    return not number.is_complex() and float(number).is_integer()


def _is_among(own: Tensor, theirs: Iterable[Tensor]) -> bool:
    return any(are_close(own, tensor) for tensor in theirs)


def _is_padded(own: Tensor, parts: Parts, layout: RowLayout) -> bool:
    """Return whether a tensor has more elements for each row than one of the ranks' has."""
    known = parts.keys() & layout.sizes.keys()
    return any(own.numel() * layout.sizes[source] > parts[source].numel() * layout.length for source in known)


def _is_normalised(parts: Parts) -> bool:
    """Return whether the ranks have normalised an operand, which one process would do over all samples."""
    if len(parts) < 2 or not all(part.is_floating_point() and len(part) > 1 for part in parts.values()):
        return False
    values = [real(part) for part in parts.values()]
    total = sum(float(each.sum()) for each in values)
    are_shares = any(abs(total - whole) < 1e-4 for whole in (1, len(values)))
    has_fractions = any(bool((each != each.round()).any()) for each in values)
    are_centred = all(abs(float(each.mean())) < 1e-5 * float(each.std()) for each in values)
    return has_fractions and (are_shares or are_centred)


def _variety(tensor: Tensor) -> int:
    """Estimate how many values a tensor has. Tokens or pixels tell samples apart, and a mask does not."""
    flat = tensor.flatten()
    return len(set(flat[:: len(flat) // _ELEMENTS_LOOKED_AT + 1].tolist()))
