"""The plots of the training loss. Curves share a panel only if their runs should agree.

A reader takes two curves in one panel for a test of whether they coincide. So another seed, rate, model,
data set or batch gets another panel, and so does each lossy method, which the plots of accuracy compare.
"""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bench.errors import as_typed, plural
from bench.report.plots.figure import (
    DASHES,
    MOST_LEGEND_ENTRIES,
    backend_order,
    colour_of,
    saved_figure,
    shorten,
    wrapped,
)
from bench.report.runs import SAME_MATHEMATICS, Run, group_by, varying_keys

_MOST_POINTS = 500  # of a loss curve
# In letters: what fits across a figure of loss curves, and what a legend's entry needs beside its name.
_WIDTH, _HANDLE = 125, 9
_BAND = "0.78"
_PLAIN: dict[str, Any] = {"linestyle": "-", "linewidth": 0.8}
_DIFFERENT: dict[str, Any] = {"linestyle": ":", "linewidth": 1.4}
_INJECTED: dict[str, Any] = {"linestyle": "--", "linewidth": 1}
_MOST_IN_A_SWEEP, _COLUMNS = 12, 3  # of panels
# Runs that should agree may differ in these keys. `should_agree` looks at the sampler itself.
MAY_DIFFER = (*SAME_MATHEMATICS, "fault", "sampler")
_OF_A_LOSSY_METHOD = ("backend", "nodes", "nproc_per_node", "accumulate")
_IN_A_TASK = ("model.name", "model.factory", "dataset.name", "dataset.factory")


def should_agree(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs whose losses should coincide, up to rounding.

    A run that is `different`, or has a mistake injected, stands with those from which it has strayed. What a
    lossy method computes also depends on its settings and on the layout of its ranks.
    """
    usual = "distributed" if any(run["sampler"] == "distributed" for run in runs) else "seeded"

    def computation(run: Run) -> Hashable:
        is_wrong_on_purpose = run["sampler"] not in ("seeded", "distributed") and not run["expect"]
        free = [key for key in MAY_DIFFER if not (run.is_lossy and key in _OF_A_LOSSY_METHOD)]
        sampler = usual if is_wrong_on_purpose else run["sampler"]
        return run.key_without(*free), run.samples_per_step, sampler, run.is_lossy

    return group_by(runs, computation)


def loss_curves(runs: Sequence[Run], path: Path) -> None:
    """Draw the plot that ends a run or a sweep, with a panel for each group of runs that should agree."""
    groups = should_agree(runs)
    titles = _titles(groups)
    by_interest = sorted(
        range(len(groups)),
        key=lambda n: (not any(run.record.is_different for run in groups[n]), -len(groups[n])),
    )
    shown = sorted(by_interest[:_MOST_IN_A_SWEEP])
    columns = 2 if len(shown) == 4 else min(len(shown), _COLUMNS)
    rows = math.ceil(len(shown) / columns)
    size = (8, 4.5) if len(shown) == 1 else (4.4 * columns, 0.4 + 3.2 * rows)
    with saved_figure(path, *size) as figure:
        for place, number in enumerate(shown, 1):
            axes = figure.add_subplot(rows, columns, place)
            _draw_overlaid(axes, groups[number], titles[number].split(", "))
            axes.set_title(wrapped(titles[number], 80 if len(shown) == 1 else 44), fontsize="medium")
        if len(groups) > 1:
            left_out = len(runs) - sum(len(groups[number]) for number in shown)
            rest = f" Left out for lack of room: {plural(left_out, 'run')}." if left_out else ""
            figure.suptitle(f"Only runs that should agree share a panel.{rest}", fontsize="medium")


def _titles(groups: Sequence[Sequence[Run]]) -> list[str]:
    """Return each group's task, and what sets it apart from the other groups."""
    firsts = [min(runs, key=lambda run: run.has_injected_mistake) for runs in groups]
    has_batches = len({run.samples_per_step for run in firsts}) > 1
    keys = varying_keys([run.fields for run in firsts], *SAME_MATHEMATICS, "fault", "batch_size")
    # The task names the model and the data, and the legend names the backend.
    keys = [key for key in keys if not key.startswith("backend.") and key not in _IN_A_TASK]
    titles = []
    for run in firsts:
        parts = [run.task, f"batch {run.samples_per_step}" * has_batches]
        parts += [f"{key.removesuffix('.name')}={as_typed(run[key])}" for key in keys]
        titles.append(", ".join(filter(None, [*parts, f"{run.backend} (lossy)" * run.is_lossy])))
    return titles


def _draw_overlaid(axes: Any, runs: Sequence[Run], in_title: Sequence[str]) -> None:
    one_each = len({run.name_of("backend") for run in runs}) == len(runs)
    losses, xlabel = _losses(runs)
    for number, (run, loss) in enumerate(zip(runs, losses, strict=True)):
        name = " ".join(word for word in run.name.split(" ") if word not in in_title) or run.arm
        axes.plot(
            loss,
            # Identical runs lie on top of each other; the dashes let each show.
            linestyle=DASHES[number % len(DASHES)],
            marker="o" if len(loss) == 1 else "",
            linewidth=1.2,
            color=colour_of(run.name_of("backend")) if one_each else None,
            label=f"{shorten(name)}: {run.record.verdict}",
        )
    axes.set(xlabel=xlabel, ylabel="training loss")
    if len(runs) <= MOST_LEGEND_ENTRIES:
        # A long name may then cross the panel's edge, but cannot squeeze the panel.
        axes.legend(fontsize="small").set_in_layout(False)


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
