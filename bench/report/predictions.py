"""Predictions with their ranges: as the table of `predict`, and drawn beside any measured steps."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.errors import plural
from bench.records.predictions import UNNAMED, JobSize, Measurement, PredictedRow
from bench.report import plots
from bench.report.columns import FORMATS
from bench.report.runs import Repeats, group_by
from bench.report.statistics import Estimate
from bench.report.table import Row, Table

_FORMATS = FORMATS | {"bucket MiB": "g", "efficiency": ".0%"}
_VARIANTS_DRAWN = 3  # where none was measured or advised
_Points = list[tuple[Measurement, str]]  # each with its origin


def cells(row: PredictedRow) -> Row:
    return {
        "model": row.model,
        "link": row.link,
        "nodes": row.nodes,
        "ranks": row.ranks,
        "batch": row.batch_size * row.accumulate,
        "backend": row.variant,
        "bucket MiB": row.bucket_mb,
        "step ms": Estimate(row.step_ms, row.step_ms_low, row.step_ms_high, 0.8),
        "samples/s": row.samples_per_second,
        "efficiency": row.efficiency,
        "origin": "predicted, extrapolated" if row.extrapolated else "predicted",
    }


def overview(rows: Sequence[PredictedRow]) -> Table:
    """Return the rows as `predict` prints them. What all of them share is left to the sentences around it."""
    table = Table(({**cells(row), "held MB": row.held_mb} for row in rows), _FORMATS)
    shared = (name for name in ("link", "nodes", "ranks", "batch", "held MB") if len(set(table[name])) == 1)
    return table.without("model", *shared).without_empty_columns()


def draw(
    files: Mapping[str, Sequence[PredictedRow]],
    variants: Sequence[Repeats],
    elsewhere: Sequence[Measurement],
    path: Path,
) -> None:
    """Draw a panel for each file, link, batch and size of node. `elsewhere` has steps from CSV files."""
    panels = [
        (name, rows, _measured_like(rows[0], variants, elsewhere))
        for name, of_file in files.items()
        for rows in group_by(of_file, lambda r: (r.link, r.batch_size, r.accumulate, r.layout.ranks_per_node))
    ]
    # Where not all fit, those with measured points come first, and then the longest.
    panels.sort(key=lambda panel: (not panel[2], -len({row.nodes for row in panel[1]})))
    with plots.saved_panels(path, min(len(panels), plots.MOST_PANELS)) as figure:
        for axes, panel in zip(figure.axes, panels, strict=False):
            _draw_panel(axes, *panel)


def _measured_like(row: PredictedRow, ours: Sequence[Repeats], elsewhere: Sequence[Measurement]) -> _Points:
    """Return the measured steps that have this prediction's model, link, batch and size of node."""
    points = [(step, "measured") for step in elsewhere if row.link is None]
    for variant in (variant for variant in ours if not variant.caveat):
        run, samples = variant.first, variant.first.samples_per_step
        model = run.name_of("model") if run["script"] else run["model"]
        if model == row.model and run["link"] in (None, row.link) and run.hosts > 1:
            size = JobSize(run.nodes, run.ranks, samples // run.ranks)
            points.append((Measurement(size, samples / variant.speed, run.backend_as_predicted), run.origin))
    wanted = row.batch_size * row.accumulate, row.layout.ranks_per_node
    return [(m, origin) for m, origin in points if (m.layout.batch_size, m.layout.ranks_per_node) == wanted]


def _draw_panel(axes: Any, file: str, rows: Sequence[PredictedRow], points: _Points) -> None:
    """Draw each backend's predictions as a line within their range, and its measured steps as dots."""
    lines = group_by(sorted(rows, key=lambda row: row.layout), lambda row: row.variant)
    measured = [line for line in lines if any(step.variant == line[0].variant for step, _ in points)]
    advised = [line for line in lines if any(row.advised for row in line)]
    for line in measured or advised or lines[:_VARIANTS_DRAWN]:
        name = line[0].variant
        colour, prefix = plots.colour_of(name.partition(" ")[0]), "" if name == UNNAMED else f"{name}, "
        dashes, dot = (":_", "s") if "+" in name else ("--_", "o")  # further hosts share the backend's colour
        label = prefix + ("predicted at its best bucket size" if line[0].bucket_mb else "predicted")
        nodes, lows, highs = zip(*((r.nodes, r.step_ms_low, r.step_ms_high) for r in line), strict=True)
        axes.fill_between(nodes, lows, highs, color=colour, alpha=0.15, linewidth=0)
        axes.vlines(nodes, lows, highs, color=colour, alpha=0.4)
        axes.plot(nodes, [row.step_ms for row in line], dashes, color=colour, label=plots.shorten(label))
        for alike in group_by((p for p in points if p[0].variant == name), lambda point: point[1]):
            x, y = [step.layout.nodes for step, _ in alike], [1000 * step.seconds for step, _ in alike]
            axes.plot(x, y, dot, color=colour, label=plots.shorten(prefix + alike[0][1]))
    tested = [row.nodes for row in rows if not row.extrapolated]
    if tested and max(tested) < max(row.nodes for row in rows):
        axes.axvline(max(tested), color="0.4", linewidth=0.8, label=" extrapolated from here on")
    first = rows[0]
    job = f"batch {first.batch_size * first.accumulate}, {plural(first.layout.ranks_per_node, 'rank')} a node"
    title = ", ".join(filter(None, [first.model, first.link, job]))
    axes.set_xscale("log", base=2)
    axes.set(title=f"{plots.shorten(file, 50)}\n{plots.shorten(title, 50)}")
    axes.set(xlabel="nodes", ylabel="step, ms", ylim=0)
    plots.plain_ticks(axes.xaxis)
    axes.legend(fontsize="small", ncols=2, **plots.LEGEND_BELOW)
