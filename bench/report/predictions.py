"""Predictions with their ranges: as tables, and drawn beside the runs that were measured."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from bench.errors import plural
from bench.records.predictions import UNNAMED, Layout, Measurement, PredictedRow
from bench.report import plots
from bench.report.runs import Repeats, group_by
from bench.report.statistics import Estimate
from bench.report.table import Format, Row, Table, format_speed

FORMATS: dict[str, Format] = {
    "step ms": ",.1f",
    "samples/s": format_speed,
    "held MB": ",.0f",
    "bucket MiB": "g",
}
_VARIANTS_DRAWN = 3  # where none was measured or advised
_USUAL_BUCKET_MB = 25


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
    shown = ({name: value for name, value in cells(row).items() if name != "model"} for row in rows)
    return Table(shown, FORMATS | {"efficiency": ".0%"}).without_empty_columns()


def grids(rows: Sequence[PredictedRow]) -> Iterator[tuple[str, Table]]:
    """For each link and layout, a line a backend."""
    for of_link in group_by(rows, lambda row: row.link):
        lines = (
            {key: cells(row)[key] for key in ("nodes", "ranks", "batch", "backend", "bucket MiB", "step ms")}
            | {"samples/s": row.samples_per_second, "efficiency": row.efficiency, "held MB": row.held_mb}
            | {"origin": cells(row)["origin"]}
            for row in of_link
        )
        title = f"With the link {of_link[0].link or 'measured'}"
        yield title, Table(lines, FORMATS | {"efficiency": ".0%"}).without_empty_columns()


def draw(
    files: Mapping[str, Sequence[PredictedRow]],
    variants: Sequence[Repeats],
    elsewhere: Sequence[Measurement],
    path: Path,
) -> None:
    """A panel for each file, link, batch and size of node. `elsewhere` was measured by another framework."""
    panels = [
        _Panel(name, rows, variants, elsewhere)
        for name, of_file in files.items()
        for rows in group_by(of_file, lambda r: (r.link, r.batch_size, r.accumulate, r.layout.ranks_per_node))
    ]
    panels.sort(key=lambda panel: (not panel.points, -len({row.nodes for row in panel.rows})))
    panels = panels[: plots.MOST_PANELS]
    lines = -(-len(panels) // 2)
    with plots.saved_figure(path, 11 if len(panels) > 1 else 8, 5 * lines) as figure:
        for number, panel in enumerate(panels, 1):
            panel.draw(figure.add_subplot(lines, min(len(panels), 2), number))


class _Panel:
    def __init__(
        self,
        name: str,
        rows: Sequence[PredictedRow],
        variants: Sequence[Repeats],
        elsewhere: Sequence[Measurement],
    ) -> None:
        self._name, self._first = name, rows[0]
        self.rows = sorted(rows, key=lambda row: (row.nodes, row.ranks))
        # By backend and origin: each one's nodes and milliseconds.
        self.points: dict[tuple[str, str], list[tuple[int, float]]] = {}
        for variant in variants:
            run, sizes = variant.first, variant.first.config.ranks_per_node
            layout = Layout(len(sizes), run.ranks, run.config.samples_per_step // run.ranks)
            is_alike = run["model"] == self._first.model and run.fields.get("link") in (
                None,
                self._first.link,
            )
            if is_alike and run.hosts > 1 and not variant.caveat and self._has(layout):
                point = len(sizes), 1000 * run.config.samples_per_step / variant.speed
                self.points.setdefault((run.backend_as_predicted, run.origin), []).append(point)
        for step in elsewhere if self._first.link is None else ():
            if self._has(step.layout):
                point = step.layout.nodes, 1000 * step.seconds
                self.points.setdefault((step.variant, "measured"), []).append(point)

    def _has(self, layout: Layout) -> bool:
        first = self._first
        same_batch = layout.batch_size == first.batch_size * first.accumulate
        return same_batch and layout.ranks_per_node == first.layout.ranks_per_node

    def draw(self, axes: Any) -> None:
        by_variant = {rows[0].variant: rows for rows in group_by(self.rows, lambda row: row.variant)}
        measured = [name for name in by_variant if any(name == backend for backend, _ in self.points)]
        advised = [name for name, rows in by_variant.items() if any(row.advised for row in rows)]
        for name in measured or advised or list(by_variant)[:_VARIANTS_DRAWN]:
            rows, colour = by_variant[name], plots.colour_of(name.partition(" ")[0])
            nodes, steps = [row.nodes for row in rows], [row.step_ms for row in rows]
            lows, highs = [row.step_ms_low for row in rows], [row.step_ms_high for row in rows]
            is_tuned = any(row.bucket_mb not in (None, _USUAL_BUCKET_MB) for row in rows)
            label, prefix = (
                "predicted" + " at its best bucket size" * is_tuned,
                "" if name == UNNAMED else f"{name}, ",
            )
            axes.fill_between(nodes, lows, highs, color=colour, alpha=0.15, linewidth=0)
            axes.vlines(nodes, lows, highs, color=colour, alpha=0.4)
            dashes = ":" if "+" in name else "--"
            axes.plot(nodes, steps, dashes, marker="_", color=colour, label=plots.shorten(prefix + label))
            for (backend, origin), points in self.points.items():
                if backend == name:
                    style = {"color": colour, "label": plots.shorten(prefix + origin)}
                    axes.plot(*zip(*points, strict=True), "s" if "+" in name else "o", **style)
        tested = [row.nodes for row in self.rows if not row.extrapolated]
        if tested and max(tested) < self.rows[-1].nodes:
            axes.axvline(max(tested), color="0.4", linewidth=0.8, label=" extrapolated from here on")
        first = self._first
        what = ", ".join(
            filter(None, [first.model, first.link, f"batch {first.batch_size * first.accumulate}"])
        )
        title = f"{what}, {plural(first.layout.ranks_per_node, 'rank')} a node"
        axes.set_title(f"{plots.shorten(self._name, 50)}\n{plots.shorten(title, 50)}")
        axes.set_xscale("log", base=2)
        axes.set(xlabel="nodes", ylabel="step, ms", ylim=0)
        plots.plain_ticks(axes.xaxis)
        axes.legend(fontsize="small", ncols=2, **plots.LEGEND_BELOW)
