"""timeline.json: a model's trainable tensors, with the time that each pass spends up to each of them.

A paced run waits these times out in place of computing, and `predict` overlaps the exchange with them.
"""

from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

from bench.records.sparse_rows import SparseRows

_EVEN_LAYERS = 8


@dataclass(frozen=True)
class Layer:
    """One parameter tensor, and the seconds since the one before it in each pass."""

    name: str
    shape: tuple[int, ...]
    forward: float = 0
    backward: float = 0
    turn: int = 0  # its place in the backward pass
    sparse: SparseRows | None = None  # None if its gradient is dense


@dataclass(frozen=True)
class Timeline:
    """The forward and backward passes over one micro-batch, layer by layer."""

    samples: int  # in the micro-batch that it was recorded for
    layers: tuple[Layer, ...]
    buffer_bytes: int = 0

    @property
    def seconds(self) -> float:
        return sum(layer.forward + layer.backward for layer in self.layers)

    @classmethod
    def even(cls, elements: int, samples: int) -> Self:
        """Return a second's work on equal layers, of which the backward pass takes two thirds."""
        count = min(_EVEN_LAYERS, elements)
        sizes = (len(range(n, elements, count)) for n in range(count))
        layers = (
            Layer(f"payload{n}", (size,), 1 / 3 / count, 2 / 3 / count, count - 1 - n)
            for n, size in enumerate(sizes)
        )
        return cls(samples, tuple(layers))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Self:
        return msgspec.convert(fields, cls)

    def at(self, samples_per_second: float) -> "Timeline":
        """Return the timeline scaled to this speed."""
        scale = self.samples / samples_per_second / self.seconds
        layers = (replace(x, forward=x.forward * scale, backward=x.backward * scale) for x in self.layers)
        return replace(self, layers=tuple(layers))

    def taking(self, forward: float, backward: float) -> "Timeline":
        """Return the timeline with these seconds for its passes, each shared out as the backward pass is."""
        total = sum(layer.backward for layer in self.layers)
        shares = (layer.backward / total if total else 1 / len(self.layers) for layer in self.layers)
        pairs = zip(self.layers, shares, strict=True)
        layers = (replace(x, forward=share * forward, backward=share * backward) for x, share in pairs)
        return replace(self, layers=tuple(layers))
