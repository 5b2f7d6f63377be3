"""Says which of the ranks' samples each row of the twin's batch is, and joins their tensors in that order.

The twin pads its batch to the longest of all samples, so its rows may be longer than a rank's.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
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


@dataclass(frozen=True)
class RowLayout:
    """The origin of each row of one of the twin's batches."""

    rows: tuple[SourceRow, ...]
    sizes: Mapping[Source, int]  # of each source that has a row here

    @classmethod
    def joined(cls, sizes: Mapping[Source, int]) -> Self:
        """Return the layout that has one source after another."""
        return cls(tuple(SourceRow(source, n) for source, size in sizes.items() for n in range(size)), sizes)

    @classmethod
    def along(cls, dim: int, parts: Mapping[Source, Tensor]) -> Self:
        """Return the layout of some tensors that are concatenated along a dimension."""
        return cls.joined({source: part.shape[dim] for source, part in parts.items()})

    @cached_property
    def _order(self) -> Tensor:
        """Each row's place among the sources' rows, when those are concatenated."""
        starts = dict(zip(self.sizes, accumulate(self.sizes.values(), initial=0), strict=False))
        return torch.tensor([starts[row.source] + row.number for row in self.rows], dtype=torch.long)

    def shares(self, length: int) -> list[Tensor]:
        """Return each source's indices into a batch with one row or more for each sample, if it is one."""
        if not self.rows or length % len(self.rows):
            return []
        numbers = {source: number for number, source in enumerate(self.sizes)}
        owners = torch.tensor([numbers[row.source] for row in self.rows])
        owners = owners.repeat_interleave(length // len(self.rows))
        return [(owners == number).nonzero().flatten() for number in numbers.values()]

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
            if dim and own.shape[dim] != each * len(self.rows):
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

    def _join(self, parts: Sequence[Tensor], own: Tensor, each: int) -> Tensor | None:
        order = (self._order[:, None] * each + torch.arange(each)).flatten()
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
        return torch.equal(left.cpu(), right.cpu())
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
    candidates = RowLayout.along(0, parts).rows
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
            sources = sorted({row.source for row in rows})
            return RowLayout(tuple(rows), {source: len(parts[source]) for source in sources})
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
