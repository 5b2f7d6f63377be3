"""A rank's own gradient, added up over the backward passes of a step, beside what reaches the optimizer.

No rank could keep the whole gradient of a sharded model. A sharded tensor is therefore stood in for by its
sketch, which is exchanged, scaled and judged like any other tensor.
"""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from bench.probe.hooks import Unwatchable
from bench.probe.private.tensors import local_part
from bench.probe.shards import Shard
from bench.system.tensors import by_name, fingerprint
from bench.verify.elementwise import Flat, Gradients
from bench.verify.sketch import precise_sketch, sketch_magnitudes


class StepGradients:
    """Adds up what the backward passes give each tensor, until the script zeroes the gradient."""

    def __init__(self, named: Mapping[str, Shard]) -> None:
        self.sums: dict[str, Tensor] = {}  # on the CPU
        self.magnitudes: dict[str, Tensor] = {}  # of their terms
        # Those that were there before the first pass, and whether just as the last update left them.
        self.left_over: dict[str, bool] = {}
        self.sizes = {name: math.prod(shard.weights.shape) for name, shard in named.items()}
        # The tensors that are sketched, and how many elements each has.
        self.sharded = {name: self.sizes[name] for name, shard in named.items() if shard.is_sharded}
        # Under FSDP's first version, many names share one flat parameter.
        first = {id(shard.held): name for name, shard in reversed(list(named.items()))}
        self._held = {name: shard.held for name, shard in named.items() if first[id(shard.held)] == name}
        self._at_start = by_name(self._nonzero())
        self._had_shards = False

    def before_pass(self, is_first: bool) -> None:
        """Forget what has been zeroed, perhaps after a step that a scaler skipped."""
        present = self._nonzero()
        zeroed = [name for name in self.sizes if name not in present and name not in self.sharded]
        # One shard tells nothing: it may be empty, and FSDP fills none while it accumulates without syncing.
        if self._had_shards and not self._has_shards():
            zeroed += self.sharded
        for name in zeroed:
            for seen in (self.sums, self.magnitudes, self.left_over):
                seen.pop(name, None)
        if is_first:
            self.left_over |= {n: fingerprint(g) == self._at_start.get(n) for n, g in present.items()}

    def after_pass(self) -> None:
        self._had_shards = self._has_shards()

    def add(self, name: str, gradient: Tensor) -> None:
        """Add one pass's gradient of a whole tensor, before any exchange."""
        gradient = gradient.detach().to_dense()
        if name in self.sharded:
            local = torch.from_numpy(precise_sketch(gradient))
            magnitude = sketch_magnitudes(gradient)
        else:
            local = gradient.to("cpu", torch.promote_types(gradient.dtype, torch.float32))
            magnitude = local.abs()
        self.sums[name] = local + self.sums.get(name, 0)
        self.magnitudes[name] = magnitude + self.magnitudes.get(name, 0)

    def deliver(self, named: Mapping[str, Shard], mixed_precision: set[torch.dtype]) -> None:
        """Take the parameters as the optimizer gets them, and the types that FSDP is told to use."""
        self.delivered = {name: _delivered(name, shard) for name, shard in named.items()}
        self.sizes |= {n: len(g) for n, g in self.delivered.items() if n in self.sharded and g is not None}
        self.dtypes = {shard.weights.values.dtype for shard in named.values()}
        self.mixed_precision = mixed_precision

    def flat(self, tensors: Gradients, names: Collection[str], dtype: torch.dtype = torch.float64) -> Flat:
        """Return some tensors as one vector, in which a sharded one has the size of its sketch."""
        return Flat([tensors.get(name) for name in names], [self.sizes[name] for name in names], dtype)

    def _nonzero(self) -> dict[str, Tensor]:
        """Return what the optimizer would get now, where that is not zero."""
        gradients = ((name, _dense(p.grad)) for name, p in self._held.items() if p.grad is not None)
        return {name: gradient for name, gradient in gradients if gradient.any()}

    def _has_shards(self) -> bool:
        """Return whether the sharded tensors hold a gradient, as far as this rank can tell."""
        held = (parameter for name, parameter in self._held.items() if name in self.sharded)
        gradients = [_dense(parameter.grad) for parameter in held if parameter.grad is not None]
        filled = [gradient for gradient in gradients if gradient.numel()]
        return any(gradient.any() for gradient in filled) if filled else bool(gradients)


def _dense(gradient: Tensor) -> Tensor:
    return local_part(gradient).detach().to_dense()


def _delivered(name: str, shard: Shard) -> Tensor | None:
    """Return the gradient that the optimizer gets, or of a sharded tensor the sketch of this rank's shard."""
    if not shard.is_sharded:
        return None if shard.gradient is None else shard.gradient.detach().to_dense()
    if shard.gradient is not None and shard.gradient.numel() != shard.weights.values.numel():
        raise Unwatchable(f"the gradient of {name} is not sharded when the optimizer steps, as in no_sync.")
    values = torch.empty(0) if shard.gradient is None else shard.gradient
    start = 0 if shard.gradient is None else shard.weights.start
    return torch.from_numpy(precise_sketch(values, start, math.prod(shard.weights.shape)))
