"""The gradients' statistics, gathered once for AdaScale, LENA and the noise scale alike.

All three compare the squared norm of a micro-batch's gradient with that of the step's mean gradient. The more
the first exceeds the second, the noisier the gradients are, and the more a larger batch is worth.
"""

import math
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from bench.harness.callback import Callback
from bench.harness.workloads.plan import MicroBatch, Step
from bench.parallel.engine import Engine
from bench.system.collectives import all_reduce
from bench.system.tensors.updates import Norms, inner, squared_norm

# What is left of an estimate after one more micro-batch.
_SMOOTHING = 0.995
# Beyond any batch: where the true gradient cannot be told from zero.
LARGEST_NOISE_SCALE = 1e9


class GradientStatistics(Callback):
    """What the loop asks of a run's statistics. This base class is for runs that need none."""

    @property
    def noise_scale(self) -> float | None:
        return None

    def measure(self, step: Step) -> Norms | None:
        """Return the step's norms, on which its rate may depend. All ranks call it after the exchange."""
        return None


@dataclass
class NoiseScale:
    """One sample's variance over the true gradient's squared norm, each smoothed first."""

    variance: float = 0
    signal: float = 0

    def add(self, variance: float, signal: float, micro_batches: int) -> None:
        if math.isfinite(variance) and math.isfinite(signal):
            new = 1 - _SMOOTHING**micro_batches
            self.variance += new * (variance - self.variance)
            self.signal += new * (signal - self.signal)

    @property
    def value(self) -> float | None:
        if not (self.variance or self.signal):
            return None
        variance = max(0.0, self.variance)
        return variance / max(self.signal, variance / LARGEST_NOISE_SCALE) if variance else 0.0


class Statistics(GradientStatistics):
    """Hooks take each micro-batch's norms as its gradients appear, and one small all-reduce shares them."""

    checkpoint_key = "statistics"

    def __init__(self, pairs: bool, gradient_ranks: int = 1) -> None:
        """With `pairs`, steps of one micro-batch are compared two by two, at the cost of a copy.

        The first `gradient_ranks` ranks hold the mean gradient between them.
        """
        self._gradient_ranks = gradient_ranks
        self.noise = NoiseScale()
        self._pairs = pairs
        self._batch: MicroBatch | None = None  # whose pass is under way
        self._squares: list[tuple[MicroBatch, int, Tensor]] = []  # with the parameter's index
        self._is_lone = False  # the step has one micro-batch, and so belongs to a pair
        self._earlier: tuple[float, int] | None = None  # the first of a pair: its squared norm and samples
        self._kept: dict[int, Tensor] = {}  # its gradients, in memory that is used again for each pair
        self._kept_weight = 1.0
        self._in_pair: set[int] = set()  # those of `_kept` that it really gave
        self._overlaps: list[Tensor] = []  # their inner products with the second's

    def setup(self, engine: Engine) -> None:
        self._engine = engine
        for index, name in enumerate(engine.spans.gradients):
            engine.register_gradient_hook(name, partial(self.see_gradient, index))

    @property
    def noise_scale(self) -> float | None:
        return self.noise.value

    def before_step(self, step: Step) -> bool:
        self._is_lone = self._pairs and len(step.batches) == 1
        if not self._is_lone:
            self._earlier = None
        if not self._earlier:
            self._in_pair.clear()
        return False

    def before_forward(self, batch: MicroBatch) -> None:
        self._batch = batch if batch.weight else None

    def see_gradient(self, index: int, gradient: Tensor) -> None:
        """Take the norm of one parameter's gradient, in the backward pass and before any exchange."""
        if self._batch is None:
            return
        self._squares.append((self._batch, index, squared_norm(gradient)))
        if self._is_lone and not self._earlier:
            self._kept[index] = self._kept[index].copy_(gradient) if index in self._kept else gradient.clone()
            self._in_pair.add(index)
        elif self._is_lone and index in self._in_pair:
            self._overlaps.append(inner(gradient, self._kept[index]))

    def measure(self, step: Step) -> Norms:
        """Share the norms in one table, so that every rank gets the same bits however the step was dealt."""
        count = len(step.batches)
        gradients = self._engine.local_gradients().values()
        # A row for each micro-batch, one for the mean, and one for the overlap with the step before.
        table = torch.zeros(count + 2, len(gradients), dtype=torch.float64)
        cells = [(batch.position, index, batch.weight**2, square) for batch, index, square in self._squares]
        if dist.get_rank() < self._gradient_ranks and count > 1:
            cells += [(count, n, 1.0, squared_norm(g)) for n, g in enumerate(gradients) if g is not None]
        if self._overlaps:
            weights = self._kept_weight * step.batches[0].weight
            cells.append((count + 1, 0, weights, torch.stack(self._overlaps).sum()))
        if cells:
            rows, columns, scales, values = zip(*cells, strict=True)
            table[rows, columns] = torch.stack(values).cpu() / torch.tensor(scales, dtype=torch.float64)
        self._squares, self._overlaps, self._batch = [], [], None
        all_reduce(table)  # it only ever adds zeros, but for the shards of the mean
        each = table[:count].numpy()
        mean, overlap = table[count:].numpy()
        norms = Norms(each.mean(axis=0), mean if count > 1 else each[0])
        self._estimate(step, float(norms.of_each.sum()), float(norms.of_mean.sum()), float(overlap[0]))
        return norms

    def state_dict(self) -> dict[str, float]:
        return vars(self.noise)

    def load_state_dict(self, state: dict[str, float]) -> None:
        self.noise = NoiseScale(**state)

    def _estimate(self, step: Step, of_each: float, of_mean: float, overlap: float) -> None:
        """Solve for both unknowns: a gradient over n samples has the squared norm signal + variance / n."""
        count = len(step.batches)
        if count > 1:
            share = sum(1 / len(batch.indices) for batch in step.batches) / count
            variance = (of_each - of_mean) / (share - 1 / step.samples)
            self.noise.add(variance, of_mean - variance / step.samples, count)
        elif self._earlier:
            earlier, samples = self._earlier
            self._earlier = None
            self.noise.add((earlier + of_each - 2 * overlap) / (1 / samples + 1 / step.samples), overlap, 2)
        elif self._pairs:
            self._earlier = (of_each, step.samples)
            self._kept_weight = step.batches[0].weight
