"""The delivered gradient against the float64 mean of the ranks' own, element by element.

The ranks' gradients travel in small blocks on the verifier's own connections, so a worker's memory does
not grow with the world. Each rank verifies a share of the elements, and fingerprints show that all
ranks received the same. Only when something is wrong does every rank look at everything.
"""

import bisect
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from bench.system.collectives import all_gather, all_gather_object, all_to_all
from bench.verify.bounds import Bound, Reduction, compressed_bound

_BLOCK_ELEMENTS = 1 << 18


class Flat:
    """Tensors read as one long vector, with zeros for a None. Of shards, `spans` has the elements."""

    def __init__(
        self,
        tensors: Sequence[Tensor | None],
        sizes: Sequence[int],
        dtype: torch.dtype,
        spans: Sequence[range] = (),
    ) -> None:
        self._dtype = dtype
        self.edges = [0, *itertools.accumulate(sizes)]
        spans = spans or [range(size) for size in sizes]
        self.held = [range(edge + s.start, edge + s.stop) for edge, s in zip(self.edges, spans, strict=False)]
        # One at a time, since they may come from the disk.
        self._flat = lru_cache(maxsize=1)(
            lambda n: None if (t := tensors[n]) is None else t.detach().reshape(-1)
        )

    def read(self, start: int, length: int) -> Tensor:
        piece = torch.zeros(length, dtype=self._dtype)
        for index in range(bisect.bisect(self.edges, start) - 1, len(self.held)):
            if self.edges[index] >= start + length:
                break
            held = self.held[index]
            begin, end = max(start, held.start), min(start + length, held.stop)
            if begin < end and (tensor := self._flat(index)) is not None:
                piece[begin - start : end - start] = tensor[begin - held.start : end - held.start]
        return piece


@dataclass
class ErrorStats:
    bit_equal: bool = True
    wrong: int = 0
    worst_share: float = 0.0
    squared_error: float = 0.0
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
    """One delivered tensor on one rank."""

    wrong: int
    nonzero: int
    # Inner products of each process's contribution and, last, of the error.
    gram: NDArray[np.float64]
    squared_bound: float
    # The finest of the coarser formats whose rounding would explain every element.
    explained_by: torch.dtype | None


@dataclass(frozen=True)
class Exchange:
    """`terms` sum to what this process put in: its gradient, then any residual taken in or kept back."""

    terms: Sequence[Flat]
    delivered: Flat
    reduction: Reduction

    def verify(self) -> ErrorStats:
        """Collective. Returns the tally over all elements, each as one of the ranks received it."""
        world, rank, total = dist.get_world_size(), dist.get_rank(), self.delivered.edges[-1]
        share = -(-min(_BLOCK_ELEMENTS, total) // world)
        stats = ErrorStats()
        for start in range(0, total, share * world):
            blocks = [all_to_all(term.read(start, share * world).view(world, share)) for term in self.terms]
            if (holders := self.reduction.sharding.gradient_ranks) > 1:
                shards = all_to_all(self.delivered.read(start, share * world).view(world, share))
                self._add(stats, blocks, shards[:holders].sum(0))
            else:
                self._add(stats, blocks, self.delivered.read(start + rank * share, share))
        return sum(all_gather_object(stats, ErrorStats), ErrorStats())

    def inspect(self) -> list[TensorErrors]:
        """Collective, and slow. What is wrong with each tensor, or shard, as this rank received it."""
        world = dist.get_world_size()
        coarser = [d for d in (torch.float32, torch.float16, torch.bfloat16) if self._is_coarser(d)]
        found = []
        for (begin, end), held in zip(
            itertools.pairwise(self.delivered.edges), self.delivered.held, strict=True
        ):
            wrong, nonzero, squared_bound, fitting = 0, 0, 0.0, coarser
            gram = torch.zeros(world + 1, world + 1, dtype=torch.float64)
            for start in range(begin, end, share := max(1, _BLOCK_ELEMENTS // world)):
                length = min(share, end - start)
                own = slice(max(0, held.start - start), max(0, held.stop - start))
                blocks = [all_gather(term.read(start, length))[:, own] for term in self.terms]
                delivered = self.delivered.read(start, length)[own]
                if self.reduction.may_overflow:  # the other elements still show what went wrong
                    judged = self._measure(blocks, delivered)[1] < self.reduction.bound.largest
                    blocks, delivered = [block[:, judged] for block in blocks], delivered[judged]
                parts, magnitude, error = self._measure(blocks, delivered)
                wrong += int(self._wrong(blocks, delivered, magnitude, error).sum())
                nonzero += int(magnitude.count_nonzero())
                squared_bound += float(self._allowed(self.reduction.bound, magnitude).square().sum())
                rows = torch.cat([parts, error[None]])
                gram += rows @ rows.T
                bounds = {dtype: compressed_bound(dtype, self.reduction.ranks) for dtype in fitting}
                fitting = [d for d in fitting if (error.abs() <= self._allowed(bounds[d], magnitude)).all()]
            found.append(TensorErrors(wrong, nonzero, gram.numpy(), squared_bound, next(iter(fitting), None)))
        return found

    def _add(self, stats: ErrorStats, blocks: list[Tensor], delivered: Tensor) -> None:
        bit_equal = not self.reduction.is_lossy and _are_equal(self._as_reference(blocks[0]), delivered)
        if bit_equal and (self.reduction.exact or len(blocks[0]) == 1):
            return
        stats.bit_equal &= bit_equal
        _, magnitude, error = self._measure(blocks, delivered)
        stats.wrong += int(self._wrong(blocks, delivered, magnitude, error).sum())
        shares = error.abs_().div_(self._allowed(self.reduction.bound, magnitude))
        stats.worst_share = max(stats.worst_share, float(shares.nan_to_num_(0, 0).max()))
        if self.reduction.is_lossy and delivered.isfinite().all():
            mean = blocks[0].sum(0, dtype=torch.float64) / self.reduction.divisor
            stats.squared_error += float((delivered - mean).square().sum())
            stats.squared_mean += float(mean.square().sum())

    def _as_reference(self, block: Tensor) -> Tensor:
        total = block[0].clone()
        for row in block[1:]:
            total += row
        return total.div_(self.reduction.divisor).to(self.reduction.dtype)

    def _measure(self, blocks: list[Tensor], delivered: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Each process's contribution, the sum of the terms' magnitudes, and the delivered error."""
        parts = blocks[0].to(torch.float64, copy=True)
        magnitude = parts.abs().sum(0)
        for block in blocks[1:]:
            parts += block
            magnitude += block.abs().sum(0, dtype=torch.float64)
        return parts, magnitude, delivered - parts.sum(0) / self.reduction.divisor

    def _wrong(self, blocks: list[Tensor], delivered: Tensor, magnitude: Tensor, error: Tensor) -> Tensor:
        bound = self.reduction.bound
        if self.reduction.exact:
            right = self._as_reference(blocks[0]) == delivered
        else:
            right = error.abs() <= self._allowed(bound, magnitude)
        # Written so that a NaN delivered for finite gradients is wrong.
        return ~right & (magnitude < bound.largest)

    def _allowed(self, bound: Bound, magnitude: Tensor) -> Tensor:
        return magnitude * (bound.relative / self.reduction.divisor) + bound.absolute

    def _is_coarser(self, dtype: torch.dtype) -> bool:
        declared = self.reduction.compressed_to or self.reduction.dtype
        return torch.finfo(dtype).eps > torch.finfo(declared).eps


def _are_equal(left: Tensor, right: Tensor) -> bool:
    """An overflow that both have is no difference."""
    return torch.equal(left, right) or torch.allclose(left, right, rtol=0, atol=0, equal_nan=True)
