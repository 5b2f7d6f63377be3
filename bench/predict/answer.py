"""What `predict` says: the answer in a few sentences, what it rests on, and every figure."""

from collections.abc import Sequence
from dataclasses import dataclass

from bench.errors import plural
from bench.records.predictions import PredictedRow


@dataclass(frozen=True)
class Answer:
    sentences: Sequence[str]
    basis: Sequence[str]
    rows: Sequence[PredictedRow]
    chosen: Sequence[PredictedRow] = ()  # shown below the sentences, where those cannot hold them all


def where(row: PredictedRow) -> str:
    nodes = f"{row.nodes:,} node{'s' * (row.nodes > 1)}"
    if row.ranks % row.nodes:
        return f"{row.ranks:,} ranks on {nodes}"
    return nodes if row.ranks == row.nodes else f"{nodes} of {plural(row.ranks // row.nodes, 'rank')}"


def figures(row: PredictedRow) -> str:
    digits = ",.0f" if row.step_ms_low >= 100 else ",.1f" if row.step_ms_low >= 1 else ".3f"
    speed = (
        f"{row.samples_per_second:,.0f}" if row.samples_per_second >= 100 else f"{row.samples_per_second:.3g}"
    )
    return (
        f"{row.step_ms:{digits}} ms a step ({row.step_ms_low:{digits}} to {row.step_ms_high:{digits}}): "
        f"{speed} samples/s, an efficiency of {row.efficiency:.0%} ({label(row.extrapolated)})"
    )


def label(is_extrapolated: bool) -> str:
    return "predicted, extrapolated" if is_extrapolated else "predicted"
