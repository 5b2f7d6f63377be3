"""A BytePS release that sums where it should average, beside the curve that its user reported."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from bench.records import Cause
from bench.report.plots import DASHES, figure_at
from bench.report.runs import Run
from bench.report.summary import remarks, shown, trained_on
from bench.studies.outcome import Claim, Outcome, all_agree
from bench.studies.plugins.summing_byteps import RELEASE as FAULTY

# The mean loss by epoch of the report's all-reduce arm, on GPUs.
PUBLISHED = pd.Series({0: 0.970, 1: 0.444, 2: 0.362, 3: 0.306, 7: 0.228, 15: 0.168})
_TOLERANCE, _LAST_EPOCH_HELD_TO_IT = 0.10, 3
_CAVEAT = (
    "The reporter's BytePS version is not known, and their script takes such a bug to be fixed already. "
    f"That it was {FAULTY.version} or one like it is our hypothesis: it fits the symptom."
)


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    curves = {run.folder: _by_epoch(run) for run in runs}
    faulty = [run for run in runs if run["backend.release"] == FAULTY.version]
    correct = [run for run in runs if run not in faulty]
    last = min(int(curve.index[-1]) for curve in curves.values())
    epochs = sorted({*PUBLISHED.loc[:last].index, last})

    def row(name: str, verdict: str, curve: pd.Series) -> dict[str, str]:
        return {"arm": name, "verdict": verdict} | {f"epoch {n}": shown(curve.get(n), ".3f") for n in epochs}

    rows = [row("published: all-reduce, GPUs", "-", PUBLISHED)]
    rows += [row(run.arm, run.record.verdict, curves[run.folder]) for run in runs]
    _plot(runs, curves, last, folder / "byteps_loss_curve.png")

    early = PUBLISHED.loc[: min(last, _LAST_EPOCH_HELD_TO_IT)]
    gaps = [float((curves[run.folder][early.index] / early - 1).abs().max(skipna=False)) for run in correct]
    claims = [
        all_agree(correct),
        Claim(
            f"the correct arms are within 10% of the published losses for epochs 0 to {early.index[-1]}: "
            f"the widest gap is {max(gaps, default=0):.1%}",
            bool(gaps) and all(gap <= _TOLERANCE for gap in gaps),
        ),
    ]
    claims += [] if faulty else [Claim("there is a run of the faulty release", False)]
    for run in faulty:
        finding, ranks = run.record.finding, run.record.world_size
        named = finding and finding.cause == Cause.GRADIENT_SCALE and f"{ranks}.000 times" in finding.message
        worst = max((curves[other.folder][last] for other in correct), default=float("inf"))
        claims += [
            Claim(f"the checker names the factor {ranks} in {run.arm}", bool(named)),
            Claim(
                f"its loss sticks: in epoch {last} it is {curves[run.folder][last] / worst:.2f} times the "
                "worst correct arm's",
                bool(curves[run.folder][last] > (1 + _TOLERANCE) * worst),
            ),
        ]
    return Outcome(
        {"byteps_loss_curve": pd.DataFrame(rows)}, claims, [trained_on(runs), _CAVEAT, *remarks(runs)]
    )


def _by_epoch(run: Run) -> pd.Series:
    steps = run.steps.assign(total=lambda frame: frame["loss"] * frame["samples"]).groupby("epoch")
    return steps["total"].sum() / steps["samples"].sum()


def _plot(runs: Sequence[Run], curves: dict[Path, pd.Series], last: int, path: Path) -> None:
    with figure_at(path, 8, 4.5) as figure:
        axes = figure.subplots()
        for run, dashes in zip(runs, itertools.cycle(DASHES)):
            axes.plot(
                curves[run.folder], linestyle=dashes, marker=".", label=f" {run.arm}: {run.record.verdict}"
            )
        axes.plot(PUBLISHED.loc[:last], "kx", label=" published: all-reduce, GPUs")
        axes.set(xlabel="epoch", ylabel="mean training loss", ylim=0, title=trained_on(runs))
        axes.locator_params("x", integer=True)
        axes.legend()
