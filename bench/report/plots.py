"""The plots of runs and checks: first what they share, then losses, errors and speeds.

Every plot is drawn inside `saved_figure`, with each backend in its `colour_of`. matplotlib and seaborn are
imported only then: workers are forked from this process, and would each count their 60 MB as theirs.
A plot of speed has a panel for each workload. Where not all fit, those that compare the most are kept.
"""

import colorsys
import io
import math
import textwrap
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd

from bench.errors import as_typed, plural
from bench.records import Verdict
from bench.report.checks import Check
from bench.report.runs import Repeats, Run, group_by, varying_keys
from bench.report.scaling import ALONG_A_LINE, Bandwidth, Efficiency, by_work, layouts
from bench.report.table import one_line

MOST_LEGEND_ENTRIES = 20
MOST_PANELS = 6
DASHES = ("-", "--", "-.", ":")
LEGEND_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "frameon": False}
# Backends are drawn in this order. The first have the colours of seaborn's colour-blind palette, and as that
# has only ten, Horovod and the sharded ones have Paul Tol's red, indigo, olive and wine.
_IN_THE_PALETTE = ["ddp", "allreduce", "byteps", "byteps_optimizer", "byteps_ddp", "ddp_fp16", "bucketed"]
_IN_THE_PALETTE += ["serial", "ddp_powersgd"]
_COLOURS = {backend: f"C{number}" for number, backend in enumerate(_IN_THE_PALETTE)}
_COLOURS |= {"horovod": "#cc3311", "fsdp": "#332288", "zero": "#999933", "deepspeed": "#882255"}
# For the user's own: the palette's last colour, black, and Paul Tol's purple, green and rose.
_FOR_OWN = ("C9", "#000000", "#aa4499", "#117733", "#cc6677")
_own_backends: dict[str, int] = {}

_MOST_POINTS = 500  # of a loss curve
# In letters: what fits across a figure of loss curves, and what a legend's entry needs beside its name.
_WIDTH, _HANDLE = 125, 9
_BAND = "0.78"
_PLAIN: dict[str, Any] = {"linestyle": "-", "linewidth": 0.8}
_DIFFERENT: dict[str, Any] = {"linestyle": ":", "linewidth": 1.4}
_INJECTED: dict[str, Any] = {"linestyle": "--", "linewidth": 1}
_LOG_AXIS_RANGE = (1e-30, 1e30)  # it overflows long before a float does
_FLOAT32_ROUNDING = 1e-7
_MARKERS = "os^DvP"
_GREYS = {"data": "0.9", "forward": "0.75", "backward": "0.58", "optimizer": "0.35"}
Point = TypeVar("Point", Efficiency, Bandwidth)


@contextmanager
def saved_figure(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yield a matplotlib figure of that many inches in the project's style, and then save it."""
    import seaborn as sns
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    # A user's label is text, even with two dollar signs in it.
    style = sns.axes_style("whitegrid") | {"text.parse_math": False}
    with rc_context(style), sns.color_palette("colorblind"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(width, height), layout="constrained")
        yield figure
        figure.savefig(path, dpi=110)


@contextmanager
def saved_panels(path: Path, count: int, height: float = 5) -> Iterator[Any]:
    """Yield a figure whose `axes` are that many panels, in two columns, and then save it."""
    rows = math.ceil(count / 2)
    with saved_figure(path, 11 if count > 1 else 8, height * rows) as figure:
        for number in range(count):
            figure.add_subplot(rows, min(count, 2), number + 1)
        yield figure


def with_palette(plot: Path, kind: str = "PNG") -> bytes:
    """Return the image in 256 colours, which takes a third of the bytes as a PNG and a fifth as a WebP."""
    from PIL import Image

    with Image.open(plot) as image, io.BytesIO() as content:
        fewer = image.convert("RGB").quantize(method=Image.Quantize.FASTOCTREE)
        # White has been averaged with the shades near it.
        fewer.putpalette([255 if level > 250 else level for level in fewer.getpalette() or ()])
        fewer.save(content, kind, lossless=True)
        return content.getvalue()


def plain_ticks(axis: Any, unit: str = "") -> None:
    """Label a log axis with plain numbers. Its own labels are mathematics, which `saved_figure` turns off."""
    from matplotlib.ticker import EngFormatter, NullFormatter

    axis.set_major_formatter(EngFormatter(unit) if unit else "{x:g}")
    axis.set_minor_formatter(NullFormatter())


def colour_of(backend: str) -> str:
    """Return a backend's colour. The user's own gets the next free one when first drawn, and keeps it."""
    if backend in _COLOURS:
        return _COLOURS[backend]
    number = _own_backends.setdefault(backend, len(_own_backends))
    if number < len(_FOR_OWN):
        return _FOR_OWN[number]
    # Steps of the golden ratio never come back to a hue.
    levels = colorsys.hls_to_rgb(number * 0.618 % 1, 0.4, 0.7)
    return "#" + "".join(f"{round(255 * level):02x}" for level in levels)


def backend_order(run: Run) -> tuple[int, str]:
    """Return a sort key that gives backends the same order in every panel."""
    name = run.own_strategy or run["backend"]
    return [*_COLOURS, name].index(name), run.backend


def shorten(text: str, longest: int = 60) -> str:
    """Fit a name into a legend, with a space in front, since a legend hides one that begins with `_`."""
    return " " + one_line(text if len(text) <= longest else text[: longest - 1] + "…")


def wrapped(text: str, width: int) -> str:
    """Fit a title into three lines at most."""
    return textwrap.fill(one_line(text), width, max_lines=3, placeholder=" …", break_on_hyphens=False)


def telling_apart(runs: Sequence[Run], names: Sequence[str], *ignored: str) -> list[list[str]]:
    """Return each run's overrides that differ from those of others with its name, but for these keys."""
    keys = {}
    for alike in group_by(range(len(runs)), names.__getitem__):
        varying = varying_keys([runs[number].fields for number in alike], *ignored)
        keys[names[alike[0]]] = [key for key in varying if key.partition(".")[0] not in ignored]
    return [
        [f"{key.removesuffix('.name')}={as_typed(run[key])}" for key in keys[name] if run[key]]
        for run, name in zip(runs, names, strict=True)
    ]


def legend_labels(runs: Sequence[Run], *ignored: str) -> list[str]:
    """Return each run's backend and label, and whatever else sets it apart from others with those."""
    names = [" ".join(filter(None, [run.backend, run["label"]])) for run in runs]
    overrides = telling_apart(runs, names, *ignored)
    return [shorten(" ".join([name, *own])) for name, own in zip(names, overrides, strict=True)]


def loss_curves(runs: Sequence[Run], path: Path) -> None:
    """Draw the plot that ends a run or a sweep."""
    one_each = len({run.name_of("backend") for run in runs}) == len(runs)
    losses, xlabel = _losses(runs)
    with saved_figure(path, 8, 4.5) as figure:
        axes = figure.subplots()
        for number, (run, loss) in enumerate(zip(runs, losses, strict=True)):
            axes.plot(
                loss,
                # Identical runs lie on top of each other; the dashes let each show.
                linestyle=DASHES[number % len(DASHES)],
                marker="o" if len(loss) == 1 else "",
                linewidth=1.2,
                color=colour_of(run.name_of("backend")) if one_each else None,
                label=f"{shorten(run.name)}: {run.record.verdict}",
            )
        title = wrapped(", ".join(dict.fromkeys(run.task for run in runs)), 80)
        axes.set(xlabel=xlabel, ylabel="training loss", title=title)
        if len(runs) <= MOST_LEGEND_ENTRIES:
            axes.legend(fontsize="small")


def curves_over_bands(groups: Mapping[str, Sequence[Run]], path: Path) -> None:
    """Draw each titled group's loss curves, and beside them their distance from the reference.

    A group is one computation. Its `serial` runs differ only in summation order, and make a grey band.
    """
    with saved_figure(path, 11, 1) as figure:
        handles = _legend(groups.values())
        columns = min(len(handles), _WIDTH // (_HANDLE + max(map(len, handles))))
        heights = [0.2 + 0.22 * math.ceil(len(handles) / columns), *[2.4] * len(groups)]
        figure.set_figheight(sum(heights))
        key, *rows = figure.subfigures(len(heights), height_ratios=heights)
        key.legend(handles.values(), handles, loc="center", ncols=columns, frameon=False)
        for row, (title, runs) in zip(rows, groups.items(), strict=True):
            losses, xlabel = _losses(runs)
            references = [loss for run, loss in zip(runs, losses, strict=True) if _is_reference(run)]
            # Without a reference, the least doubtful run serves.
            doubts = [(run.record.is_different, run.has_injected_mistake) for run in runs]
            best = doubts.index(min(doubts))
            middle = pd.concat(references or [losses[best]], axis=1).median(axis=1)
            distances = [loss - middle for loss in losses]
            panels = {"training loss": losses}
            if any(distance.abs().max() > 0 for distance in distances):
                name = "serial" if references else shorten(runs[best].backend, 16).strip()
                panels[f"minus {name}"] = distances
            elif len(runs) > 1:
                title += f": {len(runs)} equal curves"
            row.suptitle(wrapped(title, _WIDTH), fontsize="medium")
            for number, (ylabel, curves) in enumerate(panels.items(), 1):
                axes = row.add_subplot(1, len(panels), number, xlabel=xlabel, ylabel=ylabel)
                _draw_curves(axes, runs, curves)


def _losses(runs: Sequence[Run]) -> tuple[list[pd.Series], str]:
    """Return the curves and the name of their axis. Long ones become means over a few steps, as it says."""
    every = [run.steps["loss"] for run in runs]
    width = math.ceil(max(1, *map(len, every)) / _MOST_POINTS)
    means = [loss.groupby(loss.index // width * width).mean() for loss in every]
    return means, f"step (means of {width})" if width > 1 else "step"


def _is_reference(run: Run) -> bool:
    return run["backend"] == "serial" and not run.has_injected_mistake


def _has_band(runs: Sequence[Run]) -> bool:
    return sum(map(_is_reference, runs)) > 1


def _line_style(run: Run) -> dict[str, Any]:
    colour = {"color": colour_of(run.name_of("backend"))}
    if run.has_injected_mistake:
        return _INJECTED | colour
    return (_DIFFERENT if run.record.is_different else _PLAIN) | colour


def _legend(groups: Iterable[Sequence[Run]]) -> dict[str, Any]:
    """Return the handles by name. Injected mistakes share one, since they say nothing of their backends."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    backends, others = {}, dict[str, Any]()
    for runs in groups:
        for run in sorted(runs, key=backend_order):
            name, style = shorten(run.backend_and_release), _line_style(run)
            if _is_reference(run) and _has_band(runs):
                others[" band of serial runs"] = Patch(color=_BAND)
            elif run.has_injected_mistake:
                backends[name] = Line2D([], [], **style | _PLAIN)
                others[" with a mistake injected"] = Line2D([], [], color="0.3", **_INJECTED)
            else:
                backends[f"{name}: different" if run.record.is_different else name] = Line2D([], [], **style)
    return backends | others


def _draw_curves(axes: Any, runs: Sequence[Run], losses: Sequence[pd.Series]) -> None:
    curves = list(zip(runs, losses, strict=True))
    if _has_band(runs):
        band = pd.concat([loss for run, loss in curves if _is_reference(run)], axis=1)
        axes.fill_between(band.index, band.min(axis=1), band.max(axis=1), color=_BAND)
        curves = [(run, loss) for run, loss in curves if not _is_reference(run)]
    for run, loss in curves:
        axes.plot(loss, marker="o" if len(loss) == 1 else "", **_line_style(run))
    axes.locator_params("x", integer=True)
    # An offset or a power of ten above the axis would run into the title.
    axes.yaxis.set_major_formatter("{x:.6g}")


def errors_by_step(check: Check, path: Path) -> None:
    """Draw a check's error at each step against its bound, on a log axis."""
    steps, errors, bounds = np.array([(one.step, one.error, one.bound) for one in check.script.steps]).T
    shown = [value for value in (*errors, *bounds) if value > 0] or [_FLOAT32_ROUNDING]
    # A log axis has no zero, so zeros lie on a line of their own, below all else.
    floor, top = np.clip([min(shown), max(shown)], *_LOG_AXIS_RANGE) * [0.1, 1]
    heights, findings = errors.clip(floor, top), check.record.findings
    kinds = [
        ("error", (errors > 0) & (errors <= bounds), "o", "C0"),
        ("error past the bound", errors > bounds, "X", "C3"),
        ("error of exactly 0", errors == 0, "v", "C2"),
    ]
    with saved_figure(path, 8, 2.8) as figure:
        axes = figure.subplots()
        edges = np.add.outer(steps, [-0.5, 0.5]).ravel()  # so that a single step has a line too
        axes.plot(edges, bounds.clip(floor, top).repeat(2), color="0.3", label="bound")
        for label, chosen, marker, colour in kinds:
            if chosen.any():
                axes.plot(steps[chosen], heights[chosen], marker, color=colour, markersize=5, label=label)
        for number, finding in enumerate(findings):
            axes.axvline(
                finding.step, color=f"C{3 + number}", linestyle=":", zorder=1, label=str(finding.cause)
            )
        last = max([steps.max(), *(finding.step for finding in findings)])
        margin = 0.5 + last / 50
        axes.set(xlim=(-margin, last + margin), xlabel="step")
        axes.set(yscale="log", ylim=(floor / 2, 10 * top), ylabel="relative gradient error")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        plain_ticks(axes.yaxis)
        axes.yaxis.set_major_formatter("{x:.0e}")
        figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize="small")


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
