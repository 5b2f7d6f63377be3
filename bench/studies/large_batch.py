"""Three ways to scale the rate, by three warm-ups, at a small and a large batch."""

from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from bench.records import Status
from bench.report.plots import figure_at
from bench.report.runs import Run
from bench.report.summary import remarks, spread, trained_on
from bench.studies.outcome import Claim, Outcome

_KEY = (
    "S: micro-batches in a step. Accuracies are the last epoch's, as the mean over the seeds [least, most]. "
    "A run that diverged counts as guessing. epochs.csv has every epoch of every run."
)
_PUBLISHED = (
    "Published (LENA, WWW 2022): it reaches one worker's accuracy in the fewest updates, up to 45.2% fewer "
    "than the next best. Our target is the worst seed's accuracy at the smallest S, unscaled, and is tested "
    "each epoch."
)
_ARM = ["work", "S", "scaling", "warm-up"]


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    finals = pd.DataFrame(_arm(run) | _final(run) for run in runs)
    unscaled = finals[
        (finals["scaling"] == "none") & (finals["S"] == finals.groupby("work")["S"].transform("min"))
    ]
    targets = unscaled.groupby("work")["test"].min()
    finals["reached"] = [_updates_to(targets.get(trained_on([run])), run) for run in runs]
    epochs = [_arm(run) | vars(reading) for run in runs for reading in run.record.readings]
    pd.DataFrame(epochs).to_csv(folder / "epochs.csv", index=False)
    rows = [
        dict(zip(_ARM, arm, strict=True))
        | {
            "seeds": len(own),
            "diverged": own["diverged"].sum(),
            "verdict": "/".join(own["verdict"].unique()),
            "updates": own["updates"].max(),
            "train accuracy": spread(own["train"].dropna().tolist()),
            "test accuracy": spread(own["test"].tolist()),
            "updates to the target": spread(own["reached"].dropna().tolist(), ".0f")
            + (
                f", in {own['reached'].count()} of {len(own)}"
                if 0 < own["reached"].count() < len(own)
                else ""
            ),
        }
        for arm, own in finals.sort_values("S", kind="stable").groupby(_ARM, sort=False)
    ]
    wrong = [
        run
        for run in runs
        if not run.record.agrees and (run.record.finding or run.record.status == Status.OK)
    ]
    claims = [
        Claim(f"{len(wrong)} of {len(runs)} runs are different, or unchecked without diverging", not wrong)
    ]
    notes = [_KEY, _PUBLISHED]
    grids = [
        (str(work), own) for work, own in finals.groupby("work", sort=False) if own["scaling"].nunique() > 1
    ]
    for work, own in grids:
        claims += _claims(work, own)
        large = own[own["S"] == own["S"].max()].groupby(["scaling", "warm-up"])["test"].mean()
        notes.append(
            f"Ours, {work}: the best is {' with warm-up '.join(large.idxmax())}, at {large.max():.1%}."
        )
    _plot(grids or [(str(work), own) for work, own in finals.groupby("work")], folder / "large_batch.png")
    return Outcome({"large_batch": pd.DataFrame(rows)}, claims, [*notes, *remarks(wrong)])


def _arm(run: Run) -> dict[str, object]:
    micro_batches = run.config.samples_per_step // run["batch_size"]
    arm = (trained_on([run]), micro_batches, run["lr_scaling"], run["warmup"])
    return dict(zip(_ARM, arm, strict=True)) | {"seed": run["seed"]}


def _final(run: Run) -> dict[str, object]:
    record, diverged = run.record, run.record.status == Status.DIVERGED
    return {
        "diverged": diverged,
        "verdict": record.verdict,
        "updates": record.steps,
        "train": None if diverged or not record.readings else record.readings[-1].train_accuracy,
        "test": 1 / record.environment["data"]["classes"] if diverged else record.test_accuracy,
    }


def _updates_to(target: float | None, run: Run) -> int | None:
    return next((r.updates for r in run.record.readings if target and r.test_accuracy >= target), None)


def _claims(work: str, finals: pd.DataFrame) -> list[Claim]:
    """Each sets one arm against another, and needs every seed of the one above every seed of the other."""
    small, large = finals["S"].min(), finals["S"].max()

    def scores(size: int, scaling: str, warmup: str) -> pd.Series:
        return finals[(finals["S"] == size) & (finals["scaling"] == scaling) & (finals["warm-up"] == warmup)][
            "test"
        ]

    contests = {
        f"unscaled, S={small} beats S={large}": ((small, "none", "none"), (large, "none", "none")),
        "without warm-up, no scaling beats linear": ((large, "none", "none"), (large, "linear", "none")),
        "without warm-up, AdaScale beats linear": ((large, "adascale", "none"), (large, "linear", "none")),
        "LENA with adaptive warm-up beats no scaling": ((large, "lena", "adaptive"), (large, "none", "none")),
    }
    claims = []
    for text, arms in contests.items():
        better, worse = (scores(*arm) for arm in arms)
        if len(better) and len(worse):
            figures = f"{spread(better.tolist())} against {spread(worse.tolist())}"
            claims.append(
                Claim(f"{work}: {text}, for all seeds: {figures}", bool(better.min() > worse.max()))
            )
    return claims


def _plot(grids: Sequence[tuple[str, pd.DataFrame]], path: Path) -> None:
    import seaborn as sns

    columns = max(own["S"].nunique() for _, own in grids)
    with figure_at(path, 1 + 5 * columns, 4.2 * len(grids)) as figure:
        for row, (work, own) in zip(
            figure.subplots(len(grids), columns, squeeze=False, sharey=True), grids, strict=True
        ):
            for axes, (size, points) in zip(
                row, own.assign(test=100 * own["test"]).groupby("S"), strict=False
            ):
                order = ["none", "fixed", "adaptive"]
                sns.stripplot(
                    points,
                    x="scaling",
                    y="test",
                    hue="warm-up",
                    hue_order=order,
                    dodge=True,
                    jitter=False,
                    ax=axes,
                )
                axes.set(ylabel="test accuracy, %, for each seed", ylim=(0, 110 * own["test"].max()))
                axes.set_title(f"S = {size}: {work}", fontsize="medium")
                # Inside the axes, its dots would pass for results.
                sns.move_legend(axes, "upper center", bbox_to_anchor=(0.5, -0.16), ncols=3, frameon=False)
