"""What all plots share, and the plots of losses and verdicts.

Every plot is drawn inside `saved_figure`, with each backend in its `colour_of`. matplotlib and seaborn are
imported only then: workers are forked from this process, and would each count their 60 MB as theirs.
"""

import colorsys
import io
import math
import textwrap
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from bench.errors import as_typed
from bench.records import Verdict
from bench.report.checks import Check
from bench.report.runs import Run, group_by, varying_keys
from bench.report.table import one_line

MOST_LEGEND_ENTRIES = 20
MOST_PANELS = 6
DASHES = ("-", "--", "-.", ":")
LEGEND_BELOW = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.16), "frameon": False}
# Backends are drawn in this order. The first have the colours of seaborn's colour-blind palette, and as that
# has only ten, the sharded ones have Paul Tol's indigo, olive and wine.
_COLOURS = {
    "ddp": "C0",
    "allreduce": "C1",
    "byteps": "C2",
    "byteps_optimizer": "C3",
    "byteps_ddp": "C4",
    "ddp_fp16": "C5",
    "bucketed": "C6",
    "serial": "C7",
    "ddp_powersgd": "C8",
    "fsdp": "#332288",
    "zero": "#999933",
    "deepspeed": "#882255",
}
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
    return [*_COLOURS, run["backend"]].index(run["backend"]), run.backend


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
                panels[f"minus {'serial' if references else shorten(runs[best].backend, 16).strip()}"] = (
                    distances
                )
            elif len(runs) > 1:
                title += f": {len(runs)} equal curves"
            row.suptitle(wrapped(title, _WIDTH), fontsize="medium")
            for number, (ylabel, curves) in enumerate(panels.items(), 1):
                _draw_curves(
                    row.add_subplot(1, len(panels), number, xlabel=xlabel, ylabel=ylabel), runs, curves
                )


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


def verdict_counts(runs: Sequence[Run], path: Path) -> None:
    """Draw how many runs of each backend had each verdict. Injected mistakes are counted apart."""
    import seaborn as sns

    verdicts = pd.Categorical([str(run.record.verdict) for run in runs], list(map(str, Verdict)))
    names = [shorten(r.backend_and_release + ", mistake injected" * r.has_injected_mistake) for r in runs]
    counts = pd.crosstab(names, verdicts, dropna=False).head(MOST_LEGEND_ENTRIES)
    shades = {"cmap": "Greys", "vmin": -counts.to_numpy().max() / 4, "cbar": False}
    with saved_figure(path, 8, 1.3 + 0.4 * len(counts)) as figure:
        axes = figure.subplots()
        sns.heatmap(counts, annot=True, fmt="d", linewidths=1, mask=counts == 0, ax=axes, **shades)
        axes.set(xlabel="", ylabel="", title="runs, by backend and verdict")
        axes.tick_params(rotation=0)
        axes.grid(False)


def errors_by_step(check: Check, path: Path) -> None:
    """Draw a check's error at each step against its bound, on a log axis."""
    steps, errors, bounds = np.array([(one.step, one.error, one.bound) for one in check.script.steps]).T
    shown = [value for value in (*errors, *bounds) if value > 0] or [_FLOAT32_ROUNDING]
    # A log axis has no zero, so zeros lie on a line of their own, below all else.
    floor, top = np.clip([min(shown), max(shown)], *_LOG_AXIS_RANGE) * [0.1, 1]
    heights, finding = errors.clip(floor, top), check.record.finding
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
        if finding:
            axes.axvline(finding.step, color="C3", linestyle=":", zorder=1, label=str(finding.cause))
        last = max(steps.max(), finding.step if finding else 0)
        margin = 0.5 + last / 50
        axes.set(xlim=(-margin, last + margin), xlabel="step")
        axes.set(yscale="log", ylim=(floor / 2, 10 * top), ylabel="relative gradient error")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        plain_ticks(axes.yaxis)
        axes.yaxis.set_major_formatter("{x:.0e}")
        figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize="small")
