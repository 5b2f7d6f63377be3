"""Compares ways to scale and warm up the learning rate, at a small and at a large batch.

An arm is a workload, a batch size, a scaling rule and a warm-up, and has several seeds.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import pandas as pd

from bench.errors import plural
from bench.records import Status
from bench.records.schema import Claim
from bench.report.plots import LEGEND_BELOW, saved_figure
from bench.report.runs import Run
from bench.report.statistics import estimate, spread
from bench.report.summary import describe_workload, notes
from bench.report.table import Table, to_csv
from bench.studies.outcome import Outcome

_KEY = (
    "S: micro-batches in a step. Accuracies are the last epoch's, as the mean over the seeds [least, most]. "
    "A run that diverged counts as guessing. A claim's [interval] has 95% confidence from six seeds on. "
    "epochs.csv has every epoch of every run."
)
_PUBLISHED = (
    "Published (LENA, WWW 2022): it reaches one worker's accuracy in the fewest updates, up to 45.2% fewer "
    "than the next best. Our target is the worst seed's accuracy at the smallest S, unscaled, and is tested "
    "each epoch."
)
_ARM = ["work", "S", "scaling", "warm-up"]
_FORMATS = {"train accuracy": ".1%", "test accuracy": ".1%", "updates to the target": ".0f"}


def large_batch(runs: Sequence[Run], folder: Path) -> Outcome:
    """Ways to scale and warm up the learning rate, compared at a small and a large batch."""
    finals = pd.DataFrame(_arm(run) | _final(run) for run in runs)
    is_smallest = finals["S"] == finals.groupby("work")["S"].transform("min")
    targets = finals[is_smallest & (finals["scaling"] == "none")].groupby("work")["test"].min()
    reached = (run.first_reading_at(targets.get(describe_workload([run])) or math.inf) for run in runs)
    finals["reached"] = [reading.updates if reading else None for reading in reached]
    epochs = Table(_arm(run) | vars(reading) for run in runs for reading in run.record.readings)
    (folder / "epochs.csv").write_text(to_csv(epochs), "utf-8")
    rows = [
        {
            **dict(zip(_ARM, arm, strict=True)),
            "seeds": len(seeds),
            "diverged": seeds["diverged"].sum(),
            "verdict": "/".join(seeds["verdict"].unique()),
            "updates": seeds["updates"].max(),
            "train accuracy": spread(seeds["train"]),
            "test accuracy": spread(seeds["test"]),
            "updates to the target": spread(seeds["reached"], out_of=len(seeds)),
        }
        for arm, seeds in finals.sort_values("S", kind="stable").groupby(_ARM, sort=False)
    ]
    wrong = [r for r in runs if not r.record.agrees and (r.record.finding or r.record.status == Status.OK)]
    text = f"{len(wrong)} of {len(runs)} runs are different, or unchecked without diverging"
    claims = [Claim(text, not wrong)]
    bests = []
    workloads = {str(name): frame for name, frame in finals.groupby("work", sort=False)}
    grids = {name: frame for name, frame in workloads.items() if frame["scaling"].nunique() > 1}
    for name, frame in grids.items():
        claims += _claims(name, frame)
        large = frame[frame["S"] == frame["S"].max()].groupby(["scaling", "warm-up"])["test"].mean()
        best = " with warm-up ".join(large.idxmax())
        bests.append(f"Ours, {name}: the best is {best}, at {large.max():.1%}.")
    _plot(grids or workloads, folder / "large_batch.png")
    return Outcome({"large_batch": Table(rows, _FORMATS)}, claims, [_KEY, _PUBLISHED, *bests, *notes(wrong)])


def _arm(run: Run) -> dict[str, object]:
    micro_batches = run.config.samples_per_step // run["batch_size"]
    arm = (describe_workload([run]), micro_batches, run["lr_scaling"], run["warmup"])
    return dict(zip(_ARM, arm, strict=True)) | {"seed": run["seed"]}


def _final(run: Run) -> dict[str, object]:
    """Return how a run ended. One that diverged gets the accuracy of guessing."""
    record = run.record
    diverged = record.status == Status.DIVERGED
    return {
        "diverged": diverged,
        "verdict": record.verdict,
        "updates": record.steps,
        "train": None if diverged or not record.readings else record.readings[-1].train_accuracy,
        "test": 1 / record.environment["data"]["classes"] if diverged else record.test_accuracy,
    }


def _claims(workload: str, finals: pd.DataFrame) -> Iterator[Claim]:
    """Claim that one arm leads another. The whole interval of its lead, seed by seed, must be above 0."""
    small, large = finals["S"].min(), finals["S"].max()
    unscaled, linear, adascale = ((large, scaling, "none") for scaling in ("none", "linear", "adascale"))
    lena = (large, "lena", "adaptive")
    contests = {
        f"unscaled, S={small} beats S={large}": ((small, "none", "none"), unscaled),
        "without warm-up, no scaling beats linear": (unscaled, linear),
        "without warm-up, AdaScale beats linear": (adascale, linear),
        "LENA with adaptive warm-up beats no scaling": (lena, unscaled),
        "LENA beats AdaScale, as its paper reports": (lena, adascale),
    }
    by_seed = finals.pivot_table("test", "seed", ["S", "scaling", "warm-up"])
    for text, (better, worse) in contests.items():
        if better not in by_seed or worse not in by_seed:
            continue
        leads = (by_seed[better] - by_seed[worse]).dropna()
        if len(leads):
            lead = estimate((100 * leads).tolist())
            figures = f"by {lead:.1f} points in the median of {plural(len(leads), 'seed')}"
            yield Claim(f"{workload}: {text}, {figures}", lead.low > 0)


def _plot(grids: Mapping[str, pd.DataFrame], path: Path) -> None:
    """Draw every seed's accuracy, in a row of panels for each workload and a column for each batch size."""
    import seaborn as sns

    columns = max(finals["S"].nunique() for finals in grids.values())
    style = {"hue_order": ["none", "fixed", "adaptive"], "dodge": True, "jitter": False, "alpha": 0.6}
    with saved_figure(path, 1 + 5 * columns, 4.2 * len(grids)) as figure:
        rows = figure.subplots(len(grids), columns, squeeze=False, sharey=True)
        for row, (workload, finals) in zip(rows, grids.items(), strict=True):
            by_size = finals.assign(test=100 * finals["test"]).groupby("S")
            for axes, (size, points) in zip(row, by_size, strict=False):
                sns.stripplot(points, x="scaling", y="test", hue="warm-up", ax=axes, **style)
                axes.set(ylabel="test accuracy, %, for each seed", ylim=(0, 110 * finals["test"].max()))
                axes.set_title(f"S = {size}: {workload}", fontsize="medium")
                sns.move_legend(axes, ncols=3, **LEGEND_BELOW)  # inside, its dots would pass for results
