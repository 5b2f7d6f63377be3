"""Holds the delivered gradient against the float64 mean of the ranks' own, element by element.

The ranks' gradients travel in small blocks on the verifier's own connections, so a worker's memory does
not grow with the world. Each rank verifies a share of the elements, and fingerprints show that all
ranks received the same. Only when something is wrong does every rank look at everything.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from bench.system.collectives import all_gather, all_gather_object, all_to_all
from bench.verify.bounds import Bound, Reduction, compressed_bound
from bench.verify.sketch import Vector

Item = TypeVar("Item")
# One entry for each trainable tensor. It is None where the tensor has no gradient.
Gradient = Sequence[Tensor | None]
Gradients = Mapping[str, Tensor | None]  # the same, by name

_BLOCK_ELEMENTS = 1 << 18


def packed(items: Iterable[Item], size_of: Callable[[Item], int], capacity: int) -> Iterator[list[Item]]:
    """Group consecutive items up to a total size. An item that is too large gets a group to itself."""
    group: list[Item] = []
    room = capacity
    for item in items:
        if group and size_of(item) > room:
            yield group
            group = []
            room = capacity
        group.append(item)
        room -= size_of(item)
    if group:
        yield group


class Flat:
    """Tensors read as one long vector, with zeros for a None. For shards, `spans` has their elements."""

    def __init__(
        self, tensors: Gradient, sizes: Sequence[int], dtype: torch.dtype, spans: Sequence[range] = ()
    ) -> None:
        self._dtype = dtype
        self.edges = [0, *itertools.accumulate(sizes)]
        spans = spans or [range(size) for size in sizes]
        self.held = [range(edge + s.start, edge + s.stop) for edge, s in zip(self.edges, spans, strict=False)]

        @lru_cache(maxsize=1)  # one at a time, since they may come from the disk
        def flattened(index: int) -> Tensor | None:
            tensor = tensors[index]
            return None if tensor is None else tensor.detach().to_dense().reshape(-1)

        self._flattened = flattened

    def read(self, start: int, length: int) -> Tensor:
        """Return a copy of some elements, on the CPU. Those that are not held here are zeros."""
        piece = torch.zeros(length, dtype=self._dtype)
        for index in range(bisect.bisect(self.edges, start) - 1, len(self.held)):
            if self.edges[index] >= start + length:
                break
            held = self.held[index]
            begin, end = max(start, held.start), min(start + length, held.stop)
            tensor = self._flattened(index) if begin < end else None
            if tensor is not None:
                piece[begin - start : end - start] = tensor[begin - held.start : end - held.start]
        return piece


@dataclass
class ErrorStats:
    """A tally over delivered elements. Checkpoints store its fields, so their names must stay."""

    bit_equal: bool = True  # to a sum in the reference's order
    wrong: int = 0
    worst_share: float = 0.0  # of an element's bound
    squared_error: float = 0.0  # these two are kept only for a lossy exchange
    squared_mean: float = 0.0

    @property
    def relative_error(self) -> float | None:
        is_known = self.squared_mean and math.isfinite(self.squared_error)
        return math.sqrt(self.squared_error / self.squared_mean) if is_known else None

    def __add__(self, other: "ErrorStats") -> "ErrorStats":
        return ErrorStats(
            self.bit_equal and other.bit_equal,
            self.wrong + other.wrong,
            max(self.worst_share, other.worst_share),
            self.squared_error + other.squared_error,
            self.squared_mean + other.squared_mean,
        )


@dataclass(frozen=True)
class TensorErrors:
    """What is wrong with one delivered tensor on one rank."""

    wrong: int
    nonzero: int
    rows: Vector  # each process's contribution and, last, the error, all `shortened`
    squared_bound: float
    explained_by: torch.dtype | None  # the finest of the coarser formats that would explain every element


@dataclass(frozen=True)
class Exchange:
    """One exchange, as this process saw it. All ranks must call its methods together.

    `terms` sum to what the process put in: its gradient, then any residual taken in or kept back. Below, a
    block is a piece of one term, with a row for each process.
    """

    terms: Sequence[Flat]
    delivered: Flat
    reduction: Reduction

    def verify(self) -> ErrorStats:
        """Return the tally over all elements, each as one of the ranks received it."""
        world, rank = dist.get_world_size(), dist.get_rank()
        total = self.delivered.edges[-1]
        share = math.ceil(min(_BLOCK_ELEMENTS, total) / world)
        holders = self.reduction.sharding.gradient_ranks
        stats = ErrorStats()
        for start in range(0, total, share * world):
            blocks = [all_to_all(term.read(start, share * world).view(world, share)) for term in self.terms]
            if holders > 1:
                shards = all_to_all(self.delivered.read(start, share * world).view(world, share))
                self._tally(stats, blocks, shards[:holders].sum(0))
            else:
                self._tally(stats, blocks, self.delivered.read(start + rank * share, share))
        return sum(all_gather_object(stats, ErrorStats), ErrorStats())

    def inspect(self) -> list[TensorErrors]:
        """Return what is wrong with each tensor, or shard, as this rank received it. This is slow."""
        places = zip(itertools.pairwise(self.delivered.edges), self.delivered.held, strict=True)
        return [self._inspect_tensor(begin, end, held) for (begin, end), held in places]

    def _inspect_tensor(self, begin: int, end: int, held: range) -> TensorErrors:
        world = dist.get_world_size()
        share = max(1, _BLOCK_ELEMENTS // world)
        declared = torch.finfo(self.reduction.compressed_to or self.reduction.dtype).eps
        fitting = [d for d in (torch.float32, torch.float16, torch.bfloat16) if torch.finfo(d).eps > declared]
        wrong = nonzero = 0
        squared_bound = 0.0
        rows = torch.zeros(world + 1, 1, dtype=torch.float64)
        for start in range(begin, end, share):
            length = min(share, end - start)
            own = slice(max(0, held.start - start), max(0, held.stop - start))
            blocks = [all_gather(term.read(start, length))[:, own] for term in self.terms]
            delivered = self.delivered.read(start, length)[own]
            if self.reduction.may_overflow:  # the other elements still show what went wrong
                judged = self._measure(blocks, delivered)[1] < self.reduction.bound.largest
                blocks, delivered = [block[:, judged] for block in blocks], delivered[judged]
            parts, magnitude, error = self._measure(blocks, delivered)
            wrong += self._count_wrong(blocks, delivered, magnitude, error)
            nonzero += int(magnitude.count_nonzero())
            squared_bound += float(self._allowed(self.reduction.bound, magnitude).square().sum())
            rows = shortened(torch.hstack([rows, torch.vstack([parts, error])]))
            bounds = {dtype: compressed_bound(dtype, self.reduction.ranks) for dtype in fitting}
            fitting = [d for d in fitting if (error.abs() <= self._allowed(bounds[d], magnitude)).all()]
        return TensorErrors(wrong, nonzero, rows.numpy(), squared_bound, next(iter(fitting), None))

    def _tally(self, stats: ErrorStats, blocks: list[Tensor], delivered: Tensor) -> None:
        bit_equal = not self.reduction.is_lossy and _are_equal(self._as_reference(blocks[0]), delivered)
        if bit_equal and (self.reduction.exact or len(blocks[0]) == 1):
            return
        stats.bit_equal &= bit_equal
        _, magnitude, error = self._measure(blocks, delivered)
        stats.wrong += self._count_wrong(blocks, delivered, magnitude, error)
        shares = error.abs_().div_(self._allowed(self.reduction.bound, magnitude))
        stats.worst_share = max(stats.worst_share, float(shares.nan_to_num_(0, 0).max()))
        if self.reduction.is_lossy and delivered.isfinite().all():
            mean = blocks[0].sum(0, dtype=torch.float64) / self.reduction.divisor
            stats.squared_error += float((delivered - mean).square().sum())
            stats.squared_mean += float(mean.square().sum())

    def _as_reference(self, block: Tensor) -> Tensor:
        """Return the mean as one process would compute it, by adding in the reference's order."""
        groups = block.split(list(self.reduction.groups)) if len(block) > 1 else [block]
        total = _added_in_turn([_added_in_turn(group.unbind()) for group in groups])
        return total.div_(self.reduction.divisor).to(self.reduction.dtype)

    def _measure(self, blocks: list[Tensor], delivered: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each process's contribution, the sum of the terms' magnitudes, and the delivered error."""
        parts = blocks[0].to(torch.float64, copy=True)
        magnitude = parts.abs().sum(0)
        for block in blocks[1:]:
            parts += block
            magnitude += block.abs().sum(0, dtype=torch.float64)
        return parts, magnitude, delivered - parts.sum(0) / self.reduction.divisor

    def _count_wrong(self, blocks: list[Tensor], delivered: Tensor, magnitude: Tensor, error: Tensor) -> int:
        bound = self.reduction.bound
        if self.reduction.exact:
            right = self._as_reference(blocks[0]) == delivered
        else:
            right = error.abs() <= self._allowed(bound, magnitude)
        # Written so that a NaN delivered for finite gradients is wrong.
        return int((~right & (magnitude < bound.largest)).sum())

    def _allowed(self, bound: Bound, magnitude: Tensor) -> Tensor:
        return magnitude * (bound.relative / self.reduction.divisor) + bound.absolute


def shortened(rows: Tensor) -> Tensor:
    """Return rows of a few numbers that have the same inner products, which is all that a fit needs."""
    return torch.linalg.qr(rows.T, mode="r").R.T  # type: ignore[no-any-return]


def _added_in_turn(rows: Sequence[Tensor]) -> Tensor:
    total = rows[0].clone()
    for row in rows[1:]:
        total += row
    return total


def _are_equal(left: Tensor, right: Tensor) -> bool:
    """Compare exactly, except that an overflow which both have is no difference."""
    return torch.equal(left, right) or torch.allclose(left, right, rtol=0, atol=0, equal_nan=True)
