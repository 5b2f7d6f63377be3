"""Weak and strong scaling efficiency, against one plain process."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from bench.report.efficiency import efficiencies
from bench.report.runs import Run, by_config, settings
from bench.report.speed_plots import efficiency_curves
from bench.report.summary import remarks, set_up
from bench.studies.outcome import Claim, Outcome, all_agree


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    found = efficiencies(by_config(runs))
    named = settings([own.variant for own in found], "backend", "nodes", "nproc_per_node", "global_batch")
    rows = []
    for efficiency, own in zip(found, named, strict=True):
        variant, run = efficiency.variant, efficiency.variant.first
        rows.append(
            {"scaling": efficiency.kind, "backend": run["backend"], **own}
            | {"nodes": len(run.config.ranks_per_node), "ranks": run.record.world_size, "hosts": run.hosts}
            | {"verdict": variant.verdict}
            | {
                "efficiency": f"{efficiency.value:.2f}"
                if efficiency.value
                else f"none: {efficiency.obstacle}"
            }
            | {f"{phase} ms": f"{1000 * seconds:.1f}" for phase, seconds in variant.phases.items()}
            | {"origin": run.origin}
        )
    if given := [efficiency for efficiency in found if efficiency.value]:
        efficiency_curves(given, folder / "scaling.png")
    claims = [all_agree(runs), Claim(f"{len(given)} of {len(rows)} layouts have an efficiency", bool(given))]
    return Outcome({"scaling": pd.DataFrame(rows).fillna("-")}, claims, [set_up(runs), *remarks(runs)])
