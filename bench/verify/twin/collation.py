"""Makes the twin's batch out of the ranks'.

One process would collate all their samples at once, so the twin does, with the script's own function. That
pads and numbers them as the script means to. But a function that draws, as for mixup or for masking tokens,
would draw other numbers than on the ranks, and one that is made for a rank's batch size may fail. Then the
batches that the ranks collated are used.
"""

import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.probe import generators
from bench.probe.batches import members_of, tensors_by_place, with_members, with_values
from bench.probe.hooks import Loader
from bench.verify.twin.events import Loaded
from bench.verify.twin.layout import RowLayout, Source, are_close

_DRAWS = "its collate function draws random numbers, and the ranks' batches could not be joined"
_UNEVEN = "the batches that the ranks' loaders made could not be joined"


def collate_together(loader: Loader, group: Sequence[Loaded]) -> tuple[Any, str | None]:
    """Return one batch of all the samples, and why it may not hold what the ranks' batches did."""
    parts = [pickle.loads(loaded.samples or b"") for loaded in group]
    theirs = [pickle.loads(loaded.collated) for loaded in group if loaded.collated]
    if len(group) == 1:
        return theirs[0] if theirs else loader.collate_fn(parts[0]), None
    if loader.batch_sampler is None or not isinstance(parts[0], list):  # the dataset makes batches itself
        return _joined(theirs if len(theirs) == len(group) else list(map(loader.collate_fn, parts)))
    samples = [sample for part in parts for sample in part]
    if len(theirs) < len(group):
        return loader.collate_fn(samples), None
    before = generators.state_hashes()
    try:
        own = loader.collate_fn(samples)
        again = loader.collate_fn(pickle.loads(group[0].samples or b""))
    except Exception:
        return _joined(theirs)
    shapes = [{place: t.shape for place, t in tensors_by_place(batch).items()} for batch in (own, theirs[0])]
    if shapes[0] and shapes[0] == shapes[1]:  # it has filled a batch of a fixed size, and left the rest out
        return _joined(theirs)
    if generators.moved_since(before) or not _are_alike(again, theirs[0]):
        return _with_their_values(own, theirs, [loaded.size for loaded in group])
    return own, None


def _are_alike(left: Any, right: Any) -> bool:
    first, second = tensors_by_place(left), tensors_by_place(right)
    return first.keys() == second.keys() and all(are_close(first[place], second[place]) for place in first)


def _with_their_values(own: Any, theirs: Sequence[Any], sizes: Sequence[int]) -> tuple[Any, str | None]:
    """Put the ranks' rows into the twin's own batch, which gives their shape and any further padding."""
    layout = RowLayout.joined({Source(0, rank): size for rank, size in enumerate(sizes)})
    of_ranks = dict(zip(layout.sizes, map(tensors_by_place, theirs), strict=True))
    replaced, doubt = {}, None
    for place, tensor in tensors_by_place(own).items():
        parts = {source: tensors[place] for source, tensors in of_ranks.items() if place in tensors}
        if len(parts) == len(sizes) and all(are_close(tensor, part) for part in parts.values()):
            continue
        given = layout.gather(parts, tensor) if layout.has_a_row_each(parts) else None
        if given is None or given.shape != tensor.shape:
            doubt = _DRAWS
        elif not layout.gives_but_for_places(parts, tensor, layout):
            replaced[place] = given
    return with_values(own, replaced), doubt


def _joined(batches: Sequence[Any]) -> tuple[Any, str | None]:
    rows = [next((len(t) for t in tensors_by_place(batch).values() if t.dim()), 0) for batch in batches]
    lost: list[Any] = []
    joined = _join(batches, rows, lost)
    return joined, _UNEVEN if lost else None


def _join(values: Sequence[Any], rows: Sequence[int], lost: list[Any]) -> Any:
    """Join the ranks' values at one place. Failing that, return rank 0's, and add it to `lost`."""
    first = values[0]
    if any(type(value) is not type(first) for value in values):
        lost.append(first)
        return first
    if isinstance(first, Tensor | np.ndarray):
        if first.ndim and all(value.ndim and value.shape[1:] == first.shape[1:] for value in values):
            return torch.cat(list(values)) if isinstance(first, Tensor) else np.concatenate(values)
        if any(value.shape != first.shape or (value != first).any() for value in values):
            lost.append(first)
        return first
    if type(first) in (list, tuple) and _has_an_item_for_each_sample(values, rows):
        return type(first)(item for value in values for item in value)
    members = [members_of(value) for value in values]
    if not members[0] or any(other.keys() != members[0].keys() for other in members):
        if members[0] or (isinstance(first, int | float) and len(set(values)) > 1):
            lost.append(first)
        return first
    return with_members(
        first, {key: _join([each[key] for each in members], rows, lost) for key in members[0]}
    )


def _has_an_item_for_each_sample(lists: Sequence[Any], rows: Sequence[int]) -> bool:
    """Tell a list of names or targets from a pair of inputs and labels, each of which is a whole batch."""
    if any(len(items) != count for items, count in zip(lists, rows, strict=True)):
        return False
    first = lists[0]
    are_batches = all(isinstance(item, Tensor) and item.shape[:1] == (rows[0],) for item in first)
    return len({type(item) for item in first}) == 1 and not are_batches
