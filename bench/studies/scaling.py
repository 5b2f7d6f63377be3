"""Weak and strong scaling efficiency, against one plain process."""

from collections.abc import Sequence
from pathlib import Path

from bench.report.efficiency import efficiencies
from bench.report.runs import PHASE_COLUMNS, Run, by_config, varied_overrides
from bench.report.speed_plots import efficiency_curves
from bench.report.summary import describe_setup, notes
from bench.report.table import Table
from bench.studies.outcome import Claim, Outcome, all_agree


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    points = efficiencies(by_config(runs))
    variants = [point.variant for point in points]
    varied = varied_overrides(
        variants, "backend", "nodes", "backend.stage", "backend.shard", "nproc_per_node", "global_batch"
    )
    rows = []
    for point, overrides in zip(points, varied, strict=True):
        variant, run = point.variant, point.run
        rows.append(
            {"scaling": point.kind, "backend": run.backend, **overrides}
            | {"nodes": len(run.config.ranks_per_node), "ranks": run.ranks, "hosts": run.hosts}
            | {"verdict": variant.verdict, "efficiency": point.value or f"none: {point.caveat}"}
            | {**variant.phases_ms, "origin": run.origin}
        )
    if valid := [point for point in points if point.value]:
        efficiency_curves(valid, folder / "scaling.png")
    table = Table(rows, {"efficiency": ".2f", **dict.fromkeys(PHASE_COLUMNS, ".1f")})
    claims = [all_agree(runs), Claim(f"{len(valid)} of {len(rows)} layouts have an efficiency", bool(valid))]
    return Outcome({"scaling": table}, claims, [describe_setup(runs), *notes(runs)])
