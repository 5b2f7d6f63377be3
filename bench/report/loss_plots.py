"""Loss curves and verdicts."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bench.records import Verdict
from bench.report.plots import (
    DASHES,
    MOST_LEGEND_ENTRIES,
    backend_order,
    colour_of,
    saved_figure,
    shorten,
    wrapped,
)
from bench.report.runs import Run

_MOST_POINTS = 500
# In letters: what fits across the figure, and what a legend's entry needs beside its name.
_WIDTH, _HANDLE = 125, 9
_BAND = "0.78"
_PLAIN: dict[str, Any] = {"linestyle": "-", "linewidth": 0.8}
_DIFFERENT: dict[str, Any] = {"linestyle": ":", "linewidth": 1.4}
_INJECTED: dict[str, Any] = {"linestyle": "--", "linewidth": 1}


def _losses(runs: Sequence[Run]) -> tuple[list[pd.Series], str]:
    """Long curves as means over a few steps, which the axis's name then says."""
    every = [run.steps["loss"] for run in runs]
    width = -(-max(1, *map(len, every)) // _MOST_POINTS)
    means = [loss.groupby(loss.index // width * width).mean() for loss in every]
    return means, f"step (means of {width})" if width > 1 else "step"


def loss_curves(runs: Sequence[Run], path: Path) -> None:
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
    """Each group is one computation. Its `serial` runs differ only in summation order, and make the band."""
    with saved_figure(path, 11, 1) as figure:
        handles = _legend(groups.values())
        columns = min(len(handles), _WIDTH // (_HANDLE + max(map(len, handles))))
        heights = [0.2 + 0.22 * -(-len(handles) // columns), *[2.4] * len(groups)]
        figure.set_figheight(sum(heights))
        key, *rows = figure.subfigures(len(heights), height_ratios=heights)
        key.legend(handles.values(), handles, loc="center", ncols=columns, frameon=False)
        for row, (title, runs) in zip(rows, groups.items(), strict=True):
            losses, xlabel = _losses(runs)
            references = [loss for run, loss in zip(runs, losses, strict=True) if _is_reference(run)]
            doubts = [(run.record.is_different, run.has_injected_mistake) for run in runs]
            best = doubts.index(min(doubts))
            middle = pd.concat(references or [losses[best]], axis=1).median(axis=1)
            any_differs = any((loss - middle).abs().max() > 0 for loss in losses)
            whole = row.add_subplot(1, 1 + any_differs, 1)
            _draw(whole, runs, losses)
            alike = f": {len(runs)} equal curves" if len(runs) > 1 and not any_differs else ""
            row.suptitle(wrapped(title + alike, _WIDTH), fontsize="medium")
            whole.set(xlabel=xlabel, ylabel="training loss")
            if any_differs:
                close = row.add_subplot(1, 2, 2)
                _draw(close, runs, [loss - middle for loss in losses])
                centre = "serial" if references else shorten(runs[best].backend, 16).strip()
                close.set(xlabel=xlabel, ylabel=f"minus {centre}")


def _is_reference(run: Run) -> bool:
    return run["backend"] == "serial" and not run.has_injected_mistake


def _has_band(runs: Sequence[Run]) -> bool:
    return sum(map(_is_reference, runs)) > 1


def _style(run: Run) -> dict[str, Any]:
    style = _INJECTED if run.has_injected_mistake else _DIFFERENT if run.record.is_different else _PLAIN
    return style | {"color": colour_of(run.name_of("backend"))}


def _legend(groups: Iterable[Sequence[Run]]) -> dict[str, Any]:
    """Injected mistakes share one entry, since they say nothing of their backends."""
    from matplotlib.lines import Line2D
    from matplotlib.patches import Patch

    backends, others = {}, dict[str, Any]()
    for runs in groups:
        for run in sorted(runs, key=backend_order):
            name, style = shorten(run.backend_and_release), _style(run)
            if _is_reference(run) and _has_band(runs):
                others[" band of serial runs"] = Patch(color=_BAND)
            elif run.has_injected_mistake:
                backends[name] = Line2D([], [], **style | _PLAIN)
                others[" with a mistake injected"] = Line2D([], [], color="0.3", **_INJECTED)
            else:
                backends[name + ": different" * run.record.is_different] = Line2D([], [], **style)
    return backends | others


def _draw(axes: Any, runs: Sequence[Run], losses: Sequence[pd.Series]) -> None:
    curves = list(zip(runs, losses, strict=True))
    if _has_band(runs):
        band = pd.concat([loss for run, loss in curves if _is_reference(run)], axis=1)
        axes.fill_between(band.index, band.min(axis=1), band.max(axis=1), color=_BAND)
        curves = [(run, loss) for run, loss in curves if not _is_reference(run)]
    for run, loss in curves:
        axes.plot(loss, marker="o" if len(loss) == 1 else "", **_style(run))
    axes.locator_params("x", integer=True)
    # An offset or a power of ten above the axis would run into the title.
    axes.yaxis.set_major_formatter("{x:.6g}")


def verdict_counts(runs: Sequence[Run], path: Path) -> None:
    import seaborn as sns

    verdicts = pd.Categorical([str(run.record.verdict) for run in runs], list(map(str, Verdict)))
    names = list(map(_backend_label, runs))
    counts = pd.crosstab(names, verdicts, dropna=False).head(MOST_LEGEND_ENTRIES)
    with saved_figure(path, 8, 1.3 + 0.4 * len(counts)) as figure:
        axes = figure.subplots()
        sns.heatmap(
            counts,
            annot=True,
            fmt="d",
            cmap="Greys",
            cbar=False,
            linewidths=1,
            vmin=-counts.to_numpy().max() / 4,
            mask=counts == 0,
            ax=axes,
        )
        axes.set(xlabel="", ylabel="", title="runs, by backend and verdict")
        axes.tick_params(rotation=0)
        axes.grid(False)


def _backend_label(run: Run) -> str:
    """A mistake that was put in on purpose says nothing of the backend, nor one release of another."""
    return shorten(run.backend_and_release + ", mistake injected" * run.has_injected_mistake)
