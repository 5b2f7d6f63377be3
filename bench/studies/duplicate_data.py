"""Counts what each way of making a DataLoader gives the ranks, from the samples that they drew.

Their overlaps and coverage must be those that probability predicts, and the verifier must name duplicates.
"""

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

import pandas as pd

from bench.records import SAMPLES, Cause
from bench.records.schema import Claim
from bench.report.plots import DASHES, saved_figure
from bench.report.runs import Repeats, Run, group_by
from bench.report.statistics import spread
from bench.report.summary import describe_workload
from bench.report.table import Table
from bench.studies.outcome import Outcome, all_agree

_ARMS = {
    "none": "no sampler",
    "extra_call": "no sampler, and rank 0's extra call",
    "rank_seed": "a seed for each rank",
    "rank_generator": "a generator for each rank",
    "distributed": "DistributedSampler",
}
_MOST_OVERLAP_BY_CHANCE = 0.5
_PUBLISHED = (
    "Published, for no sampler and the extra call: ranks 1 to 3 draw identical batches, and rank 0 differs."
)
_KEY = (
    "Overlap: the share of a rank's batch that the other also drew in that step. An epoch: as many draws as "
    "there are samples. Both are from the runs that recorded their samples. Accuracy: the mean over the "
    "seeds [least, most]."
)


def duplicate_data(runs: Sequence[Run], folder: Path) -> Outcome:
    """What each way of making a DataLoader gives the ranks, counted from the samples that they drew."""
    arms = {group[0]["sampler"]: group for group in group_by(runs, lambda run: run["sampler"])}
    counts = {arm: pd.DataFrame(_counts(run) for run in arms[arm] if run["record_samples"]) for arm in arms}
    if not all(map(len, counts.values())):
        return Outcome({}, [Claim("each sampler has a run with record_samples=true", False)])
    rows, claims = [], []
    for arm, group in arms.items():
        name = _ARMS.get(arm, arm)
        mean = counts[arm].drop(columns="coverage").mean()
        causes = {r.record.finding.cause if r.record.finding else r.record.verdict for r in group}
        rows.append(
            {
                "arm": name,
                "verdict or cause": "/".join(sorted(causes)),
                "overlap 0 and 1": mean["first"],
                "overlap of the last two": mean["last"],
                "distinct in a step": f"{mean['step']:.1f} of {group[0].config.samples_per_step}",
                "distinct in an epoch": None if math.isnan(mean["epoch"]) else mean["epoch"],
                f"accuracy at step {group[0].record.steps}": spread(r.record.test_accuracy for r in group),
            }
        )
        claims.append(_claim(arm, name, group, mean))
    _plot(arms, counts, folder / "duplicate_data.png")
    shares = {key: ".1%" for row in rows for key, cell in row.items() if not isinstance(cell, str)}
    table = Table(rows, shares)
    return Outcome({"duplicate_data": table}, claims, [describe_workload(runs), _KEY, _PUBLISHED])


def _counts(run: Run) -> dict[str, object]:
    """Count the overlap of the first and the last two ranks, and the distinct samples drawn so far."""
    frame = pd.read_csv(run.folder / SAMPLES, dtype={"samples": str})
    draws = frame.assign(samples=frame["samples"].str.split()).explode("samples")
    by_rank = draws.groupby(["step", "rank"])["samples"].agg(set).unstack()
    total = run.record.environment["data"]["train"]
    first_draws = draws.groupby("samples")["step"].min().value_counts()
    coverage = first_draws.reindex(by_rank.index, fill_value=0).cumsum().to_numpy() / total

    def overlap(one: int, other: int) -> float:
        return fmean(len(a & b) / len(a) for a, b in zip(by_rank[one], by_rank[other], strict=True))

    epoch = math.ceil(total / run.config.samples_per_step)
    return {
        "first": overlap(0, min(1, run.ranks - 1)),
        "last": overlap(max(0, run.ranks - 2), run.ranks - 1),
        "step": draws.groupby("step")["samples"].nunique().median(),
        "epoch": coverage[epoch - 1] if epoch <= len(coverage) else math.nan,
        "coverage": coverage,
    }


def _claim(arm: str, name: str, runs: Sequence[Run], mean: pd.Series) -> Claim:
    """Claim that an arm's mean counts are those that its independent orders of the data would give."""
    ranks = runs[0].ranks
    if arm == "distributed":
        holds = mean["first"] == mean["last"] == 0 and mean["epoch"] == 1 and all_agree(runs).holds
        return Claim(f"{name} partitions an epoch, and raises no alarm", holds)
    # Each of k independent orders covers 1/ranks of the data in an epoch's worth of draws.
    orders, same, text = {
        "none": (1, (True, True), "all ranks draw the same batches"),
        "extra_call": (2, (False, True), "all ranks but rank 0 draw the same batches"),
    }.get(arm, (ranks, (False, False), "the ranks' batches differ"))
    expected = 1 - (1 - 1 / ranks) ** orders
    overlaps = zip((mean["first"], mean["last"]), same, strict=True)
    return Claim(
        f"with {name}, {text}, an epoch has about {expected:.0%} of the samples, and the verifier says so",
        all(overlap == 1 if is_same else overlap < _MOST_OVERLAP_BY_CHANCE for overlap, is_same in overlaps)
        and abs(mean["epoch"] - expected) < 0.05
        and all(run.record.finding and run.record.finding.cause == Cause.DUPLICATE_SAMPLES for run in runs),
    )


def _plot(arms: dict[str, list[Run]], counts: dict[str, pd.DataFrame], path: Path) -> None:
    with saved_figure(path, 11, 4.5) as figure:
        coverage, accuracy = figure.subplots(1, 2, width_ratios=(3, 2))
        for number, (arm, dashes) in enumerate(zip(arms, itertools.cycle(DASHES))):
            name = _ARMS.get(arm, arm)
            colour = f"C{number}"
            coverage.plot(100 * counts[arm]["coverage"][0], linestyle=dashes, color=colour, label=name)
            scores = [100 * score for score in Repeats(arms[arm]).values("test_accuracy")]
            accuracy.plot(scores, [name] * len(scores), "o", color=colour)
        coverage.set(xlabel="step", ylabel="samples seen by any rank, %", ylim=0)
        coverage.legend()
        accuracy.set(xlabel="each seed's last test accuracy, %")
        accuracy.invert_yaxis()
        figure.suptitle(describe_workload([run for group in arms.values() for run in group]))
