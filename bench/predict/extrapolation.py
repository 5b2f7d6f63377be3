"""The answer from measured steps, which needs to know neither the model nor the network.

Each backend's steps are fitted with a formula in the nodes, the ranks and the batch. It has the parts of the
timeline's model, with unknown sizes: compute, stragglers, an exchange within nodes and between them, and an
overlap that is not perfect. docs/predicting.md gives it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median, mode
from typing import NamedTuple, Self

import numpy as np

from bench.errors import BadInput, listed, plural
from bench.predict.answer import Answer, headline, ranking, take_home
from bench.predict.settings import NODES, PredictConfig
from bench.records.predictions import UNNAMED, JobSize, Measurement, PredictedRow, plain_name

_Z_OF_80_PERCENT = 1.2816
# A step varies by a share of what it loses to other ranks, and of this much of the whole.
_OF_STEP = 0.1
# That share, as it is assumed before any measurement; and as how many measurements the assumption counts.
_USUAL_SCATTER, _WEIGHT_OF_USUAL = 0.15, 3
# So many numbers of nodes show a trend. The formula itself is off by a share of the loss for each doubling
# of the nodes past those measured: the first with a trend to follow, and the second without.
_LEAST_SIZES = 3
_PER_DOUBLING, _PER_BLIND_DOUBLING = 0.1, 0.3
_FURTHEST = 4  # times the measured nodes, since the fit was validated from 4 nodes to 16
# By how much the fit may miss any one step, as a factor; and those on the most nodes, in their median.
_MOST_FACTOR, _MOST_MISS = 2.5, 0.1


@dataclass(frozen=True)
class MeasuredSteps:
    """The steps of one model on one network, by backend."""

    by_variant: dict[str, list[Measurement]]
    model: str | None
    link: str | None
    cautions: Sequence[str]

    @classmethod
    def of(
        cls, steps: list[Measurement], model: str | None, link: str | None = None, notes: Sequence[str] = ()
    ) -> Self:
        """Group steps by backend, however it is spelled, and keep those that ran on several nodes."""
        alike: dict[str, list[Measurement]] = {}
        for step in steps:
            alike.setdefault(plain_name(step.variant), []).append(step)
        # A lone rank exchanges nothing, so its step serves every backend that has none of its own.
        alone = [step for step in steps if step.layout.ranks == 1]
        by_variant, left_out = {}, []
        for own in alike.values():
            if any(step.layout.nodes > 1 for step in own):
                has_lone_rank = any(step.layout.ranks == 1 for step in own)
                by_variant[mode(step.variant for step in own)] = own if has_lone_rank else [*alone, *own]
            else:
                left_out += [step.variant for step in own if step.layout.ranks > 1]
        if not by_variant:
            raise BadInput(
                "All measured steps ran on one node: too few to extrapolate from, since they say nothing of "
                "the network. Measure up to four nodes. Or leave measured out, and give model, node_speed "
                "and link."
            )
        if left_out:
            notes = [*notes, f"Left out: {listed(dict.fromkeys(left_out))}, which ran on one node only."]
        return cls(by_variant, model, link, notes)


class _Formula(NamedTuple):
    """The formula's terms. They are fitted as logarithms, which keeps them positive."""

    fixed: float  # seconds of compute, whatever the batch
    per_sample: float
    straggling: float
    within: float  # seconds for the gradient to cross the link between a node's ranks once
    between: float  # and a node's link to the others
    hop: float  # seconds for each level of a tree of the ranks
    overlap: float  # at 0 compute and exchange add up, and at infinity the longer hides the other

    def seconds(self, layouts: np.ndarray, unevenness: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps, and a lone rank's. Links differ by `unevenness`, and all wait for the slowest."""
        nodes, ranks, batch = layouts.T
        alone = self.fixed + self.per_sample * batch
        compute = alone * (1 + self.straggling * np.sqrt(np.log(ranks)))
        slowest_link = self.between * (1 + unevenness * np.sqrt(2 * np.log(nodes)))
        exchange = 2 * self.within * (1 - nodes / ranks) + 2 * slowest_link * (1 - 1 / nodes)
        exchange += self.hop * np.log2(ranks) * (nodes > 1)
        power = 1 + self.overlap
        return compute * (1 + (exchange / compute) ** power) ** (1 / power), alone


# How far each term's logarithm may be from the first guess, as a standard deviation.
_LEEWAY = np.array(_Formula(1.5, 1.5, 1, 2, 2, 2, 1.5))


class Fitted(NamedTuple):
    """A step's seconds by the formula, the ends of their range, and a lone rank's seconds."""

    seconds: float
    low: float
    high: float
    alone: float


@dataclass(frozen=True)
class FittedSteps:
    """The formula, as fitted on one backend's steps."""

    logs: np.ndarray  # of the terms
    covariance: np.ndarray
    scatter: float
    unevenness: float
    sizes: Sequence[int]  # the numbers of nodes that were measured

    @classmethod
    def of(cls, measured: Sequence[Measurement]) -> Self:
        """Fit by robust least squares, with a pull towards a first guess for terms that no step shows."""
        from scipy.optimize import least_squares

        layouts, seconds = _as_array([m.layout for m in measured]), np.array([m.seconds for m in measured])
        logs = guess = np.log(_guess(layouts, seconds))

        def residuals(logs: np.ndarray, unevenness: float, noise: np.ndarray) -> np.ndarray:
            errors = np.log(_Formula(*np.exp(logs)).seconds(layouts, unevenness)[0] / seconds)
            return np.concatenate([errors / noise, (logs - guess) / _LEEWAY])

        bounds = (guess - 5 * _LEEWAY, guess + 3 * _LEEWAY)
        errors, shares = np.full(len(seconds), 0.5 * _USUAL_SCATTER), np.full(len(seconds), 0.5)
        for _ in range(4):  # each fit tells the next how far each measurement is to be trusted
            scatter = _scatter(errors / shares)
            # The steps that lose most say most about the links.
            unevenness = _scatter(errors / np.sqrt(np.mean(shares**2)))
            noise = scatter * shares
            result = least_squares(residuals, logs, bounds=bounds, args=(unevenness, noise), loss="soft_l1")
            logs = result.x
            predicted, alone = _Formula(*np.exp(logs)).seconds(layouts, unevenness)
            errors, shares = np.log(predicted / seconds), _OF_STEP + 1 - alone / predicted
        sizes = sorted({step.layout.nodes for step in measured})
        return cls(logs, np.linalg.pinv(result.jac.T @ result.jac), scatter, unevenness, sizes)

    def at(self, wanted: Sequence[JobSize]) -> list[Fitted]:
        layouts = _as_array(wanted)
        seconds, low, high, alone = self._ranges(layouts)
        # Further nodes never make a step quicker, so a range reaches no lower than on the measured ones.
        nearer = layouts.copy()
        nearer[:, :2] *= np.minimum(1, self.sizes[-1] / layouts[:, :1])
        low = np.maximum(low, self._ranges(nearer)[1])
        return [Fitted(*row) for row in np.column_stack((seconds, low, high, alone)).tolist()]

    def _ranges(self, layouts: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the columns of `Fitted`.

        A range covers the scatter of single runs, the distance from the measured sizes, and what the
        measurements leave open, which is the terms' covariance carried through the formula's slopes.
        """
        step, formula = 1e-4, _Formula(*np.exp(self.logs))
        seconds, alone = formula.seconds(layouts, self.unevenness)
        nudges = np.exp(self.logs + step * np.eye(len(self.logs)))
        nudged = [_Formula(*terms).seconds(layouts, self.unevenness)[0] for terms in nudges]
        slopes = np.log(np.array(nudged) / seconds) / step
        lost, doublings = 1 - alone / seconds, np.log2(np.maximum(1, layouts[:, 0] / self.sizes[-1]))
        drift = _PER_DOUBLING if len(self.sizes) >= _LEAST_SIZES else _PER_BLIND_DOUBLING
        variance = (self.scatter * (_OF_STEP + lost)) ** 2 + (drift * doublings * lost) ** 2
        variance += np.einsum("in,ij,jn->n", slopes, self.covariance, slopes)
        factor = np.exp(_Z_OF_80_PERCENT * np.sqrt(variance))
        # Further nodes add slow paths, as between racks, and never quick ones. That also slows down a step
        # whose exchange was only just hidden, so it is put through the formula.
        further = formula._replace(between=formula.between * (1 + _PER_DOUBLING) ** doublings)
        return seconds, seconds / factor, further.seconds(layouts, self.unevenness)[0] * factor, alone


def _scatter(errors: np.ndarray) -> float:
    squares = np.sum(errors**2) + _WEIGHT_OF_USUAL * _USUAL_SCATTER**2
    return float(np.sqrt(squares / (len(errors) + _WEIGHT_OF_USUAL)))


def _as_array(layouts: Sequence[JobSize]) -> np.ndarray:
    return np.array([(layout.nodes, layout.ranks, layout.batch_size) for layout in layouts], dtype=float)


def _guess(layouts: np.ndarray, seconds: np.ndarray) -> _Formula:
    """Return terms that have the scale of the measurements, and usual proportions."""
    shortest, per_sample = seconds.min(), (seconds / layouts[:, 2]).min()
    lost = max(np.median((seconds - per_sample * layouts[:, 2])[layouts[:, 0] > 1]), 0.05 * shortest)
    return _Formula(0.1 * shortest, 0.9 * per_sample, 0.02, 0.05 * lost, 0.6 * lost, 0.05 * lost, 0.5)


def extrapolate(
    settings: PredictConfig, measured: MeasuredSteps, layouts: Sequence[JobSize], gpus: int | None
) -> Answer:
    """Predict each backend at the `layouts`, or else let the largest measured layout grow."""
    every = {step for steps in measured.by_variant.values() for step in steps}
    largest = max(step.layout for step in every)
    if layouts:
        asked = max(layouts)
    else:
        each, batch_size = gpus or largest.ranks_per_node, settings.batch_size or largest.batch_size
        nodes = settings.nodes or _FURTHEST * largest.nodes
        layouts = [JobSize(size, size * each, batch_size) for size in sorted({*NODES, nodes})]
        asked = JobSize(nodes, nodes * each, batch_size)
    rows, warnings = list[PredictedRow](), []
    for variant, steps in measured.by_variant.items():
        fit = FittedSteps.of(steps)
        doubt = _doubt(fit, steps)
        if doubt:
            warnings.append(f"Do not rely on {variant if len(measured.by_variant) > 1 else 'that'}: {doubt}")
        rows += _rows(measured, variant, fit, layouts, is_doubtful=bool(doubt))
    answers = {row.variant: row for row in rows if row.layout == asked}
    first, *rivals = sorted(answers.values(), key=lambda row: row.step_ms)
    level = [row for row in rivals if row.step_ms_low <= first.step_ms_high]
    who = "training" if first.variant == UNNAMED else first.variant
    basis = (
        f"Predicted, not measured: fitted on {plural(len(every), 'step time')} of up to {largest.nodes} "
        f"nodes. A range is meant to hold 80% of runs. Past {_FURTHEST} times those nodes, or outside the "
        "measured batches and sizes of node, a figure is extrapolated, and its range is a guess."
    )
    sentences = [headline(first, f", at batch {first.batch_size:,} a rank", who)]
    sentences += [*ranking(level, [row for row in rivals if row not in level], "faster"), *warnings]
    sentences += take_home(first)
    return Answer(sentences, rows if settings.at else [first, *rivals], [basis, *measured.cautions], rows)


def _rows(
    measured: MeasuredSteps, variant: str, fit: FittedSteps, layouts: Sequence[JobSize], is_doubtful: bool
) -> Iterator[PredictedRow]:
    known = [step.layout for step in measured.by_variant[variant]]
    furthest, fullest = _FURTHEST * fit.sizes[-1], max(at.ranks_per_node for at in known)
    batches = range(min(at.batch_size for at in known), max(at.batch_size for at in known) + 1)
    for at, fitted in zip(layouts, fit.at(layouts), strict=True):
        is_near = at.nodes <= furthest and at.ranks_per_node <= fullest and at.batch_size in batches
        yield PredictedRow(
            **vars(at),
            variant=variant,
            step_ms=1000 * fitted.seconds,
            step_ms_low=1000 * fitted.low,
            step_ms_high=1000 * fitted.high,
            samples_per_second=at.ranks * at.batch_size / fitted.seconds,
            efficiency=fitted.alone / fitted.seconds,
            extrapolated=is_doubtful or not is_near,
            link=measured.link,
            model=measured.model,
        )


def _doubt(fit: FittedSteps, steps: Sequence[Measurement]) -> str | None:
    """Return the gravest reason not to rely on a fit, if there is one."""
    if len(fit.sizes) < _LEAST_SIZES:
        return (
            f"steps on {listed(fit.sizes)} nodes are too few to extrapolate from. "
            "Measure at least three numbers of nodes, such as 1, 2 and 4."
        )
    fitted = fit.at([step.layout for step in steps])
    ratios = [(step.seconds / one.seconds, step) for step, one in zip(steps, fitted, strict=True)]
    ratio, odd = max(ratios, key=lambda pair: max(pair[0], 1 / pair[0]))
    if max(ratio, 1 / ratio) > _MOST_FACTOR:
        return (
            f"the step of {1000 * odd.seconds:,g} ms on {plural(odd.layout.nodes, 'node')} is {ratio:.2g} "
            "times what the others suggest. Correct it, or leave it out."
        )
    miss = median(ratio for ratio, step in ratios if step.layout.nodes == fit.sizes[-1]) - 1
    if abs(miss) <= _MOST_MISS:
        return None
    return (
        f"your steps on {fit.sizes[-1]} nodes are {abs(miss):.0%} {'slower' if miss > 0 else 'faster'} "
        "than the formula can explain. Repeat them, and test the hosts with `network`."
    )
