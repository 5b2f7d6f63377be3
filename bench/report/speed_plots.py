"""Efficiency, bandwidth, and the split of a step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bench.errors import as_typed, plural
from bench.records import Verdict
from bench.report import plots
from bench.report.bandwidth import Bandwidth
from bench.report.efficiency import ALONG_A_LINE, Efficiency, by_work, layouts
from bench.report.plots import MOST_LEGEND_ENTRIES, MOST_PANELS, colour_of
from bench.report.runs import Repeats, Run, group_by

Point = TypeVar("Point", Efficiency, Bandwidth)
_MARKERS = "os^DvP"
_GREYS = {"data": "0.9", "forward": "0.75", "backward": "0.58", "optimizer": "0.35"}


def efficiency_curves(points: Sequence[Efficiency], path: Path) -> None:
    panels = by_work(points)
    panels.sort(key=lambda panel: _priority([point.variant for point in panel]), reverse=True)
    panels = panels[:MOST_PANELS]
    runs = [max((point.run for point in panel), key=lambda run: run["paced_speed"] or 0) for panel in panels]
    titles = [
        f"{panel[0].kind} scaling:{_title(run)}"
        + "\nsome with link and pace slowed down alike" * any(p.run["link"] != run["link"] for p in panel)
        for panel, run in zip(panels, runs, strict=True)
    ]
    with _grid(path, titles, runs) as (_, grid):
        shown = [point for panel in panels for point in panel]
        places = {layout: place for place, layout in enumerate(layouts(shown))}
        top = 1.05 * max(1, *(point.value.high for point in shown if point.value))
        for axes, panel in zip(grid, panels, strict=True):
            axes.axhline(1, color="0.4", linewidth=0.8, label=" ideal")
            _draw_limit(axes, panel, places)
            unnamed = (*ALONG_A_LINE, *["servers"] * any(p.has_host_for_each_node for p in panel))
            lines = _lines(panel, lambda point: point.line, unnamed)
            for number, (line, name, style) in enumerate(lines):
                name += line[0].backend.removeprefix(line[0].run.backend) + _with_verdict("", line[0].run)
                dodge = 0.025 * (number - (len(lines) - 1) / 2)  # or equal figures would hide each other
                for part in _stretches(line, places):
                    values = [point.value for point in part if point.value]
                    axes.errorbar(
                        [places[point.layout] + dodge for point in part],
                        [value.median for value in values],
                        [[v.median - v.low for v in values], [v.high - v.median for v in values]],
                        label=name,
                        **style,
                    )
                    name = ""
            axes.set_xticks(list(places.values()), list(places))
            axes.set(xlabel="nodes \N{MULTIPLICATION SIGN} ranks on each", ylabel="efficiency")
            axes.set(xlim=(-0.4, len(places) - 0.6), ylim=(0, top))
            axes.legend(fontsize="small", ncols=2, **plots.LEGEND_BELOW)


def _draw_limit(axes: Any, panel: Sequence[Efficiency], places: Mapping[str, int]) -> None:
    """At each layout, the best that a lossless exchange can do without further hosts."""
    known = (point for point in panel if point.limit and not point.run.further_hosts)
    best = {point.layout: point for point in sorted(known, key=lambda point: point.limit or 0)}
    for number, part in enumerate(_stretches(list(best.values()), places)):
        style = {
            "color": "0.2",
            "linestyle": ":",
            "marker": "_",
            "label": "" if number else " the wire's limit",
        }
        axes.plot([places[point.layout] for point in part], [point.limit for point in part], **style)


def _stretches(line: Sequence[Efficiency], places: Mapping[str, int]) -> list[list[Efficiency]]:
    """Nodes of one rank are not joined to larger ones."""
    ordered = sorted(line, key=lambda point: places[point.layout])
    return group_by(ordered, lambda point: max(point.run.config.ranks_per_node) > 1)


def bandwidth_curves(points: Sequence[Bandwidth], path: Path) -> None:
    panels = group_by(points, lambda p: p.run.key_without("backend", "model.mb", "steps", "servers"))
    panels = sorted(panels, key=len, reverse=True)[:MOST_PANELS]
    runs = [panel[0].run for panel in panels]
    titles = [f"{plural(run.ranks, 'rank')}:{_title(run, with_size=False)}" for run in runs]
    with _grid(path, titles, runs) as (_, grid):
        for axes, panel in zip(grid, panels, strict=True):
            panel.sort(key=lambda point: point.run["model.mb"])
            along = ("model.mb", "steps")
            for line, name, style in _lines(panel, lambda p: p.run.key_without("model.mb", "steps"), along):
                if (run := line[0].run).hosts > 1:
                    name += f", {run.hosts} hosts"
                sizes = [1e6 * point.run["model.mb"] for point in line]
                axes.plot(sizes, [point.busbw for point in line], label=_with_verdict(name, run), **style)
            axes.set(xscale="log", xlabel="message size", ylabel="bus bandwidth, MB/s")
            axes.set_ylim(0, 1.05 * max(point.busbw for panel in panels for point in panel))
            plots.plain_ticks(axes.xaxis, "B")
            axes.legend(fontsize="small", ncols=2, **plots.LEGEND_BELOW)


def step_splits(panels: Sequence[Sequence[Repeats]], path: Path) -> None:
    """The exposed exchange is in the backend's colour, and the compute in greys."""
    from matplotlib.patches import Patch

    panels = sorted(panels, key=_priority, reverse=True)[:MOST_PANELS]
    panels = [
        sorted(panel[:MOST_LEGEND_ENTRIES], key=lambda v: plots.backend_order(v.first)) for panel in panels
    ]
    panels.sort(key=lambda panel: (panel[0].first.name_of("model"), panel[0].first.ranks))
    runs = [panel[0].first for panel in panels]
    titles = [f"{plural(run.ranks, 'rank')}:{_title(run)}" for run in runs]
    with _grid(path, titles, runs, height=1.7 + 0.36 * max(map(len, panels))) as (figure, grid):
        for axes, panel in zip(grid, panels, strict=True):
            rows, left = range(len(panel)), np.zeros(len(panel))
            colours = [colour_of(variant.first.name_of("backend")) for variant in panel]
            for phase in (*_GREYS, "exchange"):
                widths = [1000 * variant.phases[phase] for variant in panel]
                axes.barh(rows, widths, left=left, color=_GREYS.get(phase, colours))
                left = left + widths
            names = plots.legend_labels([variant.first for variant in panel])
            axes.set_yticks(rows, list(map(_bar_label, names, panel)), fontsize="small")
            rivals = (v for other in panels for v in other if v.first.task == panel[0].first.task)
            axes.set(xlabel="ms", xlim=(0, 1050 * max(sum(variant.phases.values()) for variant in rivals)))
            axes.set_ylim(max(map(len, panels)) - 0.5, -0.5)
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
                lines = filter(None, [*titles[n].split("\n"), " ".join(overrides)])
                grid[n].set_title("\n".join(plots.wrapped(line, 44) for line in lines), fontsize="medium")
        yield figure, grid


def _lines(
    points: Sequence[Point], line_of: Callable[[Point], str], unnamed: Sequence[str]
) -> list[tuple[list[Point], str, dict[str, str]]]:
    """Each with its name and style. A backend's further lines get other markers, and lossy is hollow."""
    lines = group_by(points, line_of)[:MOST_LEGEND_ENTRIES]
    lines.sort(key=lambda line: plots.backend_order(line[0].run))
    runs = [line[0].run for line in lines]
    kinds = [run.name_of("backend") for run in runs]
    styles = [
        {
            "color": colour_of(run.name_of("backend")),
            "marker": _MARKERS[kinds[:number].count(kind) % len(_MARKERS)],
            "fillstyle": "none" if run.record.verdict == Verdict.APPROXIMATE else "full",
        }
        for number, (run, kind) in enumerate(zip(runs, kinds, strict=True))
    ]
    return list(zip(lines, plots.legend_labels(runs, *unnamed), styles, strict=True))


def _title(run: Run, with_size: bool = True) -> str:
    link = f", {as_typed(run['link'])}" if run["link"] else ""
    delay = f", {run['link_delay']}" if run["link_delay"] else ""
    size = f" of {run['model.mb']:g} MB" if with_size and run["model.mb"] else ""
    return f" {run.name_of('model')}{size}{link}{delay}\n({run.origin})"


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
