"""Says which of the ranks' samples each row of the twin's batch is, and joins their tensors in that order.

The twin pads its batch to the longest of all samples, so its rows may be longer than a rank's.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bench.verify.sketch import real

_SIGNATURE_LENGTH = 4
_MOST_ROWS_SEARCHED = 8192


class Source(NamedTuple):
    """One rank's micro-batch."""

    backward_pass: int
    rank: int


class SourceRow(NamedTuple):
    """One sample of a rank's micro-batch."""

    source: Source
    number: int


@dataclass(frozen=True, eq=False)
class RowLayout:
    """The origin of each row of one of the twin's batches."""

    order: Tensor  # each row's place among the sources' rows, when those are concatenated
    sizes: Mapping[Source, int]  # of each source that has a row here

    @classmethod
    def joined(cls, sizes: Mapping[Source, int]) -> Self:
        """Return the layout that has one source after another."""
        return cls(torch.arange(sum(sizes.values())), sizes)

    @classmethod
    def along(cls, dim: int, parts: Mapping[Source, Tensor]) -> Self:
        """Return the layout of some tensors that are concatenated along a dimension."""
        return cls.joined({source: part.shape[dim] for source, part in parts.items()})

    @classmethod
    def of(cls, rows: Sequence[SourceRow], sizes: Mapping[Source, int]) -> Self:
        """Return the layout that has just these rows, given the size of every source."""
        joined = cls.joined({source: sizes[source] for source in sorted({row.source for row in rows})})
        places = {row: place for place, row in enumerate(joined.rows)}
        return cls(torch.tensor([places[row] for row in rows]), joined.sizes)

    @property
    def length(self) -> int:
        return len(self.order)

    @cached_property
    def rows(self) -> list[SourceRow]:
        every = [SourceRow(source, number) for source, size in self.sizes.items() for number in range(size)]
        return [every[place] for place in self.order.tolist()]

    @cached_property
    def _owners(self) -> Tensor:
        """Each row's source, as its place in `sizes`."""
        return torch.repeat_interleave(torch.tensor(list(self.sizes.values())))[self.order]

    def unfolded(self, views: int, adjacent: int) -> "RowLayout":
        """Return the layout once `views` whole batches are stacked, each with `adjacent` rows a sample."""
        sizes = torch.tensor(list(self.sizes.values()))
        size, start = sizes[self._owners], (sizes.cumsum(0) - sizes)[self._owners]
        stacked = start * views + torch.arange(views)[:, None] * size + (self.order - start)
        order = stacked[:, :, None] * adjacent + torch.arange(adjacent)
        return RowLayout(order.flatten(), {source: n * views * adjacent for source, n in self.sizes.items()})

    def shares(self) -> list[Tensor]:
        """Return the indices of each source's rows."""
        shares = ((self._owners == number).nonzero().flatten() for number in range(len(self.sizes)))
        return [share for share in shares if len(share)]

    def has_a_row_each(self, parts: Mapping[Source, Tensor]) -> bool:
        """Return whether the ranks' tensors have just one entry for each row, along some dimension."""
        if not self.sizes.keys() <= parts.keys():
            return False
        dims = range(min(part.dim() for part in parts.values()))
        return any(all(parts[source].shape[dim] == n for source, n in self.sizes.items()) for dim in dims)

    def gather(self, parts: Mapping[Source, Tensor], own: Tensor) -> Tensor | None:
        """Return the ranks' tensors as one like the twin's `own`, whose values fill any further padding.

        They are joined along the first dimension that has equally many entries for each sample. If there is
        none, return None.
        """
        tensors = [parts[source] for source in self.sizes if source in parts]
        if len(tensors) < len(self.sizes) or any(part.dim() != own.dim() for part in tensors):
            return None
        for dim in range(own.dim()):
            lengths = [part.shape[dim] for part in tensors]
            each = sum(lengths) // (sum(self.sizes.values()) or 1)
            if not each or lengths != [each * size for size in self.sizes.values()]:
                continue
            if dim and own.shape[dim] != each * self.length:
                continue
            joined = self._join([part.transpose(0, dim) for part in tensors], own.transpose(0, dim), each)
            if joined is not None:
                return joined.transpose(0, dim).contiguous().to(own.device, own.dtype)
        return None

    def gives(self, parts: Mapping[Source, Tensor], own: Tensor) -> bool:
        """Return whether the twin's tensor is the ranks' in this layout, padded on the right or the left."""
        given = self.gather(parts, own)
        if given is not None and are_close(own, given):
            return True
        trailing = list(range(1, own.dim()))
        if not trailing or any(part.dim() != own.dim() for part in parts.values()):
            return False
        given = self.gather(
            {source: part.flip(trailing) for source, part in parts.items()}, own.flip(trailing)
        )
        return given is not None and are_close(own.flip(trailing), given)

    def gives_but_for_places(self, parts: Mapping[Source, Tensor], own: Tensor, batch: "RowLayout") -> bool:
        """Return whether a tensor is the ranks', but for columns that hold a sample's place in `batch`."""
        given = self.gather(parts, own)
        if given is None or given.shape != own.shape or not own.numel() or len(own) % self.length:
            return False
        if list(batch.sizes) != list(self.sizes):
            return False
        sizes = torch.tensor(list(batch.sizes.values()))
        owners = self._owners.repeat_interleave(len(own) // self.length)[:, None]
        mine, theirs = (real(tensor).cpu().reshape(len(own), -1) for tensor in (own, given))
        are_places = (mine - theirs == (sizes.cumsum(0) - sizes)[owners]) & (theirs < sizes[owners])
        return bool((are_places.all(0) | (mine == theirs).all(0)).all())

    def _join(self, parts: Sequence[Tensor], own: Tensor, each: int) -> Tensor | None:
        order = (self.order[:, None] * each + torch.arange(each)).flatten()
        if all(part.shape[1:] == own.shape[1:] for part in parts):
            return torch.cat(list(parts))[order]
        is_longer = any(np.greater(part.shape[1:], own.shape[1:]).any() for part in parts)
        if is_longer or len(own) != len(order):
            return None
        rows = [row for part in parts for row in part]
        padded = own.to("cpu", copy=True)
        for target, number in zip(padded, order.tolist(), strict=True):
            target[tuple(map(slice, rows[number].shape))] = rows[number]
        return padded


def are_close(left: Tensor, right: Tensor) -> bool:
    """Return whether two tensors are the same input, up to rounding."""
    if left.shape != right.shape:
        return False
    if not (left.is_floating_point() or left.is_complex()):
        return left.dtype == right.dtype and torch.equal(left.cpu(), right.cpu())
    first, second = (real(tensor).cpu().nan_to_num(0, 0, 0) for tensor in (left, right))
    return bool((first - second).norm() <= _tolerance(left) * first.norm())


def find_layout(
    own: Tensor, parts: Mapping[Source, Tensor], used: Collection[SourceRow] = ()
) -> RowLayout | None:
    """Look for each of the twin's rows among the ranks', which may have had less padding on either side."""
    if not own.numel() or len(own) > _MOST_ROWS_SEARCHED:
        return None
    if not parts or any(part.dim() != own.dim() or not part.numel() for part in parts.values()):
        return None
    shapes = {own.shape[1:], *(part.shape[1:] for part in parts.values())}
    common = [min(sizes) for sizes in zip(*shapes, strict=True)]
    crops = [[slice(size) for size in common]]
    if len(shapes) > 1:
        crops.append([slice(-size, None) for size in common])
    every = RowLayout.along(0, parts)
    candidates = every.rows
    for crop in crops:
        theirs = np.concatenate([_signatures(part[:, *crop]) for part in parts.values()])
        theirs[[row in used for row in candidates]] = np.inf
        rows = []
        for signature in _signatures(own[:, *crop]):
            distances = np.linalg.norm(theirs - signature, axis=1)
            nearest = int(distances.argmin())
            if distances[nearest] > _tolerance(own) * signature[-1]:
                break
            theirs[nearest] = np.inf
            rows.append(candidates[nearest])
        else:
            return RowLayout.of(rows, every.sizes)
    return None


def _tolerance(tensor: Tensor) -> float:
    # An input may be the output of a frozen model, which rounds otherwise in another batch.
    return max(1e-4, 2 * torch.finfo(tensor.dtype).eps) if tensor.is_floating_point() else 1e-12


def _signatures(batch: Tensor) -> np.ndarray:
    """Return a few random projections of each row, and last its norm."""
    rows = real(batch).cpu().reshape(len(batch), -1).double().nan_to_num(0.5, 0.25, -0.25)
    shape = rows.shape[1], _SIGNATURE_LENGTH
    directions = torch.randn(shape, generator=torch.Generator().manual_seed(0)).double()
    return np.array(torch.cat([rows @ directions / 2, rows.norm(dim=1, keepdim=True)], 1).tolist())
