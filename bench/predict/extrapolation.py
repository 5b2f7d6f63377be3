"""The answer from measured steps, which needs to know neither the model nor the network."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import median, mode
from typing import Self

from bench.errors import BadInput, listed, plural
from bench.predict.answer import Answer, figures, where
from bench.predict.fit import LEAST_SIZES, Fit
from bench.predict.settings import NODES, PredictConfig
from bench.records.predictions import UNNAMED, Layout, Measurement, PredictedRow, plain_name

# The fit was validated from 4 nodes to 16.
_FURTHEST = 4
# By how much the fit may miss any one step, as a factor; and those on the most nodes, in their median.
_MOST_FACTOR, _MOST_MISS = 2.5, 0.1


@dataclass(frozen=True)
class MeasuredSteps:
    by_variant: dict[str, list[Measurement]]
    model: str | None = None
    link: str | None = None
    cautions: Sequence[str] = ()

    @classmethod
    def of(
        cls,
        steps: Sequence[Measurement],
        model: str | None,
        link: str | None = None,
        cautions: Sequence[str] = (),
    ) -> Self:
        """Group steps by backend, however it is spelled, and keep those that ran on several nodes."""
        alike: dict[str, list[Measurement]] = {}
        for step in steps:
            alike.setdefault(plain_name(step.variant), []).append(step)
        every = {mode(step.variant for step in own): own for own in alike.values()}
        spread = {name: own for name, own in every.items() if any(step.layout.nodes > 1 for step in own)}
        if not spread:
            raise BadInput(
                "All measured steps ran on one node: too few to extrapolate from, since they say nothing of "
                "the network. Measure up to four nodes. Or leave measured out, and give model, node_speed "
                "and link."
            )
        others = [step for name, own in every.items() if name not in spread for step in own]
        if left_out := dict.fromkeys(step.variant for step in others if step.layout.ranks > 1):
            cautions = [*cautions, f"Left out: {listed(left_out)}, which ran on one node only."]
        # A lone rank exchanges nothing, so its step serves every backend that has none of its own.
        alone = [step for step in steps if step.layout.ranks == 1]
        by_variant = {
            name: own if any(step.layout.ranks == 1 for step in own) else [*alone, *own]
            for name, own in spread.items()
        }
        return cls(by_variant, model, link, cautions)


def extrapolate(
    settings: PredictConfig, measured: MeasuredSteps, layouts: Sequence[Layout], gpus: int | None
) -> Answer:
    every = list(dict.fromkeys(step for steps in measured.by_variant.values() for step in steps))
    largest = max(step.layout for step in every)
    if layouts:
        asked = max(layouts)
    else:
        each, batch_size = gpus or largest.ranks_per_node, settings.batch_size or largest.batch_size
        nodes = settings.nodes or _FURTHEST * largest.nodes
        layouts = [Layout(size, size * each, batch_size) for size in sorted({*NODES, nodes})]
        asked = Layout(nodes, nodes * each, batch_size)
    fits = {name: Fit.of(steps) for name, steps in measured.by_variant.items()}
    doubts = {name: list(_doubts(fits[name], steps)) for name, steps in measured.by_variant.items()}
    by_variant = {name: _rows(name, fit, not doubts[name], measured, layouts) for name, fit in fits.items()}
    rows = [row for of_variant in by_variant.values() for row in of_variant]
    answers = sorted(
        (rows[layouts.index(asked)] for rows in by_variant.values()), key=lambda row: row.step_ms
    )
    warnings = [
        f"Do not rely on {'that' if len(doubts) == 1 else name}: {found[0]}"
        for name, found in doubts.items()
        if found
    ]
    basis = (
        f"Predicted, not measured: fitted on {plural(len(every), 'step time')} of up to {largest.nodes} "
        f"nodes. A range is meant to hold 80% of runs. Past {_FURTHEST} times those nodes, or outside the "
        "measured batches and sizes of node, a figure is extrapolated, and its range is a guess."
    )
    return Answer(
        [*_sentences(answers), *warnings], [basis, *measured.cautions], rows, rows if settings.at else answers
    )


def _rows(
    variant: str, fit: Fit, is_enough: bool, measured: MeasuredSteps, layouts: Sequence[Layout]
) -> list[PredictedRow]:
    known = [step.layout for step in measured.by_variant[variant]]
    furthest, fullest = _FURTHEST * max(at.nodes for at in known), max(at.ranks_per_node for at in known)
    batches = range(min(at.batch_size for at in known), max(at.batch_size for at in known) + 1)
    return [
        PredictedRow(
            nodes=at.nodes,
            variant=variant,
            step_ms=1000 * fitted.seconds,
            samples_per_second=at.ranks * at.batch_size / fitted.seconds,
            efficiency=fitted.alone / fitted.seconds,
            extrapolated=not (
                is_enough
                and at.nodes <= furthest
                and at.ranks_per_node <= fullest
                and at.batch_size in batches
            ),
            step_ms_low=1000 * fitted.low,
            step_ms_high=1000 * fitted.high,
            ranks=at.ranks,
            batch_size=at.batch_size,
            link=measured.link,
            model=measured.model,
        )
        for at, fitted in zip(layouts, fit.at(layouts), strict=True)
    ]


def _doubts(fit: Fit, steps: Sequence[Measurement]) -> Iterator[str]:
    if len(fit.sizes) < LEAST_SIZES:
        yield (
            f"steps on {listed(fit.sizes)} nodes are too few to extrapolate from. "
            "Measure at least three numbers of nodes, such as 1, 2 and 4."
        )
    fitted = fit.at([step.layout for step in steps])
    ratios = [(step.seconds / one.seconds, step) for step, one in zip(steps, fitted, strict=True)]
    ratio, odd = max(ratios, key=lambda pair: max(pair[0], 1 / pair[0]))
    if max(ratio, 1 / ratio) > _MOST_FACTOR:
        yield (
            f"the step of {1000 * odd.seconds:,g} ms on "
            f"{plural(odd.layout.nodes, 'node')} is {ratio:.2g} times what the others suggest. Correct it, "
            "or leave it out."
        )
    miss = median(ratio for ratio, step in ratios if step.layout.nodes == fit.sizes[-1]) - 1
    if abs(miss) > _MOST_MISS:
        yield (
            f"your steps on {fit.sizes[-1]} nodes are {abs(miss):.0%} "
            f"{'slower' if miss > 0 else 'faster'} than the formula can explain. Repeat them, and test the "
            "hosts with `network`."
        )


def _sentences(rows: Sequence[PredictedRow]) -> Iterator[str]:
    """Of each variant at one layout, the quickest first."""
    first, *others = rows
    who = "training" if first.variant == UNNAMED else first.variant
    yield f"On {where(first)}, at batch {first.batch_size:,} a rank, {who} takes {figures(first)}."
    if level := [row.variant for row in others if row.step_ms_low <= first.step_ms_high]:
        yield f"Its range overlaps with that of {listed(level)}, so they are not ranked."
    elif others:
        yield f"It is faster than {listed(row.variant for row in others)}."
