"""Which of the ranks' samples each row of the twin's batch is."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from bench.verify.twin.sketch import real

_SIGNATURE_LENGTH = 4
_MOST_ROWS_SEARCHED = 8192


class Source(NamedTuple):
    """One rank's micro-batch."""

    backward_pass: int
    rank: int


class Row(NamedTuple):
    source: Source
    number: int


@dataclass(frozen=True)
class Layout:
    rows: tuple[Row, ...]
    sizes: Mapping[Source, int]  # of each source that has a row here

    @classmethod
    def joined(cls, sizes: Mapping[Source, int]) -> Self:
        """One source after another."""
        return cls(tuple(Row(source, n) for source, size in sizes.items() for n in range(size)), sizes)

    @cached_property
    def order(self) -> Tensor:
        """Each row's place among the sources' rows, when those are joined."""
        starts = dict(zip(self.sizes, np.cumsum([0, *self.sizes.values()]).tolist(), strict=False))
        return torch.tensor([starts[row.source] + row.number for row in self.rows], dtype=torch.long)

    def shares(self, length: int) -> list[Tensor] | None:
        """Each source's indices into a batch of this length, which may have several rows for each sample."""
        if not self.rows or length % len(self.rows):
            return None
        numbers = {source: number for number, source in enumerate(self.sizes)}
        owners = torch.tensor([numbers[row.source] for row in self.rows])
        owners = owners.repeat_interleave(length // len(self.rows))
        return [(owners == number).nonzero().flatten() for number in numbers.values()]

    def gather(self, parts: Mapping[Source, Tensor], own: Tensor) -> Tensor | None:
        """The ranks' tensors in the shape of the twin's `own`, whose values fill any further padding."""
        tensors = [parts.get(source) for source in self.sizes]
        if not own.dim() or any(part is None or part.dim() != own.dim() for part in tensors):
            return None
        present = [part for part in tensors if part is not None]
        total = sum(self.sizes.values())
        for dim in range(own.dim()):
            each, left = divmod(sum(part.shape[dim] for part in present), total or 1)
            if (
                left
                or not each
                or [part.shape[dim] for part in present] != [each * n for n in self.sizes.values()]
            ):
                continue
            if dim and own.shape[dim] != each * len(self.rows):
                continue
            if (
                joined := self._joined([p.transpose(0, dim) for p in present], own.transpose(0, dim), each)
            ) is not None:
                return joined.transpose(0, dim).contiguous().to(own.device, own.dtype)
        return None

    def _joined(self, parts: Sequence[Tensor], own: Tensor, each: int) -> Tensor | None:
        order = (self.order[:, None] * each + torch.arange(each)).flatten()
        if all(part.shape[1:] == own.shape[1:] for part in parts):
            return torch.cat(list(parts))[order]
        fits = all(
            mine >= theirs
            for part in parts
            for mine, theirs in zip(own.shape[1:], part.shape[1:], strict=True)
        )
        if not fits or len(own) != len(order):
            return None
        rows, padded = [row for part in parts for row in part], own.to("cpu", copy=True)
        for target, number in zip(padded, order.tolist(), strict=True):
            target[tuple(map(slice, rows[number].shape))] = rows[number]
        return padded


def are_close(left: Tensor, right: Tensor) -> bool:
    if left.shape != right.shape:
        return False
    if not (left.is_floating_point() or left.is_complex()):
        return torch.equal(left.cpu(), right.cpu())
    first, second = (real(tensor).cpu().nan_to_num(0, 0, 0) for tensor in (left, right))
    return bool((first - second).norm() <= _tolerance(left) * first.norm())


def find_layout(own: Tensor, parts: Mapping[Source, Tensor], used: Collection[Row] = ()) -> Layout | None:
    """Look for each of the twin's rows among the ranks', which may have had less padding on either side."""
    if not own.numel() or len(own) > _MOST_ROWS_SEARCHED:
        return None
    if not parts or any(part.dim() != own.dim() or not part.numel() for part in parts.values()):
        return None
    shapes = [own.shape[1:], *(part.shape[1:] for part in parts.values())]
    common = [min(sizes) for sizes in zip(*shapes, strict=True)]
    candidates = Layout.joined({source: len(part) for source, part in parts.items()}).rows
    crops = [[slice(size) for size in common], [slice(-size, None) for size in common]]
    for crop in crops[: 1 if len(set(shapes)) == 1 else 2]:
        theirs = np.concatenate([_signatures(part[:, *crop]) for part in parts.values()])
        theirs[[row in used for row in candidates]] = np.inf
        rows = []
        for signature in _signatures(own[:, *crop]):
            distances = np.linalg.norm(theirs - signature, axis=1)
            if distances[nearest := int(distances.argmin())] > _tolerance(own) * signature[-1]:
                break
            theirs[nearest] = np.inf
            rows.append(candidates[nearest])
        else:
            return Layout(
                tuple(rows), {source: len(parts[source]) for source in sorted({r.source for r in rows})}
            )
    return None


def _tolerance(tensor: Tensor) -> float:
    """An input may be the output of a frozen model, which rounds otherwise in another batch."""
    if not tensor.is_floating_point():
        return 1e-12
    return max(1e-4, 2 * torch.finfo(tensor.dtype).eps)


def _signatures(batch: Tensor) -> np.ndarray:
    """For each row, a few random projections and its norm."""
    rows = real(batch).cpu().reshape(len(batch), -1).double().nan_to_num(0.5, 0.25, -0.25)
    shape = rows.shape[1], _SIGNATURE_LENGTH
    directions = torch.randn(shape, generator=torch.Generator().manual_seed(0)).double()
    return np.array(torch.cat([rows @ directions / 2, rows.norm(dim=1, keepdim=True)], 1).tolist())
