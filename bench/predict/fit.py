"""A step's time as a formula in the nodes, ranks and batch, fitted on measured steps.

It has the parts of the timeline's model, with unknown sizes: compute, stragglers, an exchange within nodes
and between them, and an overlap that is not perfect. docs/predicting.md gives it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from bench.records.predictions import Layout, Measurement

_Z_OF_80_PERCENT = 1.2816
# A step varies by a share of what it loses to other ranks, and of this much of the whole.
_OF_STEP = 0.1
# That share, as it is assumed before any measurement; and as how many measurements the assumption counts.
_USUAL_SCATTER, _WEIGHT_OF_USUAL = 0.15, 3
# So many numbers of nodes show a trend. The formula itself is off by a share of the loss for each doubling
# of the nodes past those measured: the first with a trend to follow, and the second without.
LEAST_SIZES = 3
_PER_DOUBLING, _PER_BLIND_DOUBLING = 0.1, 0.3


class _Terms(NamedTuple):
    fixed: float  # seconds of compute, whatever the batch
    per_sample: float
    straggling: float
    within: float  # seconds for the gradient to cross the link between a node's ranks once
    between: float  # and a node's link to the others
    hop: float  # seconds for each level of a tree of the ranks
    overlap: float  # at 0 compute and exchange add up, and at infinity the longer hides the other

    def seconds(self, layouts: np.ndarray, unevenness: float) -> tuple[np.ndarray, np.ndarray]:
        """Of a step, and of a lone rank's. Links differ by `unevenness`, and all wait for the slowest."""
        nodes, ranks, batch = layouts.T
        alone = self.fixed + self.per_sample * batch
        compute = alone * (1 + self.straggling * np.sqrt(np.log(ranks)))
        slowest_link = self.between * (1 + unevenness * np.sqrt(2 * np.log(nodes)))
        exchange = 2 * self.within * (1 - nodes / ranks) + 2 * slowest_link * (1 - 1 / nodes)
        exchange += self.hop * np.log2(ranks) * (nodes > 1)
        power = 1 + self.overlap
        return compute * (1 + (exchange / compute) ** power) ** (1 / power), alone


# How far each term's logarithm may be from the first guess, as a standard deviation.
_LEEWAY = _Terms(1.5, 1.5, 1, 2, 2, 2, 1.5)


class Fitted(NamedTuple):
    seconds: float
    low: float
    high: float
    alone: float


@dataclass(frozen=True)
class Fit:
    logs: np.ndarray  # of the terms
    covariance: np.ndarray
    scatter: float
    unevenness: float
    sizes: Sequence[int]  # the numbers of nodes that were measured

    @classmethod
    def of(cls, measured: Sequence[Measurement]) -> Self:
        from scipy.optimize import least_squares

        layouts, seconds = _as_array([m.layout for m in measured]), np.array([m.seconds for m in measured])
        logs = guess = np.log(_guess(layouts, seconds))

        def residuals(logs: np.ndarray, unevenness: float, noise: np.ndarray) -> np.ndarray:
            errors = np.log(_Terms(*np.exp(logs)).seconds(layouts, unevenness)[0] / seconds)
            return np.concatenate([errors / noise, (logs - guess) / _LEEWAY])

        bounds = (guess - 5 * np.array(_LEEWAY), guess + 3 * np.array(_LEEWAY))
        errors, shares = np.full(len(seconds), 0.5 * _USUAL_SCATTER), np.full(len(seconds), 0.5)
        for _ in range(4):  # each fit tells the next how far each measurement is to be trusted
            # The steps that lose most say most about the links.
            scatter, unevenness = _scatter(errors / shares), _scatter(errors / np.sqrt(np.mean(shares**2)))
            noise = scatter * shares
            result = least_squares(residuals, logs, bounds=bounds, args=(unevenness, noise), loss="soft_l1")
            logs = result.x
            predicted, alone = _Terms(*np.exp(logs)).seconds(layouts, unevenness)
            errors, shares = np.log(predicted / seconds), _OF_STEP + 1 - alone / predicted
        sizes = sorted({step.layout.nodes for step in measured})
        return cls(logs, np.linalg.pinv(result.jac.T @ result.jac), scatter, unevenness, sizes)

    def at(self, wanted: Sequence[Layout]) -> list[Fitted]:
        """Further nodes never make a step quicker, so a range reaches no lower than on the measured ones."""
        layouts = _as_array(wanted)
        nearer = layouts.copy()
        nearer[:, :2] *= np.minimum(1, self.sizes[-1] / layouts[:, :1])
        (seconds, low, high, alone), (_, least, _, _) = self._ranges(layouts), self._ranges(nearer)
        columns = (seconds, np.maximum(low, least), high, alone)
        return [Fitted(*row) for row in np.column_stack(columns).tolist()]

    def _ranges(self, layouts: np.ndarray) -> tuple[np.ndarray, ...]:
        """They cover the scatter of single runs, what the measurements leave open, and the distance."""
        step = 1e-4
        seconds, alone = _Terms(*np.exp(self.logs)).seconds(layouts, self.unevenness)
        nudges = np.exp(self.logs + step * np.eye(len(self.logs)))
        nudged = [_Terms(*terms).seconds(layouts, self.unevenness)[0] for terms in nudges]
        slopes = np.log(np.array(nudged) / seconds) / step
        lost, doublings = 1 - alone / seconds, np.log2(np.maximum(1, layouts[:, 0] / self.sizes[-1]))
        drift = _PER_DOUBLING if len(self.sizes) >= LEAST_SIZES else _PER_BLIND_DOUBLING
        variance = (self.scatter * (_OF_STEP + lost)) ** 2 + (drift * doublings * lost) ** 2
        variance += np.einsum("in,ij,jn->n", slopes, self.covariance, slopes)
        factor = np.exp(_Z_OF_80_PERCENT * np.sqrt(variance))
        # Further nodes add slow paths, as between racks, and never quick ones. That also slows down a step
        # whose exchange was only just hidden, so it is put through the formula.
        terms = _Terms(*np.exp(self.logs))
        further = terms._replace(between=terms.between * (1 + _PER_DOUBLING) ** doublings)
        return seconds, seconds / factor, further.seconds(layouts, self.unevenness)[0] * factor, alone


def _scatter(errors: np.ndarray) -> float:
    squares = np.sum(errors**2) + _WEIGHT_OF_USUAL * _USUAL_SCATTER**2
    return float(np.sqrt(squares / (len(errors) + _WEIGHT_OF_USUAL)))


def _as_array(layouts: Sequence[Layout]) -> np.ndarray:
    return np.array([(layout.nodes, layout.ranks, layout.batch_size) for layout in layouts], dtype=float)


def _guess(layouts: np.ndarray, seconds: np.ndarray) -> _Terms:
    """From the scale of the measurements alone."""
    shortest, per_sample = seconds.min(), (seconds / layouts[:, 2]).min()
    lost = max(np.median((seconds - per_sample * layouts[:, 2])[layouts[:, 0] > 1]), 0.05 * shortest)
    return _Terms(0.1 * shortest, 0.9 * per_sample, 0.02, 0.05 * lost, 0.6 * lost, 0.05 * lost, 0.5)
