"""The profile that a prediction starts from: a recorded run's, or a model's at a stated speed."""

import json
import math
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from bench import records
from bench.config.schema import SHARDED
from bench.errors import BadInput
from bench.records.sparse_rows import SparseRows
from bench.records.timeline import Layer, Timeline

# Made by `python -m bench.studies layers`, so that the usual models need no torch.
KNOWN_MODELS = Path(__file__).parent / "layers.json"
OPTIMIZER_COPIES = {"sgd": 0, "momentum": 1, "adamw": 2}  # each one's state, over the weights that train


class TimedGradient(NamedTuple):
    """A tensor's gradient. The backends' `Cuts` can put it into buckets, as they would a tensor."""

    ready: float  # the seconds into the backward pass
    nbytes: int
    needed: float  # the seconds into the next forward pass
    dtype: None = None  # the same for all


@dataclass(frozen=True)
class Profile:
    """One rank's work: its passes layer by layer, its update, and its memory."""

    timeline: Timeline
    element_bytes: float = 4  # the mean over the dense gradient's elements
    update_seconds: float = 0
    frozen_bytes: int = 0
    optimizer_copies: float = OPTIMIZER_COPIES["adamw"]
    is_of_a_node: bool = False  # it was timed beside the node's other ranks, with their exchange

    @cached_property
    def forward(self) -> float:
        return sum(layer.forward for layer in self.timeline.layers)

    @cached_property
    def _timed(self) -> dict[Layer, TimedGradient]:
        """Return when each layer's gradient is due. A forward pass is the backward pass in reverse."""
        found, ready, needed = {}, 0.0, self.forward
        for layer in sorted(self.timeline.layers, key=lambda layer: layer.turn):
            ready += layer.backward
            needed -= layer.forward
            found[layer] = TimedGradient(ready, round(math.prod(layer.shape) * self.element_bytes), needed)
        return found

    @cached_property
    def gradients(self) -> list[TimedGradient]:
        """Return the dense ones, in the order of the parameters."""
        return [self._timed[layer] for layer in self.timeline.layers if not layer.sparse]

    @cached_property
    def sparse(self) -> dict[str, SparseRows]:
        """Return the rows of the sparse gradients, by the parameter's name."""
        return {layer.name: layer.sparse for layer in self.timeline.layers if layer.sparse}

    @cached_property
    def backward(self) -> float:
        return max(gradient.ready for gradient in self._timed.values())

    @cached_property
    def gradient_bytes(self) -> int:
        """Return the bytes of the dense gradients."""
        return sum(gradient.nbytes for gradient in self.gradients)

    def sparse_bytes(self, accumulate: int = 1) -> list[float]:
        """Return the bytes of each sparse gradient that one rank has in a step, with their indices."""
        return [rows.nbytes(accumulate * self.timeline.samples) for rows in self.sparse.values()]

    @property
    def trainable_bytes(self) -> int:
        return self.gradient_bytes + sum(rows.total * rows.value_bytes for rows in self.sparse.values())

    @property
    def parameter_bytes(self) -> int:
        return self.trainable_bytes + self.frozen_bytes

    def compute_seconds(self, accumulate: int = 1) -> float:
        return accumulate * (self.forward + self.backward) + self.update_seconds

    def at(self, samples_per_second: float, accumulate: int) -> Self:
        """Return the work on hardware that takes whole steps at this speed, faster in all parts alike."""
        timeline = self.timeline
        faster = samples_per_second * self.compute_seconds(accumulate) / (accumulate * timeline.samples)
        timeline = timeline.at(faster * timeline.samples / timeline.seconds)
        return replace(self, timeline=timeline, update_seconds=self.update_seconds / faster)

    def with_loading(self, seconds: float) -> Self:
        """Return the work with so much more time at the start of each forward pass."""
        first = max(self.timeline.layers, key=lambda layer: layer.turn)
        layers = (replace(x, forward=x.forward + seconds) if x is first else x for x in self.timeline.layers)
        return replace(self, timeline=replace(self.timeline, layers=tuple(layers)))

    def with_batch(self, samples: int) -> Self:
        """Return the work at another batch size. The passes grow with it, and the update does not."""
        speed = self.timeline.samples / self.timeline.seconds
        return replace(self, timeline=replace(self.timeline, samples=samples).at(speed))


def known_profile(model: str, megabytes: float | None = None) -> Profile | None:
    """Return a packaged model's profile, or None. Its times mean nothing until `at` gives it a speed."""
    if model == "payload":
        return Profile(Timeline.even(max(1, round(1e6 * (megabytes or 16) / 4)), 1))
    known = json.loads(KNOWN_MODELS.read_bytes()).get(model)
    if not known:
        return None
    layers = (
        Layer(str(number), tuple(shape), flops, 2 * flops, turn)
        for number, (flops, turn, *shape) in enumerate(known["layers"])
    )
    return Profile(Timeline(1, tuple(layers), known["buffer_bytes"]))


def recorded_profile(folder: Path, record: records.Record) -> Profile:
    try:
        timeline = Timeline.from_json(json.loads((folder / records.TIMELINE).read_bytes()))
        update = record.phases["optimizer"]["p50"]
        figures = [x for layer in timeline.layers for x in (layer.forward, layer.backward, *layer.shape)]
        if not all(0 <= x < math.inf for x in figures) or min(timeline.seconds, timeline.samples) <= 0:
            raise ValueError("its figures are not those of a pass")
    except records.READ_ERRORS as error:
        raise BadInput(
            f"{folder} has no whole {records.TIMELINE}. Record a run that ends, with a fixed batch and timed "
            "steps, such as: python -m bench backend=serial nodes=1 steps=20"
        ) from error
    profile = Profile(timeline, 8 if record.config["dtype"] == "float64" else 4, update)
    held = record.memory_needed
    is_sharded = (
        record.loop.strategy.lower() if record.loop else record.config["backend"]["name"]
    ) in SHARDED
    if not (held and (held.gradients or profile.sparse)) or is_sharded:
        return profile
    if record.loop and not profile.sparse:  # no key says in which type a script trains
        elements = sum(math.prod(layer.shape) for layer in timeline.layers)
        profile = replace(profile, element_bytes=held.gradients / elements)
    trainable = profile.trainable_bytes if profile.sparse else held.gradients
    frozen = max(0, held.parameters - trainable)
    return replace(profile, frozen_bytes=frozen, optimizer_copies=held.optimizer / trainable)
