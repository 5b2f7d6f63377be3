"""A model's trainable tensors, with the time that each pass spends up to each."""

from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec

_EVEN_LAYERS = 8


@dataclass(frozen=True)
class Layer:
    """One parameter tensor, and the seconds since the one before it in each pass."""

    name: str
    shape: tuple[int, ...]
    forward: float = 0
    backward: float = 0
    turn: int = 0  # its place in the backward pass


@dataclass(frozen=True)
class Timeline:
    samples: int  # in the micro-batch that it was recorded for
    layers: tuple[Layer, ...]
    buffer_bytes: int = 0

    @property
    def seconds(self) -> float:
        return sum(layer.forward + layer.backward for layer in self.layers)

    @classmethod
    def even(cls, elements: int, samples: int) -> Self:
        """A second's work on equal layers, of which the backward pass takes two thirds."""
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
        scale = self.samples / samples_per_second / self.seconds
        layers = (replace(x, forward=x.forward * scale, backward=x.backward * scale) for x in self.layers)
        return replace(self, layers=tuple(layers))

    def taking(self, forward: float, backward: float) -> "Timeline":
        """With these totals, each shared out as the backward pass is."""
        total = sum(layer.backward for layer in self.layers)
        shares = (layer.backward / total if total else 1 / len(self.layers) for layer in self.layers)
        layers = zip(self.layers, shares, strict=True)
        return replace(
            self, layers=tuple(replace(x, forward=s * forward, backward=s * backward) for x, s in layers)
        )
