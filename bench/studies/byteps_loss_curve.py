"""In this public case the correct arms must follow a reported curve, and a faulty release's loss stick."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from bench.parallel.byteps.source import SUMMING_RELEASE as FAULTY
from bench.records import Cause
from bench.records.schema import Claim
from bench.report.plots import DASHES, saved_figure
from bench.report.runs import Run
from bench.report.summary import describe_workload, notes
from bench.report.table import Row, Table
from bench.studies.outcome import Outcome, all_agree

# The mean loss by epoch of the report's all-reduce arm, on GPUs.
PUBLISHED = pd.Series({0: 0.970, 1: 0.444, 2: 0.362, 3: 0.306, 7: 0.228, 15: 0.168})
_TOLERANCE = 0.10
_LAST_EPOCH_HELD_TO_IT = 3
_CAVEAT = (
    "The reporter's BytePS version is not known, and their script takes such a bug to be fixed already. "
    f"That it was {FAULTY.version} or one like it is our hypothesis: it fits the symptom."
)


def byteps_loss_curve(runs: Sequence[Run], folder: Path) -> Outcome:
    """A BytePS release that sums where it should average, beside the curve that its user reported."""
    curves = {run.folder: _by_epoch(run) for run in runs}
    faulty = [run for run in runs if run["backend.release"] == FAULTY.version]
    correct = [run for run in runs if run not in faulty]
    last = min(int(curve.index[-1]) for curve in curves.values())
    epochs = sorted({*PUBLISHED.loc[:last].index, last})

    def row(arm: str, verdict: str | None, curve: pd.Series) -> Row:
        return {"arm": arm, "verdict": verdict} | {f"epoch {n}": curve.get(n) for n in epochs}

    rows = [row("published: all-reduce, GPUs", None, PUBLISHED)]
    rows += [row(run.arm, run.record.verdict, curves[run.folder]) for run in runs]
    table = Table(rows, {f"epoch {n}": ".3f" for n in epochs})
    _plot(runs, curves, last, folder / "byteps_loss_curve.png")

    early = PUBLISHED.loc[: min(last, _LAST_EPOCH_HELD_TO_IT)]
    gaps = [float((curves[run.folder][early.index] / early - 1).abs().max(skipna=False)) for run in correct]
    text = f"the correct arms are within 10% of the published losses for epochs 0 to {early.index[-1]}"
    is_close = bool(gaps) and all(gap <= _TOLERANCE for gap in gaps)
    claims = [all_agree(correct), Claim(f"{text}: the widest gap is {max(gaps, default=0):.1%}", is_close)]
    if not faulty:
        claims.append(Claim("there is a run of the faulty release", False))
    worst = max((curves[run.folder][last] for run in correct), default=float("inf"))
    for run in faulty:
        cause = run.record.finding and run.record.finding.cause
        factor = curves[run.folder][last] / worst
        text = f"its loss sticks: in epoch {last} it is {factor:.2f} times the worst correct arm's"
        claims.append(Claim(f"the verifier finds gradient_scale in {run.arm}", cause == Cause.GRADIENT_SCALE))
        claims.append(Claim(text, bool(factor > 1 + _TOLERANCE)))
    return Outcome({"byteps_loss_curve": table}, claims, [describe_workload(runs), _CAVEAT, *notes(runs)])


def _by_epoch(run: Run) -> pd.Series:
    """Return each epoch's mean loss over its samples."""
    steps = run.steps.assign(total=lambda frame: frame["loss"] * frame["samples"]).groupby("epoch")
    return steps["total"].sum() / steps["samples"].sum()


def _plot(runs: Sequence[Run], curves: dict[Path, pd.Series], last: int, path: Path) -> None:
    with saved_figure(path, 8, 4.5) as figure:
        axes = figure.subplots()
        for run, dashes in zip(runs, itertools.cycle(DASHES)):
            axes.plot(curves[run.folder], f".{dashes}", label=f" {run.arm}: {run.record.verdict}")
        axes.plot(PUBLISHED.loc[:last], "kx", label=" published: all-reduce, GPUs")
        axes.set(xlabel="epoch", ylabel="mean training loss", ylim=0, title=describe_workload(runs))
        axes.locator_params("x", integer=True)
        axes.legend()
