"""Races the methods that send less against DDP, by their time to a target accuracy on several links."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.errors import listed
from bench.records import Verdict
from bench.records.schema import Claim
from bench.report.convergence import (
    Convergence,
    baseline_of,
    convergence_notes,
    convergence_table,
    convergences,
    is_quicker,
)
from bench.report.plots.accuracy import accuracy_against_bytes, accuracy_against_time
from bench.report.runs import Run, group_by
from bench.report.statistics import Estimate, estimate
from bench.report.table import Table
from bench.studies.outcome import Outcome, true_of_all

# The claims were committed before the study's runs were made.
_MOST_POINTS_LOST, _MOST_POINTS_LOST_BY_FLOAT16 = 1.0, 0.2
_MOST_GAIN_ON_THE_FASTEST = 1.25
_LOST = "points of accuracy lost"


def sending_less(runs: Sequence[Run], folder: Path) -> Outcome:
    """Methods that send less, by their time to a target accuracy on emulated links."""
    rows = convergences(runs)
    accuracy_against_time(rows, folder / "accuracy_time.png")
    accuracy_against_bytes(rows, folder / "accuracy_bytes.png")
    # Each lossy method's rows from the slowest link on, with each row's baseline.
    pairs = [(row, base) for row in rows if row.is_lossy and (base := baseline_of(row, rows))]
    methods = group_by(pairs, lambda pair: (pair[0].workload, pair[0].name))
    summary = [
        {"method": races[0][0].name, "pays on": _paying_links(races), _LOST: _points_lost(*races[0])}
        for races in methods
    ]
    sentences = [
        f"{row['method']} pays on {row['pays on']}, and costs {row[_LOST]:.2f} points of final accuracy."
        for row in summary
        if row[_LOST]
    ]
    tables = {
        "summary": Table(summary, {_LOST: ".2f"}),
        "time_to_accuracy": convergence_table(rows).without_empty_columns(),
    }
    return Outcome(tables, list(_claims(runs, rows, methods)), [*sentences, *convergence_notes(rows)])


Race = tuple[Convergence, Convergence]  # a method and its baseline, on one link


def _paying_links(races: Sequence[Race]) -> str:
    """Name the links on which a method is detectably quicker to the target than its baseline."""
    paying = [row.link for row, base in races if is_quicker(row, base)]
    if not paying:
        return "none of these links"
    is_from_the_slowest = paying == [row.link for row, _ in races[: len(paying)]]
    return f"{paying[-1]} and slower" if is_from_the_slowest and len(paying) > 1 else listed(paying)


def _points_lost(row: Convergence, base: Convergence) -> Estimate | None:
    """Return by how many points its final accuracy is below the baseline's, seed by seed."""
    own, theirs = ({run["seed"]: run.record.test_accuracy or 0 for run in r.trained} for r in (row, base))
    lost = [100 * (theirs[seed] - own[seed]) for seed in own if seed in theirs]
    return estimate(lost) if lost else None


def _claims(
    runs: Sequence[Run], rows: Sequence[Convergence], methods: Sequence[Sequence[Race]]
) -> Iterator[Claim]:
    as_declared = [r.record.agrees and (r.record.verdict == Verdict.APPROXIMATE) == r.is_lossy for r in runs]
    yield true_of_all("runs are approximate if lossy, and otherwise agree with the reference", as_declared)
    trainings = [same[0] for same in group_by(rows, lambda row: (row.workload, row.name))]
    reached = [row.reached == len(row.trained) for row in trainings]
    yield true_of_all("methods reach the target with every seed", reached)
    yield true_of_all(
        "lossy methods are detectably quicker to the target than ddp on the slowest link",
        [is_quicker(*races[0]) for races in methods],
    )
    gains = [row.speed_up_over(base) for row, base in (races[-1] for races in methods)]
    yield true_of_all(
        f"lossy methods are at most {_MOST_GAIN_ON_THE_FASTEST} times as quick as ddp on the fastest link",
        [gain is not None and gain.median <= _MOST_GAIN_ON_THE_FASTEST for gain in gains],
    )
    losses = {races[0][0].name: _points_lost(*races[0]) for races in methods}
    yield true_of_all(
        f"lossy methods lose at most {_MOST_POINTS_LOST:g} point of final accuracy, with every seed",
        [lost is not None and lost.high <= _MOST_POINTS_LOST for lost in losses.values()],
    )
    if "ddp_fp16" in losses:
        lost, most = losses["ddp_fp16"], _MOST_POINTS_LOST_BY_FLOAT16
        yield Claim(f"ddp_fp16 loses at most {most} points with every seed", bool(lost and lost.high <= most))
