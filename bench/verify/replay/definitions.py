"""What top-k and local SGD are defined to do, stated again in plain code that shares nothing with them.

Top-k conserves the gradient plus the residual, which `exchange` checks as it does for PowerSGD. What is left
to check here is which elements a rank sends.
"""

from collections.abc import Iterator, Mapping

import torch
import torch.distributed as dist
from torch import Tensor

from bench.parallel.engine import OuterUpdate, Stateful
from bench.records import Cause
from bench.system.collectives import all_gather_object, gather
from bench.verify.bounds import unit_roundoff
from bench.verify.ledger import Stage, Violation

# The outer update has a subtraction, a sum over the ranks, a division, and five operations more.
_ROUNDINGS_BESIDE_THE_SUM = 8


def why_not_largest(total: Tensor, kept: Tensor, share: float) -> str | None:
    """Return why `kept` is not what top-k leaves of `total`, if it is not. Ties may fall either way."""
    if not bool(total.isfinite().all()):
        return None
    if not bool(((kept == total) | (kept == 0)).all()):
        return "kept back something other than whole elements of its gradient plus its residual"
    count = max(1, round(share * len(total)))
    smallest = total.abs().sort().values[: len(total) - count]
    if kept.abs().sort().values.equal(torch.cat([smallest.new_zeros(count), smallest])):
        return None
    sent, due = int((kept != total).sum()), min(count, int(total.count_nonzero()))
    if sent != due:
        return f"sent {sent:,} elements, where backend.ratio gives {due:,}"
    return f"sent {sent:,} elements that are not the largest in magnitude"


class OuterReplay:
    """Makes local SGD's outer updates again, in float64 on rank 0, from every rank's weights.

    It keeps a start and a momentum of its own, so that a mistake in the backend's shows in the weights.
    """

    def __init__(self, outer: OuterUpdate, weights: Mapping[str, Tensor]) -> None:
        """`weights` are the trainable ones, as the run begins."""
        self._outer = outer
        self._start = _on_rank_0(weights)
        self._momentum = {name: torch.zeros_like(weight) for name, weight in self._start.items()}
        # The same momentum of the terms' magnitudes, by which it rounds.
        self._magnitude = {name: torch.zeros_like(weight) for name, weight in self._start.items()}
        self._expected: dict[str, tuple[Tensor, Tensor]] = {}  # each weight, and how far it may be off

    def is_due(self, step: int) -> bool:
        return (step + 1) % self._outer.period == 0

    def resume(self, method: Stateful, weights: Mapping[str, Tensor]) -> None:
        """Take the start and the momentum that a checkpoint has given the backend."""
        state, sizes = method.state_dict(), [weight.numel() for weight in weights.values()]

        def by_name(flat: Tensor) -> dict[str, Tensor]:
            return _on_rank_0(dict(zip(weights, flat.split(sizes), strict=True)))

        self._start = _on_rank_0(weights) if state["start"] is None else by_name(state["start"])
        self._momentum = by_name(state["momentum"])
        self._magnitude = {name: momentum.abs() for name, momentum in self._momentum.items()}

    def see(self, name: str, weight: Tensor) -> None:
        """Take a weight as this rank's own optimizer leaves it. All ranks must call it, in one order."""
        by_rank = gather(weight.detach().flatten().cpu())
        if not by_rank:
            return
        _, rate, factor = self._outer
        changes = self._start[name] - torch.stack(by_rank).double()
        change, magnitude = changes.mean(0), changes.abs().mean(0)
        self._momentum[name] = factor * self._momentum[name] + change
        self._magnitude[name] = factor * self._magnitude[name] + magnitude
        expected = self._start[name] - rate * (change + factor * self._momentum[name])
        # The momentum keeps the roundings of earlier periods, as it keeps their changes.
        moved = rate * (magnitude + factor * self._magnitude[name] / (1 - factor))
        roundings = 2 * (len(by_rank) + _ROUNDINGS_BESIDE_THE_SUM)
        allowed = unit_roundoff(weight.dtype) * (2 * expected.abs() + roundings * moved)
        self._expected[name] = expected, allowed + torch.finfo(weight.dtype).tiny

    def check(self, step: int, weights: Mapping[str, Tensor], hashes: Mapping[str, int]) -> list[Violation]:
        """Hold the weights after the backend's outer update against it. All ranks must call it."""
        by_rank = all_gather_object(dict(hashes))
        self._start = _on_rank_0(weights)
        return list(self._violations(step, by_rank))[:1] if dist.get_rank() == 0 else []

    def _violations(self, step: int, hashes: list[dict[str, int]]) -> Iterator[Violation]:
        for name, weight in self._start.items():
            apart = [rank for rank, of_rank in enumerate(hashes) if of_rank[name] != hashes[0][name]]
            if apart:
                seen = f"a period of local SGD ended, yet rank {apart[0]}'s {name} differs from rank 0's."
                remedy = "Every rank must take part in every average."
                yield Violation(Stage.UPDATE, Cause.REPLICAS_DIFFER, step, apart[0], name, seen, remedy)
            if not weight.numel():  # no optimizer updates it
                continue
            expected, allowed = self._expected[name]
            is_wrong = ~((weight - expected).abs() <= allowed) & (expected.abs() < torch.finfo().max)
            if bool(is_wrong.any()):
                error = float((weight - expected).abs().max())
                seen = f"{name} is up to {error:.2g} from what the outer update makes of the ranks' weights."
                remedy = "Look at the average, and at the outer rate and momentum."
                figures = {"error": error}
                yield Violation(Stage.UPDATE, Cause.OPTIMIZER_UPDATE, step, 0, name, seen, remedy, figures)


def _on_rank_0(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return flat copies in float64 on rank 0, and nothing on the others."""
    if dist.get_rank():
        return {}
    return {name: t.detach().flatten().to("cpu", torch.float64, copy=True) for name, t in tensors.items()}
