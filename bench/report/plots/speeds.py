"""The plots of speed: scaling efficiency, bandwidth, and the split of a step.

Each has a panel for each workload. Where not all fit, those that compare the most are kept.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from bench.errors import as_typed, plural
from bench.records import Verdict
from bench.report.plots.figure import (
    LEGEND_BELOW,
    MOST_LEGEND_ENTRIES,
    MOST_PANELS,
    backend_order,
    colour_of,
    legend_labels,
    plain_ticks,
    saved_panels,
    telling_apart,
    wrapped,
)
from bench.report.runs import Repeats, Run, group_by
from bench.report.scaling import ALONG_A_LINE, Bandwidth, Efficiency, by_work, layouts

_MARKERS = "os^DvP"
_GREYS = {"data": "0.9", "forward": "0.75", "backward": "0.58", "optimizer": "0.35"}
Point = TypeVar("Point", Efficiency, Bandwidth)


def efficiency_curves(points: Sequence[Efficiency], path: Path) -> None:
    """Draw each backend's efficiency over the layouts, with its intervals."""
    panels = sorted(by_work(points), key=lambda panel: _priority([p.variant for p in panel]), reverse=True)
    del panels[MOST_PANELS:]
    runs = [max((point.run for point in panel), key=lambda run: run["paced_speed"] or 0) for panel in panels]
    titles = [
        f"{max(panel, key=lambda point: point.run.ranks).kind} scaling: {_describe(run)}"
        + "\nsome with link and pace slowed down alike" * any(p.run["link"] != run["link"] for p in panel)
        for panel, run in zip(panels, runs, strict=True)
    ]
    shown = [point for panel in panels for point in panel]
    places = {layout: place for place, layout in enumerate(layouts(_from_one_rank(shown)))}
    top = 1.05 * max(1, *(point.value.high for point in shown if point.value))
    with saved_panels(path, len(panels)) as figure:
        _set_titles(figure, titles, runs)
        for axes, panel in zip(figure.axes, panels, strict=True):
            axes.axhline(1, color="0.4", linewidth=0.8, label=" ideal")
            _draw_efficiencies(axes, panel, places)
            axes.set_xticks(list(places.values()), list(places))
            axes.set(xlabel="nodes \N{MULTIPLICATION SIGN} ranks on each", ylabel="efficiency")
            axes.set(xlim=(-0.4, len(places) - 0.6), ylim=(0, top))
            axes.legend(fontsize="small", ncols=2, **LEGEND_BELOW)


def _draw_efficiencies(axes: Any, panel: Sequence[Efficiency], places: Mapping[str, int]) -> None:
    """Draw a panel's lines, below the best that a lossless exchange can do there without further hosts."""
    known = (point for point in panel if point.limit and not point.run.further_hosts)
    best = {point.layout: point for point in sorted(known, key=lambda point: point.limit or 0)}
    label = " the wire's limit"
    for part in _stretches(list(best.values()), places):
        axes.plot([places[p.layout] for p in part], [p.limit for p in part], ":_", color="0.2", label=label)
        label = ""
    servers = ["servers"] if any(point.has_host_for_each_node for point in panel) else []
    lines = list(_lines(panel, lambda point: point.line, (*ALONG_A_LINE, *servers)))
    for number, (line, name, style) in enumerate(lines):
        judged = next((point.run for point in line if not point.run.is_lone_script), None)
        label = name + line[0].backend.removeprefix(line[0].run.backend)
        label = _with_verdict(label, judged) if judged else label
        dodge = 0.025 * (number - (len(lines) - 1) / 2)  # or equal figures would hide each other
        for part in _stretches(_from_one_rank(line), places):
            values = [(p.value.low, p.value.median, p.value.high) for p in part if p.value]
            low, middle, high = np.array(values).T
            x = [places[point.layout] + dodge for point in part]
            axes.errorbar(x, middle, [middle - low, high - middle], label=label, **style)
            label = ""


def _from_one_rank(points: Sequence[Efficiency]) -> list[Efficiency]:
    """Add the point of a script's baseline, which is where the curve of its own DDP starts."""
    if all(point.run.ranks > 1 for point in points):
        for point in points:
            if point.run["script"] and point.baseline and point.run["backend"] == "ddp":
                return [Efficiency(point.baseline, point.baseline), *points]
    return list(points)


def _stretches(line: Sequence[Efficiency], places: Mapping[str, int]) -> list[list[Efficiency]]:
    """Cut a line in two, so that nodes of one rank are not joined to larger ones."""
    ordered = sorted(line, key=lambda point: places[point.layout])
    return group_by(ordered, lambda point: point.run.ranks > point.run.nodes)


def bandwidth_curves(points: Sequence[Bandwidth], path: Path) -> None:
    """Draw each backend's bus bandwidth over the message sizes."""
    along = ("model.mb", "steps")
    panels = group_by(points, lambda point: point.run.key_without("backend", "servers", *along))
    panels = sorted(panels, key=len, reverse=True)[:MOST_PANELS]
    runs = [panel[0].run for panel in panels]
    titles = [f"{plural(run.ranks, 'rank')}: {_describe(run, with_size=False)}" for run in runs]
    top = 1.05 * max(point.busbw for panel in panels for point in panel)
    with saved_panels(path, len(panels)) as figure:
        _set_titles(figure, titles, runs)
        for axes, panel in zip(figure.axes, panels, strict=True):
            panel.sort(key=lambda point: point.run["model.mb"])
            for line, name, style in _lines(panel, lambda point: point.run.key_without(*along), along):
                run = line[0].run
                label = _with_verdict(f"{name}, {run.hosts} hosts" if run.hosts > 1 else name, run)
                sizes = [1e6 * point.run["model.mb"] for point in line]
                axes.plot(sizes, [point.busbw for point in line], label=label, **style)
            axes.set(xscale="log", xlabel="message size", ylabel="bus bandwidth, MB/s", ylim=(0, top))
            plain_ticks(axes.xaxis, "B")
            axes.legend(fontsize="small", ncols=2, **LEGEND_BELOW)


def step_splits(workloads: Sequence[Sequence[Repeats]], path: Path) -> None:
    """Draw each config's step as a bar: the compute in greys, and the exposed exchange in its colour."""
    from matplotlib.patches import Patch

    panels = [
        sorted(workload[:MOST_LEGEND_ENTRIES], key=lambda variant: backend_order(variant.first))
        for workload in sorted(workloads, key=_priority, reverse=True)[:MOST_PANELS]
    ]
    panels.sort(key=lambda panel: (panel[0].first.name_of("model"), panel[0].first.ranks))
    runs, most_bars = [panel[0].first for panel in panels], max(map(len, panels))
    with saved_panels(path, len(panels), height=1.7 + 0.36 * most_bars) as figure:
        _set_titles(figure, [f"{plural(run.ranks, 'rank')}: {_describe(run)}" for run in runs], runs)
        for axes, panel in zip(figure.axes, panels, strict=True):
            rows, left = range(len(panel)), np.zeros(len(panel))
            colours = [colour_of(variant.first.name_of("backend")) for variant in panel]
            for phase in (*_GREYS, "exchange"):
                widths = [1000 * variant.phases[phase] for variant in panel]
                axes.barh(rows, widths, left=left, color=_GREYS.get(phase, colours))
                left = left + widths
            names = legend_labels([variant.first for variant in panel])
            for row, variant in enumerate(panel):
                caveat = "" if variant.caveat in ("", Verdict.DIFFERENT) else f"\n({variant.caveat})"
                names[row] += f": {variant.verdict}{caveat}"
            axes.set_yticks(rows, names, fontsize="small")
            # Panels of one task share their scale.
            alike = (v for other in panels for v in other if v.first.task == panel[0].first.task)
            longest = max(sum(variant.phases.values()) for variant in alike)
            axes.set(xlabel="ms", xlim=(0, 1050 * longest), ylim=(most_bars - 0.5, -0.5))
            axes.grid(False, axis="y")
        handles = [Patch(color=grey, label=phase) for phase, grey in _GREYS.items()]
        handles.append(Patch(color="C0", label="exposed exchange, in the backend's colour"))
        figure.legend(handles=handles, loc="outside upper center", ncols=5, fontsize="small")


def _set_titles(figure: Any, titles: Sequence[str], runs: Sequence[Run]) -> None:
    """Title each panel. Equal titles get a further line, with what differs between their runs."""
    differences = telling_apart(runs, titles, "backend", "nodes", "label")
    for axes, title, overrides in zip(figure.axes, titles, differences, strict=True):
        lines = filter(None, [*title.split("\n"), " ".join(overrides)])
        axes.set_title("\n".join(wrapped(line, 44) for line in lines), fontsize="medium")


def _lines(
    points: Sequence[Point], line_of: Callable[[Point], str], unnamed: Sequence[str]
) -> Iterator[tuple[list[Point], str, dict[str, str]]]:
    """Yield each line's points, name and style. A backend's lines differ in marker, and lossy is hollow."""
    lines = group_by(points, line_of)[:MOST_LEGEND_ENTRIES]
    lines.sort(key=lambda line: backend_order(line[0].run))
    drawn: list[str] = []
    for line, name in zip(lines, legend_labels([line[0].run for line in lines], *unnamed), strict=True):
        backend = line[0].run.name_of("backend")
        marker = _MARKERS[drawn.count(backend) % len(_MARKERS)]
        fill = "none" if line[0].run.record.verdict == Verdict.APPROXIMATE else "full"
        yield line, name, {"color": colour_of(backend), "marker": marker, "fillstyle": fill}
        drawn.append(backend)


def _describe(run: Run, with_size: bool = True) -> str:
    link = f", {as_typed(run['link'])}" if run["link"] else ""
    delay = f", {run['link_delay']}" if run["link_delay"] else ""
    size = f" of {run['model.mb']:g} MB" if with_size and run["model.mb"] else ""
    return f"{run.name_of('model')}{size}{link}{delay}\n({run.origin})"


def _priority(variants: Sequence[Repeats]) -> tuple[int, int, int]:
    """Return a panel's claim to a place: first by its speeds with an interval, then by its usable ones."""
    usable = [variant for variant in variants if not variant.caveat]
    return sum(len(variant.runs) > 1 for variant in usable), len(usable), len(variants)


def _with_verdict(name: str, run: Run) -> str:
    verdict = run.record.verdict
    return f"{name} ({verdict})" if verdict in (Verdict.APPROXIMATE, Verdict.UNCHECKED) else name
