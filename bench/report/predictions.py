"""Predictions with their ranges: as the tables of `predict`, and drawn beside any measured steps."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.errors import plural
from bench.records.predictions import UNNAMED, JobSize, Measurement, PredictedRow
from bench.report import plots
from bench.report.columns import FORMATS
from bench.report.runs import Repeats, group_by
from bench.report.statistics import Estimate
from bench.report.table import Row, Table

_FORMATS = FORMATS | {"held MB": ",.0f", "bucket MiB": "g", "efficiency": ".0%"}
_GRID = ("nodes", "ranks", "batch", "backend", "bucket MiB", "step ms", "samples/s", "efficiency", "held MB")
_VARIANTS_DRAWN = 3  # where none was measured or advised
_USUAL_BUCKET_MB = 25
_Points = dict[tuple[str, str], list[tuple[int, float]]]  # nodes and milliseconds, by backend and origin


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
    return Table(map(cells, rows), _FORMATS).without("model").without_empty_columns()


def grids(rows: Sequence[PredictedRow]) -> Iterator[tuple[str, Table]]:
    """Yield a title and a table for each link, with every backend at every layout."""
    for of_link in group_by(rows, lambda row: row.link):
        table = Table(
            ({**cells(row), "held MB": row.held_mb} for row in of_link), _FORMATS, [*_GRID, "origin"]
        )
        yield f"With the link {of_link[0].link or 'measured'}", table.without_empty_columns()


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


def _measured_like(
    row: PredictedRow, variants: Sequence[Repeats], elsewhere: Sequence[Measurement]
) -> _Points:
    """Return the measured steps that have this prediction's model, link, batch and size of node."""
    steps = []
    for variant in variants:
        run = variant.first
        is_alike = run["model"] == row.model and run["link"] in (None, row.link)
        if is_alike and run.hosts > 1 and not variant.caveat:
            samples = run.config.samples_per_step
            layout = JobSize(run.nodes, run.ranks, samples // run.ranks)
            steps.append((Measurement(layout, samples / variant.speed, run.backend_as_predicted), run.origin))
    steps += [(step, "measured") for step in elsewhere if row.link is None]
    points: _Points = {}
    for step, origin in steps:
        at = step.layout
        if (
            at.batch_size == row.batch_size * row.accumulate
            and at.ranks_per_node == row.layout.ranks_per_node
        ):
            points.setdefault((step.variant, origin), []).append((at.nodes, 1000 * step.seconds))
    return points


def _draw_panel(axes: Any, file: str, rows: Sequence[PredictedRow], points: _Points) -> None:
    first = rows[0]
    lines = group_by(sorted(rows, key=lambda row: row.layout), lambda row: row.variant)
    measured = [line for line in lines if any(line[0].variant == backend for backend, _ in points)]
    advised = [line for line in lines if any(row.advised for row in line)]
    for line in measured or advised or lines[:_VARIANTS_DRAWN]:
        _draw_backend(axes, line, points)
    tested = [row.nodes for row in rows if not row.extrapolated]
    if tested and max(tested) < max(row.nodes for row in rows):
        axes.axvline(max(tested), color="0.4", linewidth=0.8, label=" extrapolated from here on")
    batch = f"batch {first.batch_size * first.accumulate}"
    node = f"{plural(first.layout.ranks_per_node, 'rank')} a node"
    title = ", ".join(filter(None, [first.model, first.link, batch, node]))
    axes.set_title(f"{plots.shorten(file, 50)}\n{plots.shorten(title, 50)}")
    axes.set_xscale("log", base=2)
    axes.set(xlabel="nodes", ylabel="step, ms", ylim=0)
    plots.plain_ticks(axes.xaxis)
    axes.legend(fontsize="small", ncols=2, **plots.LEGEND_BELOW)


def _draw_backend(axes: Any, rows: Sequence[PredictedRow], points: _Points) -> None:
    """Draw one backend's predictions as a line within their range, and its measured steps as dots."""
    name = rows[0].variant
    colour = plots.colour_of(name.partition(" ")[0])
    line, dot = (":_", "s") if "+" in name else ("--_", "o")  # further hosts share the backend's colour
    prefix = "" if name == UNNAMED else f"{name}, "
    is_tuned = any(row.bucket_mb not in (None, _USUAL_BUCKET_MB) for row in rows)
    label = prefix + ("predicted at its best bucket size" if is_tuned else "predicted")
    nodes = [row.nodes for row in rows]
    lows, highs = [row.step_ms_low for row in rows], [row.step_ms_high for row in rows]
    axes.fill_between(nodes, lows, highs, color=colour, alpha=0.15, linewidth=0)
    axes.vlines(nodes, lows, highs, color=colour, alpha=0.4)
    axes.plot(nodes, [row.step_ms for row in rows], line, color=colour, label=plots.shorten(label))
    for (backend, origin), measured in points.items():
        if backend == name:
            axes.plot(*zip(*measured, strict=True), dot, color=colour, label=plots.shorten(prefix + origin))
