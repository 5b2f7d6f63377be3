"""What `predict` says, and the sentences that its two ways of predicting share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bench.errors import listed, plural
from bench.predict.cluster import CAN_CROSS
from bench.records.predictions import PredictedRow


@dataclass(frozen=True)
class Answer:
    """The answer in a few sentences, a table of the rivals, what it rests on, and every figure."""

    sentences: Sequence[str]
    chosen: Sequence[PredictedRow]
    basis: Sequence[str]
    rows: Sequence[PredictedRow]


def where(row: PredictedRow) -> str:
    nodes = f"{row.nodes:,} nodes" if row.nodes > 1 else "1 node"
    if row.ranks % row.nodes:
        return f"{row.ranks:,} ranks on {nodes}"
    return nodes if row.ranks == row.nodes else f"{nodes} of {plural(row.ranks // row.nodes, 'rank')}"


def headline(row: PredictedRow, condition: str, who: str) -> str:
    """Return the sentence that gives one prediction with its range."""
    ms = next(spec for least, spec in ((100, ",.0f"), (1, ",.1f"), (0, ".3f")) if row.step_ms_low >= least)
    speed = format(row.samples_per_second, ",.0f" if row.samples_per_second >= 100 else ".3g")
    return (
        f"On {where(row)}{condition}, {who} takes {row.step_ms:{ms}} ms a step ({row.step_ms_low:{ms}} to "
        f"{row.step_ms_high:{ms}}): {speed} samples/s, an efficiency of {row.efficiency:.0%} "
        f"({'predicted, extrapolated' if row.extrapolated else 'predicted'})."
    )


def take_home(row: PredictedRow, reduction: str = "native") -> Iterator[str]:
    """Yield how to use the advised backend in the user's own script, if it is one of Lockstep's."""
    backend, _, hosts = row.variant.partition(" ")
    if backend in CAN_CROSS:
        keywords = f'backend="{backend}"' + ("" if reduction == "native" else f', reduction="{reduction}"')
        call = f"model, optimizer = bench.parallelize(model, optimizer, {keywords})"
        but = " That starts servers only on the nodes, so it gets nothing from extra hosts." if hosts else ""
        yield f"In your own script, `{call}` takes DDP's place.{but}"


def ranking(level: Sequence[PredictedRow], beaten: Sequence[PredictedRow], better: str) -> Iterator[str]:
    """Yield a sentence on the backends that are level with the first, and one on those that it beats."""
    if level:
        names = listed(row.variant for row in level)
        yield f"Its range overlaps with that of {names}, so they are not ranked."
    if beaten:
        yield f"It is {better} than {listed(row.variant for row in beaten)}."
