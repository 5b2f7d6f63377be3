"""Joins what the ranks saw of their shards, so that the rules for whole tensors apply."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from bench.records import Cause
from bench.verify.bounds import Reduction
from bench.verify.diagnosis import Mismatch
from bench.verify.elementwise import Flat
from bench.verify.evidence import Evidence, Hashes
from bench.verify.observations import Violation
from bench.verify.twin.rules.remedies import CLIP_SHARDS
from bench.verify.watch.gradients import Gradients
from bench.verify.watch.rendezvous import Rendezvous, Unwatchable

_MOST_GATHERED = 1 << 22


def with_whole_hashes(ranks: Sequence[Evidence]) -> list[Evidence]:
    """Two ranks then differ in a tensor only if one of them differs from a rank with the same shard."""

    def joined(hashes: list[Hashes]) -> list[Hashes]:
        wholes = [dict(of_rank) for of_rank in hashes]
        for name in ranks[0].spans:
            firsts = {span: hashes[rank].get(name, 0) for span, rank in _first_holders(ranks, name).items()}
            total = sum(firsts.values())
            for evidence, of_rank in zip(ranks, wholes, strict=True):
                if whole := total - firsts[evidence.spans[name]] + of_rank.get(name, 0):
                    of_rank[name] = whole
        return wholes

    weights, gradients = joined([e.weights for e in ranks]), joined([e.gradients for e in ranks])
    return [replace(e, weights=w, gradients=g) for e, w, g in zip(ranks, weights, gradients, strict=True)]


def _first_holders(ranks: Sequence[Evidence], tensor: str) -> dict[tuple[int, int], int]:
    return {evidence.spans[tensor]: rank for rank, evidence in reversed(list(enumerate(ranks)))}


class ShardedGradients:
    """Its methods are collective."""

    def __init__(self, gradients: Gradients, ranks: Sequence[Evidence], rendezvous: Rendezvous) -> None:
        self._gradients, self._rendezvous = gradients, rendezvous
        self._sizes = [gradients.sizes[name] for name in gradients.sharded]
        mine = {}
        for name, elements in gradients.sharded.items():
            holders = _first_holders(ranks, name)
            if sum(length for _, length in holders) != elements:
                raise Unwatchable(f"the shards of {name} do not make up one tensor, as in subgroups.")
            if dist.get_rank() in holders.values():
                mine[name] = gradients.delivered[name]
        self._mine = self._flat(mine)

    def whole(self) -> Gradients:
        """The sketches of shards add up to that of their tensor."""
        sketches = self._rendezvous.all_reduce(self._mine.clone()).split(self._sizes)
        whole = dict(zip(self._gradients.sharded, sketches, strict=True))
        return replace(self._gradients, delivered=self._gradients.delivered | whole)

    def clipped_apart(self, where: Mismatch, reduction: Reduction, by_scaler: float) -> Violation | None:
        """Whether each rank has the mean's shards, but has shrunk them all by a factor of its own."""
        own = torch.stack([self._flat(self._gradients.sums), self._flat(self._gradients.magnitudes)])
        stride = 1 + len(self._mine) * reduction.divisor // _MOST_GATHERED
        mean, magnitude = self._rendezvous.all_reduce(own)[:, ::stride].numpy() / reduction.divisor
        shards = self._rendezvous.all_gather("shards", self._mine[::stride].tolist(), list[float])
        allowed = magnitude * reduction.bound.relative + reduction.bound.absolute
        holders = np.flatnonzero(np.any(shards, axis=1))
        parts, target = (np.array(shards)[holders] * by_scaler / allowed).T, mean / allowed
        if len(holders) < 2 or np.count_nonzero(mean) < len(holders) + 3 or not np.isfinite(parts).all():
            return None
        inverses = np.linalg.lstsq(parts, target, rcond=None)[0]
        if np.abs(parts @ inverses - target).max() > 2 or inverses.min() < 0.99:
            return None
        most, least = int(inverses.argmax()), int(inverses.argmin())
        factor, other = float(1 / inverses[most]), float(1 / inverses[least])
        if factor > other * 0.999:
            return None
        return where.violation(
            Cause.LOCAL_GRADIENT,
            f"rank {holders[most]}'s shards of the gradient are {factor:.3f} times the mean, and rank "
            f"{holders[least]}'s {other:.3f} times.",
            CLIP_SHARDS,
            int(holders[most]),
            factor=factor,
        )

    def _flat(self, tensors: Mapping[str, Tensor | None]) -> Tensor:
        sketches = [tensors.get(name) for name in self._gradients.sharded]
        return Flat(sketches, self._sizes, torch.float64).read(0, sum(self._sizes))
