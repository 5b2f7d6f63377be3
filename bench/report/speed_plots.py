"""Efficiency, bandwidth, and the split of a step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bench.errors import as_typed, plural
from bench.records import Verdict
from bench.report import plots
from bench.report.bandwidth import Bandwidth
from bench.report.efficiency import Efficiency
from bench.report.plots import MOST_LEGEND_ENTRIES, MOST_PANELS, colour_of, shorten
from bench.report.runs import Repeats, Run, group_by

Point = TypeVar("Point", Efficiency, Bandwidth)
_MARKERS = "os^DvP"
_GREYS = {"data": "0.9", "forward": "0.75", "backward": "0.58", "optimizer": "0.35"}


def efficiency_curves(points: Sequence[Efficiency], path: Path) -> None:
    panels = group_by(points, lambda p: (id(p.baseline), repr([p.run["link"], p.run["link_delay"]])))
    panels.sort(key=lambda panel: _priority([point.variant for point in panel]), reverse=True)
    panels = panels[:MOST_PANELS]
    runs = [panel[0].run for panel in panels]
    titles = [f"{panel[0].kind} scaling:{_title(run)}" for panel, run in zip(panels, runs, strict=True)]
    with _grid(path, titles, runs) as (_, grid):
        for axes, panel in zip(grid, panels, strict=True):
            axes.axhline(1, color="0.4", linewidth=0.8, label=" ideal")
            lines = _lines(panel, ("nodes", "backend.settings"), unnamed=("nodes", "nproc_per_node"))
            for number, (line, name, style) in enumerate(lines):
                line.sort(key=lambda point: point.run.ranks)
                values = [point.value for point in line if point.value]
                if (each := max(line[0].run.config.ranks_per_node)) > 1:
                    name += f", {each} a node"
                dodge = 1 + 0.016 * (number - len(lines) / 2)  # or equal figures would hide each other
                axes.errorbar(
                    [point.run.ranks * dodge for point in line],
                    [value.median for value in values],
                    [[v.median - v.low for v in values], [v.high - v.median for v in values]],
                    label=_with_verdict(name, line[0].run),
                    **style,
                )
            ticks = sorted({point.run.ranks for point in panel})
            axes.set(xscale="log", xlabel="ranks", ylabel="efficiency")
            axes.set(xticks=ticks, xlim=(ticks[0] / 1.15, ticks[-1] * 1.15))
            axes.set_ylim(0, max(1.05, axes.get_ylim()[1]))
            plots.plain_ticks(axes.xaxis)
            axes.legend(fontsize="small", ncols=2, **plots.LEGEND_BELOW)


def bandwidth_curves(points: Sequence[Bandwidth], path: Path) -> None:
    panels = group_by(points, lambda p: p.run.key_without("backend", "model.mb", "steps", "servers"))
    panels = sorted(panels, key=len, reverse=True)[:MOST_PANELS]
    runs = [panel[0].run for panel in panels]
    titles = [f"{plural(run.ranks, 'rank')}:{_title(run, with_size=False)}" for run in runs]
    with _grid(path, titles, runs) as (_, grid):
        for axes, panel in zip(grid, panels, strict=True):
            panel.sort(key=lambda point: point.run["model.mb"])
            for line, name, style in _lines(panel, ("model.mb", "steps"), unnamed=("model.mb", "steps")):
                if (run := line[0].run).hosts > 1:
                    name += f", {run.hosts} hosts"
                sizes = [1e6 * point.run["model.mb"] for point in line]
                axes.plot(sizes, [point.busbw for point in line], label=_with_verdict(name, run), **style)
            axes.set(xscale="log", xlabel="message size", ylabel="bus bandwidth, MB/s", ylim=0)
            plots.plain_ticks(axes.xaxis, "B")
            axes.legend(fontsize="small", ncols=2, **plots.LEGEND_BELOW)


def step_splits(panels: Sequence[Sequence[Repeats]], path: Path) -> None:
    """The exposed exchange is in the backend's colour, and the compute in greys."""
    from matplotlib.patches import Patch

    panels = sorted(panels, key=_priority, reverse=True)[:MOST_PANELS]
    panels = [panel[:MOST_LEGEND_ENTRIES] for panel in panels]
    runs = [panel[0].first for panel in panels]
    titles = [f"{plural(run.ranks, 'rank')}:{_title(run)}" for run in runs]
    with _grid(path, titles, runs, height=1.7 + 0.36 * max(map(len, panels))) as (figure, grid):
        for axes, panel in zip(grid, panels, strict=True):
            rows, left = range(len(panel)), np.zeros(len(panel))
            colours = [colour_of(variant.first["backend"]) for variant in panel]
            for phase in (*_GREYS, "exchange"):
                widths = [1000 * variant.phases[phase] for variant in panel]
                axes.barh(rows, widths, left=left, color=_GREYS.get(phase, colours))
                left = left + widths
            names = plots.legend_labels([variant.first for variant in panel])
            axes.set_yticks(rows, list(map(_bar_label, names, panel)), fontsize="small")
            axes.set(xlabel="ms", ylim=(len(panel) - 0.5, -0.5))
            axes.title.set_fontsize("medium")
            axes.grid(False, axis="y")
        handles = [Patch(color=grey, label=phase) for phase, grey in _GREYS.items()]
        handles.append(Patch(color="C0", label="exposed exchange, in the backend's colour"))
        figure.legend(handles=handles, loc="outside upper center", ncols=5, fontsize="small")


@contextmanager
def _grid(path: Path, titles: list[str], runs: Sequence[Run], height: float = 5) -> Iterator[tuple[Any, Any]]:
    """A figure and its axes, in two columns. Equal titles get a line with what differs between their runs."""
    count, rows = len(titles), -(-len(titles) // 2)
    with plots.saved_figure(path, 11 if count > 1 else 8, height * rows) as figure:
        grid = [figure.add_subplot(rows, min(count, 2), number + 1) for number in range(count)]
        for alike in group_by(range(count), titles.__getitem__):
            same_title = [runs[n] for n in alike]
            differences = plots.distinguishing_overrides(same_title, "backend", "nodes", "label")
            for n, overrides in zip(alike, differences, strict=True):
                second_line = f"\n{shorten(' '.join(overrides), 48)}" if overrides else ""
                grid[n].set_title(titles[n] + second_line)
        yield figure, grid


def _lines(
    points: Sequence[Point], along: Sequence[str], unnamed: Sequence[str]
) -> list[tuple[list[Point], str, dict[str, str]]]:
    """Points that differ only in the keys `along` make a line. Returns each with its name and style.

    Several ranks a node are squares, a backend's further lines get other markers, and lossy is hollow.
    """
    lines = group_by(points, lambda point: point.run.key_without(*along))[:MOST_LEGEND_ENTRIES]
    runs = [line[0].run for line in lines]
    kinds = [(run["backend"], max(run.config.ranks_per_node) > 1) for run in runs]
    styles = [
        {
            "color": colour_of(run["backend"]),
            "marker": _MARKERS[(2 * kinds[:number].count(kind) + kind[1]) % len(_MARKERS)],
            "fillstyle": "none" if run.record.verdict == Verdict.APPROXIMATE else "full",
        }
        for number, (run, kind) in enumerate(zip(runs, kinds, strict=True))
    ]
    return list(zip(lines, plots.legend_labels(runs, *unnamed), styles, strict=True))


def _title(run: Run, with_size: bool = True) -> str:
    link = f", {as_typed(run['link'])}" if run["link"] else ""
    delay = f", {run['link_delay']}" if run["link_delay"] else ""
    size = f" of {run['model.mb']:g} MB" if with_size and run["model.mb"] else ""
    return f"{shorten(run['model'])}{size}{shorten(link + delay)[1:]}\n({run.origin})"


def _priority(variants: Sequence[Repeats]) -> tuple[int, int, int]:
    """Where not all panels fit, speeds with an interval come first, then those that mean something."""
    usable = [variant for variant in variants if not variant.caveat]
    return sum(len(variant.runs) > 1 for variant in usable), len(usable), len(variants)


def _with_verdict(name: str, run: Run) -> str:
    verdict = run.record.verdict
    return f"{name} ({verdict})" if verdict in (Verdict.APPROXIMATE, Verdict.UNCHECKED) else name


def _bar_label(name: str, variant: Repeats) -> str:
    label = f"{name}: {variant.verdict}"
    return label if variant.caveat in ("", Verdict.DIFFERENT) else f"{label}\n({variant.caveat})"
