"""Weak and strong scaling efficiency, against one plain process.

`scaling` has a row for each configuration, `grid` lays the efficiencies out by layout, and `winners` names
the fastest backends.
"""

from collections.abc import Sequence
from pathlib import Path

from bench.errors import listed
from bench.records import Verdict
from bench.records.schema import Claim
from bench.report.columns import PHASE_COLUMNS, cells
from bench.report.runs import Run, by_config, group_by, varied_overrides
from bench.report.scaling import Efficiency, by_work, efficiencies, layouts
from bench.report.speed_plots import efficiency_curves
from bench.report.summary import describe_setup, notes
from bench.report.table import Table
from bench.studies.outcome import Outcome, all_agree

# These keys have columns of their own, or are part of the backend's name.
_SHOWN = ("model", "backend", "backend.stage", "backend.shard", "nodes", "nproc_per_node", "servers")
# A lead within this share is no lead, however narrow the ranges of three launches happen to be.
_TIE = 0.01


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    points = efficiencies(by_config(runs))
    varied = varied_overrides([point.variant for point in points], *_SHOWN, "global_batch")
    rows = []
    for point, overrides in zip(points, varied, strict=True):
        variant, run = point.variant, point.run
        rows.append(
            {"model": run["model"], "scaling": point.kind, "backend": point.backend, **overrides}
            | {"nodes": len(run.config.ranks_per_node), "ranks": run.ranks, "hosts": run.hosts}
            | {"verdict": variant.verdict, "efficiency": point.value or f"none: {point.caveat}"}
            | {"wire's limit": point.limit, **cells(variant, *PHASE_COLUMNS, "origin")}
        )
    formats = {"efficiency": ".2f", "wire's limit": ".2f", **dict.fromkeys(PHASE_COLUMNS, ".1f")}
    tables = {"scaling": Table(rows, formats)}
    valid = [point for point in points if point.value]
    if valid:
        efficiency_curves(valid, folder / "scaling.png")
        tables = {"winners": _winners(valid), "grid": _grid(points)} | tables
    claims = [all_agree(runs), Claim(f"{len(valid)} of {len(rows)} layouts have an efficiency", bool(valid))]
    return Outcome(tables, claims, [describe_setup(runs), *notes(runs)])


def _grid(points: Sequence[Efficiency]) -> Table:
    """Return the efficiencies with a column for each layout, which is named as nodes times their ranks."""
    rows = []
    for work in by_work(points):
        for line in group_by(work, lambda point: point.line):
            first = line[0]
            verdicts = dict.fromkeys(part for point in line for part in point.variant.verdict.split("/"))
            rows.append(
                {"model": first.run["model"], "scaling": first.kind, "backend": first.backend}
                | {point.layout: point.value or f"none: {point.caveat}" for point in line}
                | {"verdicts": ", ".join(verdicts), "origin": first.run.origin}
            )
    columns = ["model", "scaling", "backend", *layouts(points), "verdicts", "origin"]
    return Table(rows, dict.fromkeys(layouts(points), ".2f"), columns)


def _winners(points: Sequence[Efficiency]) -> Table:
    """Name the fastest at each layout, among the lossless backends that need no further host."""
    rows = []
    for work in by_work(points):
        rivals = [p for p in work if p.run.record.verdict != Verdict.APPROXIMATE and not p.run.further_hosts]
        contests = {layout: [p for p in rivals if p.layout == layout] for layout in layouts(rivals)}
        leaders = {layout: _leaders(entrants) for layout, entrants in contests.items() if len(entrants) > 1}
        if leaders:
            where = "; ".join(
                f"{leaders[some[0]]} at {listed(some)}" for some in group_by(leaders, leaders.get)
            )
            rows.append({"model": work[0].run["model"], "scaling": work[0].kind, "fastest": where})
    return Table(rows)


def _leaders(entrants: Sequence[Efficiency]) -> str:
    """Name the most efficient backend, and all whose range reaches its range or that tie with it."""
    values = [(point.backend, point.value) for point in entrants if point.value]
    best = max((value for _, value in values), key=lambda value: value.median)
    tied = (name for name, v in values if v.high >= best.low or v.median >= (1 - _TIE) * best.median)
    return listed(sorted(tied))
