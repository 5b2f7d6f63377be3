"""Loss curves."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd
import seaborn as sns
from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.report.runs import Run

# A user's label is text, even with two dollar signs in it.
STYLE = sns.axes_style("whitegrid") | {"text.parse_math": False}
_BACKENDS = ("ddp", "allreduce", "byteps", "byteps_optimizer", "byteps_ddp", "ddp_fp16", "bucketed", "serial")
BACKEND_COLOURS = dict(zip((*_BACKENDS, "ddp_powersgd"), sns.color_palette("colorblind"), strict=False))
_MOST_POINTS = 2000
_MOST_LEGEND_ENTRIES = 20
_DASHES = ("-", "--", "-.", ":")


def loss_curves(runs: Sequence[Run], path: Path) -> None:
    one_each = len({run["backend"] for run in runs}) == len(runs)
    colours = sns.color_palette("colorblind", len(runs))
    with rc_context(STYLE):
        figure = Figure(figsize=(8, 4.5), layout="constrained")
        axes = figure.subplots()
        for number, run in enumerate(runs):
            steps = run.steps
            points = steps.groupby(steps.index // (1 + len(steps) // _MOST_POINTS))[["step", "loss"]].mean()
            axes.plot(
                points["step"],
                points["loss"],
                # Identical runs lie on top of each other; the dashes let each show.
                linestyle=_DASHES[number % len(_DASHES)],
                marker="o" if len(points) == 1 else "",
                linewidth=1.2,
                color=BACKEND_COLOURS.get(run["backend"]) if one_each else colours[number],
                label=f" {run.name}: {run.record.verdict}",
            )
        title = ", ".join(dict.fromkeys(f"{run['model']} on {run['dataset']}" for run in runs))
        axes.set(xlabel="step", ylabel="training loss", title=title)
        if len(runs) <= _MOST_LEGEND_ENTRIES:
            axes.legend(fontsize="small")
        figure.savefig(path, dpi=110)


def curves_over_bands(groups: Mapping[str, Sequence[Run]], path: Path) -> None:
    """Each group is one computation. Its `serial` runs differ only in summation order, and make the band."""
    with rc_context(STYLE):
        figure = Figure(figsize=(11, 0.6 + 2.4 * len(groups)), layout="constrained")
        handles = {}
        for row, (title, runs) in zip(
            figure.subplots(len(groups), 2, squeeze=False), groups.items(), strict=True
        ):
            losses = [run.steps["loss"] for run in runs]
            band = pd.concat(
                [loss for loss, run in zip(losses, runs, strict=True) if run["backend"] == "serial"], axis=1
            )
            for axes, base in zip(row, (0 * band.min(axis=1), band.median(axis=1)), strict=True):
                low, high = band.min(axis=1) - base, band.max(axis=1) - base
                handles["serial references"] = axes.fill_between(band.index, low, high, color="0.78")
                for loss, run in zip(losses, runs, strict=True):
                    if (backend := run["backend"]) != "serial":
                        colour = BACKEND_COLOURS.get(backend)
                        handles[backend] = axes.plot(loss - base, color=colour, linewidth=0.6)[0]
            row[0].set_title(title, loc="left", fontsize="medium")
            row[0].set(xlabel="step", ylabel="training loss")
            row[1].set(xlabel="step", ylabel="minus the references' median")
        figure.legend(list(handles.values()), list(handles), loc="outside upper center", ncols=len(handles))
        figure.savefig(path, dpi=110)
