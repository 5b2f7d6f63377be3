"""Correct runs of every kind, of which none may be called different.

Runs that differ only in how they round share a row. It shows how near the verifier came to an alarm, and how
far rounding alone drove their losses apart.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from bench.records import Verdict
from bench.report.plots import curves_over_bands
from bench.report.runs import ROUNDING_ONLY, Run, group_by
from bench.report.summary import notes
from bench.report.table import Format, Table
from bench.studies.outcome import Outcome, all_agree

_KEY = (
    "Share of bound: the worst rounding error in a delivered gradient, where 1 would be an alarm.\n"
    "Drift of loss: the widest gap between two of these correct runs at one step."
)
_FORMATS: dict[str, Format] = {
    "share of bound": ".2f",
    "drift of loss": lambda drift: f"{drift:.0e}" if 0 < drift < 0.001 else f"{drift:.1%}",
}


class _Work(NamedTuple):
    """What the runs of one row train. It prints as the row's name."""

    model: str
    optimizer: str
    dtype: str
    batch: int
    seed: int

    def __str__(self) -> str:
        return f"{self.model}, {self.optimizer}, {self.dtype}, batch {self.batch}, seed {self.seed}"


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    rows, banded = [], {}
    for group in group_by(runs, lambda run: (run.key_without(*ROUNDING_ONLY), run.config.samples_per_step)):
        run = group[0]
        records = [run.record for run in group]
        workload = _Work(
            run["model"], run["optimizer"], run["dtype"], run.config.samples_per_step, run["seed"]
        )
        losses = pd.concat([run.steps["loss"] for run in group], axis=1)
        row: dict[str, object] = {"work": workload, "runs": len(group)}
        for verdict in (Verdict.IDENTICAL, Verdict.EQUIVALENT, Verdict.DIFFERENT):
            row[str(verdict)] = sum(record.verdict == verdict for record in records)
        row["share of bound"] = max((r.basis.worst_share_of_bound for r in records if r.basis), default=0)
        row["drift of loss"] = (losses.max(axis=1) / losses.min(axis=1) - 1).max()
        rows.append(row)
        if any(run["backend"] == "serial" for run in group):
            banded[str(workload)] = group
    if banded:
        curves_over_bands(banded, folder / "equivalence.png")
    bad = [run for run in runs if not run.record.agrees]
    return Outcome({"equivalence": Table(rows, _FORMATS)}, [all_agree(runs)], [_KEY, *notes(bad)])
