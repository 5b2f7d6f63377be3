"""The plots that compare methods by their test accuracy: against time, and against the bytes sent.

They are sized for a paper's text width. A method has one colour, marker and dash in both, so that it can be
followed in grey too. Its line is the median over its seeds at each reading, and its band is their interval.
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import pandas as pd

from bench.errors import listed, plural
from bench.records import Status
from bench.report.convergence import Convergence
from bench.report.plots.figure import backend_order, colour_of, plain_ticks, saved_figure, shorten, wrapped
from bench.report.runs import doubts_in, group_by
from bench.report.statistics import estimate

_INCHES, _DPI, _POINTS = 6.0, 160, 8  # the figure's width, its PNG's resolution, and the size of its letters
_LETTERS = 100  # that fit across the figure
_MOST_PANELS, _COLUMNS, _MOST_METHODS = 12, 3, 20
_MARKERS = "os^DvPX*"
_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (2, 1)))
# For the further methods of one backend: black, and then those of the palette that are far from it.
_SPARE_COLOURS = ("#000000", "C3", "C9", "C1", "#332288", "C4", "C7", "C2")
_TARGET: dict[str, Any] = {"color": "0.35", "linewidth": 0.7, "zorder": 1.5}


def accuracy_against_time(rows: Sequence[Convergence], path: Path) -> None:
    """Draw each method's test accuracy against its seconds, with a panel for each workload and link."""

    def xlabel(panel: Sequence[Convergence]) -> str:
        origins = dict.fromkeys(row.timed_by.origin for row in panel)
        return f"seconds ({' or '.join(origins)})"

    panels = group_by(rows, lambda row: (row.workload, row.link))
    titles = [", ".join(filter(None, [panel[0].setting, panel[0].link])) for panel in panels]
    _draw(panels, titles, "seconds", xlabel, path)


def accuracy_against_bytes(rows: Sequence[Convergence], path: Path) -> None:
    """Draw each method's test accuracy against the bytes that it sent, with a panel for each workload."""
    # A method sends the same on any link, so one of its rows serves: a `different` one, if there is any.
    panels = [
        [max(links, key=_is_different) for links in group_by(workload, lambda row: row.name)]
        for workload in group_by(rows, lambda row: row.workload)
    ]
    _draw(panels, [panel[0].setting for panel in panels], "bytes", lambda _: "bytes sent by all ranks", path)


def median_curve(row: Convergence, along: str) -> pd.DataFrame:
    """Return the columns x, low, median and high, for the readings that have a place on a log axis.

    `along` is "seconds" or "bytes". The curve ends where any seed's does, so that it never shows only the
    survivors. But a seed that diverged goes on with an accuracy of 0, as it counts in the table.
    """

    def by_seed(column: str) -> pd.DataFrame:
        table = row.curves.pivot_table(column, "steps", "seed", dropna=False)
        table = table.reindex(columns=[run["seed"] for run in row.trained]).astype(float)
        return table.interpolate("index", limit_area="inside")  # seeds may be read at different steps

    if row.curves.empty:
        return pd.DataFrame(columns=["x", "low", "median", "high"])
    diverged = {run["seed"]: 0.0 for run in row.trained if run.record.status == Status.DIVERGED}
    accuracies = by_seed("accuracy").fillna(diverged).dropna()
    over_seeds = [estimate(values.tolist()) for values in accuracies.to_numpy()]
    curve = pd.DataFrame(
        [(one.low, one.median, one.high) for one in over_seeds], accuracies.index, ["low", "median", "high"]
    )
    curve.insert(0, "x", by_seed(along).median(axis=1))
    return curve[curve["x"] > 0]


def _draw(
    panels: Sequence[Sequence[Convergence]],
    titles: Sequence[str],
    along: str,
    xlabel: Callable[[Sequence[Convergence]], str],
    path: Path,
) -> None:
    from matplotlib import rc_context
    from matplotlib.lines import Line2D

    styles = _styles(list(chain(*panels)))
    shown = [[row for row in panel if row.name in styles] for panel in panels[:_MOST_PANELS]]
    curves = {row: median_curve(row, along) for row in chain(*shown)}
    drawn = [row for row, curve in curves.items() if len(curve)]
    handles = {_label(row, drawn): Line2D([], [], **styles[row.name]) for row in drawn}
    targets = sorted({row.target for row in curves})
    handles[f" target, {listed(f'{100 * target:g}%' for target in targets)}"] = Line2D([], [], **_TARGET)
    entries = max(1, min(len(handles), 4, _LETTERS // (9 + max(map(len, handles)))))
    remarks = _remarks(curves, along, sum(map(len, panels)) - len(curves))
    columns = 2 if len(shown) == 4 else min(len(shown), _COLUMNS)
    lines = math.ceil(len(shown) / columns)
    height = 0.3 + (2.5 if columns == 1 else 2.1) * lines
    height += 0.17 * math.ceil(len(handles) / entries) + 0.13 * len(remarks)
    with rc_context({"font.size": _POINTS}), saved_figure(path, _INCHES, height, _DPI) as figure:
        firsts: dict[object, Any] = {}  # the panels of one workload share their accuracies
        for number, (panel, title) in enumerate(zip(shown, titles, strict=False)):
            workload = panels[number][0].workload
            first = firsts.get(workload)
            axes = figure.add_subplot(lines, columns, number + 1, sharey=first)
            firsts.setdefault(workload, axes)
            for row in panel:
                _draw_method(axes, curves[row], styles[row.name], list(styles).index(row.name) / len(styles))
            target = panels[number][0].target
            axes.axhline(100 * target, **_TARGET)
            alike = [curves[row] for row in drawn if row.workload == workload]
            bottom = _set_accuracies(axes, alike, target)
            _set_log_axis(axes, [curves[row] for row in panel if row in drawn], bottom)
            plain_ticks(axes.xaxis, "B" if along == "bytes" else "")
            axes.set_title(wrapped(title, _LETTERS // columns - 6), fontsize="medium")
            axes.set_xlabel(wrapped(xlabel(panels[number]), _LETTERS // columns - 4))
            if number % columns == 0:
                axes.set_ylabel("test accuracy (%)")
            elif first and panels[number - 1][0].workload == workload:
                axes.tick_params(labelleft=False)
        figure.legend(
            handles.values(),
            handles,
            loc="outside upper center",
            ncols=entries,
            frameon=False,
            handlelength=3,
        )
        if remarks:
            figure.supxlabel("\n".join(remarks), fontsize="small")


def _styles(rows: Sequence[Convergence]) -> dict[str, dict[str, Any]]:
    """Return each method's style by its name. The first method of a backend has that backend's colour."""
    methods = [alike[0] for alike in group_by(rows, lambda row: row.name)][:_MOST_METHODS]
    methods.sort(key=lambda row: (backend_order(row.first)[0], row.first["backend.outer_momentum"]))
    usual = [colour_of(row.first.name_of("backend")) for row in methods]
    spare = cycle([colour for colour in _SPARE_COLOURS if colour not in usual] or _SPARE_COLOURS)
    return {
        row.name: {
            "color": next(spare) if usual[number] in usual[:number] else usual[number],
            "marker": _MARKERS[number % len(_MARKERS)],
            "linestyle": _DASHES[number % len(_DASHES)],
            "linewidth": 1.1,
            "markersize": 3.8,
        }
        for number, row in enumerate(methods)
    }


def _draw_method(axes: Any, curve: pd.DataFrame, style: dict[str, Any], offset: float) -> None:
    """Draw a line and its band. `offset` staggers the markers, or equal curves would hide each other."""
    if len(curve):
        x, low, middle, high = curve["x"], *(100 * curve[name] for name in ("low", "median", "high"))
        axes.fill_between(x, low, high, color=style["color"], alpha=0.18, linewidth=0)
        axes.plot(x, middle, markevery=(0.15 * offset, 0.15) if len(curve) > 5 else None, **style)


def _set_accuracies(axes: Any, curves: Sequence[pd.DataFrame], target: float) -> float:
    """Show the accuracies near the target, and yet where every method ends. Return the least that shows."""
    top = max([target, *(curve["high"].max() for curve in curves)])
    near = max(target - 4 * max(1 - target, 0.02), min((curve["low"].min() for curve in curves), default=0))
    bottom = min(near, target, *(curve["median"].iloc[-1] for curve in curves))
    margin = 0.05 * (top - bottom) or 0.01
    axes.set_ylim(100 * (bottom - margin), 100 * (top + margin))
    return float(bottom - margin)


def _set_log_axis(axes: Any, curves: Sequence[pd.DataFrame], bottom: float) -> None:
    """Span the x axis from the reading before any band rises above `bottom`, to where the last ends."""
    from matplotlib.ticker import LogLocator

    axes.set_xscale("log")
    if not curves:
        axes.set(xlim=(1, 10), xticks=[])
        return
    least = (
        min(curve["x"].iloc[max(0, int((curve["high"] >= bottom).argmax()) - 1)] for curve in curves) / 1.1
    )
    most = max(curve["x"].max() for curve in curves) * 1.2
    axes.set_xlim(least, most)
    if most / least < 100:  # there may be no two powers of ten to read the scale from
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3) if most / least > 20 else (1, 2, 5)))


def _is_different(row: Convergence) -> bool:
    return any(run.record.is_different for run in row.launches)


def _label(row: Convergence, rows: Sequence[Convergence]) -> str:
    """Return a method's name, with each verdict of any of its rows that is no pass."""
    doubts = doubts_in("/".join(other.verdict for other in rows if other.name == row.name))
    return shorten(row.name, 70) + (f" ({', '.join(doubts)})" if doubts else "")


def _remarks(curves: dict[Convergence, pd.DataFrame], along: str, beyond_room: int) -> list[str]:
    """Return the lines below the figure, which name what is missing from it, and any doubtful clock."""

    def remark(row: Convergence) -> str:
        caveat = row.clock.caveat if along == "seconds" and not _is_different(row) else ""
        if not len(curves[row]):
            return f"Not drawn ({caveat or f'no readings with {along}'})"
        return caveat and f"Doubtful times ({caveat})"

    def named(row: Convergence) -> str:
        return shorten(row.name, 30).strip() + f" on {row.link}" * (along == "seconds")

    sentences = [
        f"{remark(alike[0])}: {'all' if len(alike) == len(curves) else listed(map(named, alike))}."
        for alike in group_by(filter(remark, curves), remark)
    ]
    sentences += [f"Left out for lack of room: {plural(beyond_room, 'curve')}."] if beyond_room else []
    return [line for text in sentences for line in textwrap.wrap(text, _LETTERS + 15, max_lines=3)]
