"""A rank's own gradient, added up over the backward passes of a step, beside what reaches the optimizer.

No rank could keep the whole gradient of a sharded model. A sharded tensor is therefore stood in for by its
sketch, which is exchanged, scaled and judged like any other tensor.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.system.tensors.fingerprints import fingerprint
from bench.verify.twin.shards import Piece, Shard
from bench.verify.twin.sketch import sketch
from bench.verify.watch.rendezvous import Unwatchable

_BLOCK_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Gradients:
    sizes: dict[str, int]
    sums: dict[str, Tensor]  # this rank's own, on the CPU
    magnitudes: dict[str, Tensor]  # of their terms
    delivered: dict[str, Tensor | None]
    sharded: dict[str, int]  # the tensors that are sketched, and how many elements each has
    dtypes: set[torch.dtype]  # the weights'
    mixed_precision: set[torch.dtype]


class LocalGradients:
    def __init__(self, named: Mapping[str, Shard]) -> None:
        self.sums: dict[str, Tensor] = {}
        self.magnitudes: dict[str, Tensor] = {}
        # Those that were there before the first pass, and whether just as the last update left them.
        self.left_over: dict[str, bool] = {}
        self._whole = {name for name, shard in named.items() if not shard.is_sharded}
        self._sketched = [name for name, shard in named.items() if shard.is_sharded]
        # Under FSDP's first version, many names share one flat parameter.
        first = {id(shard.held): name for name, shard in reversed(list(named.items()))}
        self._held = {name: shard.held for name, shard in named.items() if first[id(shard.held)] == name}
        self._at_start = {name: fingerprint(gradient) for name, gradient in self._present().items()}
        self._had_shards = False

    def before_pass(self, is_first: bool) -> None:
        """Forget what has been zeroed, perhaps after a step that a scaler skipped."""
        present = self._present()
        zeroed = [name for name in self._whole if name not in present]
        # One shard tells nothing: it may be empty, and FSDP fills none while it accumulates without syncing.
        if self._had_shards and not self._has_shards():
            zeroed += self._sketched
        for name in zeroed:
            for seen in (self.sums, self.magnitudes, self.left_over):
                seen.pop(name, None)
        if is_first:
            self.left_over |= {n: fingerprint(g) == self._at_start.get(n) for n, g in present.items()}

    def after_pass(self) -> None:
        self._had_shards = self._has_shards()

    def add(self, name: str, gradient: Tensor) -> None:
        gradient = gradient.detach().to_dense()
        if name not in self._whole:
            local = _sketch(Piece(tuple(gradient.shape), 0, gradient))
            magnitude = _column_norms(gradient, len(local))
        else:
            local = gradient.to("cpu", torch.promote_types(gradient.dtype, torch.float32))
            magnitude = local.abs()
        self.sums[name] = local + self.sums.get(name, 0)
        self.magnitudes[name] = magnitude + self.magnitudes.get(name, 0)

    def beside(self, named: Mapping[str, Shard], mixed_precision: set[torch.dtype]) -> Gradients:
        """`named` are the parameters as the optimizer gets them. Of a shard, the sketch is this rank's."""
        delivered = {name: _delivered(name, shard) for name, shard in named.items()}
        sizes = {name: math.prod(shard.weights.shape) for name, shard in named.items()}
        return Gradients(
            sizes
            | {name: len(g) for name, g in delivered.items() if name not in self._whole and g is not None},
            self.sums,
            self.magnitudes,
            delivered,
            {name: sizes[name] for name in self._sketched},
            {shard.weights.values.dtype for shard in named.values()},
            mixed_precision,
        )

    def _present(self) -> dict[str, Tensor]:
        """What the optimizer would get now, where that is not zero."""
        return {name: gradient for name, gradient in _local_gradients(self._held) if gradient.any()}

    def _has_shards(self) -> bool:
        gradients = [
            gradient
            for _, gradient in _local_gradients({n: p for n, p in self._held.items() if n not in self._whole})
        ]
        filled = [gradient for gradient in gradients if gradient.numel()]
        return any(gradient.any() for gradient in filled) if filled else bool(gradients)


def _local_gradients(held: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    for name, parameter in held.items():
        if parameter.grad is not None:
            yield name, getattr(parameter.grad, "_local_tensor", parameter.grad).detach().to_dense()


def _delivered(name: str, shard: Shard) -> Tensor | None:
    if not shard.is_sharded:
        return None if shard.gradient is None else shard.gradient.detach().to_dense()
    if shard.gradient is not None and shard.gradient.numel() != shard.weights.values.numel():
        raise Unwatchable(f"the gradient of {name} is not sharded when the optimizer steps, as in no_sync.")
    return _sketch(shard.gradient_piece or Piece(shard.weights.shape, 0, torch.empty(0)))


def _sketch(piece: Piece) -> Tensor:
    """In float64, so that it adds no rounding to the exchange's."""
    blocks = enumerate(piece.values.detach().reshape(-1).split(_BLOCK_ELEMENTS))
    total = math.prod(piece.shape)
    parts = [sketch(block.double(), piece.start + n * _BLOCK_ELEMENTS, total) for n, block in blocks]
    return torch.stack(list(map(torch.from_numpy, parts))).sum(0)


def _column_norms(gradient: Tensor, width: int) -> Tensor:
    """Under a sketch's random signs, the elements' rounding errors add up as squares."""
    squares = torch.zeros(width, dtype=torch.float64, device="cpu")
    for block in gradient.reshape(-1).split(_BLOCK_ELEMENTS // width * width) if width else ():
        rows = torch.nn.functional.pad(block.double(), (0, -len(block) % width)).view(-1, width)
        squares += rows.square().sum(0).cpu()
    return squares.sqrt()
