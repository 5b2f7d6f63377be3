"""Loss curves and verdicts."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from bench.records import Verdict
from bench.report.plots import DASHES, MOST_LEGEND_ENTRIES, colour_of, saved_figure, shorten, wrapped
from bench.report.runs import Run

_MOST_POINTS = 500


def _losses(runs: Sequence[Run]) -> tuple[list[pd.Series], str]:
    """Long curves as means over a few steps, which the axis's name then says."""
    every = [run.steps["loss"] for run in runs]
    width = -(-max(1, *map(len, every)) // _MOST_POINTS)
    means = [loss.groupby(loss.index // width * width).mean() for loss in every]
    return means, f"step (means of {width})" if width > 1 else "step"


def loss_curves(runs: Sequence[Run], path: Path) -> None:
    one_each = len({run["backend"] for run in runs}) == len(runs)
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
                color=colour_of(run["backend"]) if one_each else None,
                label=f"{shorten(run.name)}: {run.record.verdict}",
            )
        title = wrapped(", ".join(dict.fromkeys(run.task for run in runs)), 80)
        axes.set(xlabel=xlabel, ylabel="training loss", title=title)
        if len(runs) <= MOST_LEGEND_ENTRIES:
            axes.legend(fontsize="small")


def curves_over_bands(groups: Mapping[str, Sequence[Run]], path: Path) -> None:
    """Each group is one computation. Its `serial` runs differ only in summation order, and make the band."""
    with saved_figure(path, 11, 0.9 + 2.4 * len(groups)) as figure:
        handles: dict[str, Any] = {}
        key, *rows = figure.subfigures(1 + len(groups), height_ratios=[0.9, *[2.4] * len(groups)])
        for row, (title, runs) in zip(rows, groups.items(), strict=True):
            losses, xlabel = _losses(runs)
            references = [loss for run, loss in zip(runs, losses, strict=True) if run["backend"] == "serial"]
            middle = pd.concat(references or losses[:1], axis=1).median(axis=1)
            any_differs = any((loss - middle).abs().max() > 0 for loss in losses)
            whole = row.add_subplot(1, 1 + any_differs, 1)
            handles |= _draw(whole, runs, losses)
            alike = f": {len(runs)} equal curves" if len(runs) > 1 and not any_differs else ""
            row.suptitle(wrapped(title + alike, 130), fontsize="medium")
            whole.set(xlabel=xlabel, ylabel="training loss")
            if any_differs:
                close = row.add_subplot(1, 2, 2)
                _draw(close, runs, [loss - middle for loss in losses])
                centre = "the serial median" if references else "the first run"
                close.set(xlabel=xlabel, ylabel=f"minus {centre}")
        key.legend(handles.values(), handles, loc="center", ncols=min(4, len(handles)), frameon=False)


def _draw(axes: Any, runs: Sequence[Run], losses: Sequence[pd.Series]) -> dict[str, Any]:
    """Returns the legend's entries."""
    handles, curves = {}, list(zip(runs, losses, strict=True))
    references = [loss for run, loss in curves if run["backend"] == "serial"]
    if len(references) > 1:
        band = pd.concat(references, axis=1)
        handles[" band of serial runs"] = axes.fill_between(
            band.index, band.min(axis=1), band.max(axis=1), color="0.78"
        )
        curves = [(run, loss) for run, loss in curves if run["backend"] != "serial"]
    for run, loss in curves:
        is_wrong = run.record.is_different
        label = f"{_backend_label(run)}: different" if is_wrong else _backend_label(run)
        (handles[label],) = axes.plot(
            loss,
            ":" if is_wrong else "-",
            marker="o" if len(loss) == 1 else "",
            color=colour_of(run["backend"]),
            linewidth=1.4 if is_wrong else 0.8,
        )
    axes.locator_params("x", integer=True)
    # An offset or a power of ten above the axis would run into the title.
    axes.yaxis.set_major_formatter("{x:.6g}")
    return handles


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
