"""Correct runs of every kind, of which none may be called different."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from bench.records import Verdict
from bench.report.runs import ROUNDING_ONLY, Run
from bench.report.sameness_plots import curves_over_bands
from bench.report.summary import remarks
from bench.studies.outcome import Outcome, all_agree


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    groups: dict[tuple[str, int], list[Run]] = {}
    for run in runs:
        batch = run.config.samples_per_step
        groups.setdefault((run.work_but(*ROUNDING_ONLY), batch), []).append(run)
    rows, banded = [], {}
    for (_, batch), group in groups.items():
        first, records = group[0], [run.record for run in group]
        title = (
            f"{first['model']}, {first['optimizer']}, {first['dtype']}, batch {batch}, seed {first['seed']}"
        )
        losses = pd.concat([run.steps["loss"] for run in group], axis=1)
        drift = (losses.max(axis=1) / losses.min(axis=1) - 1).max()
        verdicts = [record.verdict for record in records]
        share = max((record.basis.worst_share_of_bound for record in records if record.basis), default=0)
        rows.append(
            {
                "work": title,
                "runs": len(group),
                **{
                    str(v): verdicts.count(v)
                    for v in (Verdict.IDENTICAL, Verdict.EQUIVALENT, Verdict.DIFFERENT)
                },
                "share of bound": f"{share:.2f}",
                "drift of loss": f"{drift:.0e}" if 0 < drift < 0.001 else f"{drift:.1%}",
            }
        )
        if any(run["backend"] == "serial" for run in group):
            banded[title] = group
    if banded:
        curves_over_bands(banded, folder / "equivalence.png")
    bad = [run for run in runs if not run.record.agrees]
    key = (
        "Share of bound: the worst rounding error in a delivered gradient, where 1 would be an alarm.\n"
        "Drift of loss: the widest gap between two of these correct runs at one step."
    )
    return Outcome({"equivalence": pd.DataFrame(rows)}, [all_agree(runs)], [key, *remarks(bad)])
