"""What the gradient statistics cost a step, and how soon an adaptive batch reaches an accuracy."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.report.plots import saved_figure
from bench.report.runs import PHASE_COLUMNS, Repeats, Run, by_config, group_by
from bench.report.statistics import ratio, spread
from bench.report.summary import describe_workload, notes
from bench.report.table import Row, Table
from bench.studies.outcome import Claim, Outcome, all_agree

# The report's iterations a second, on one A100: DDP's over AdaptDL's.
_PUBLISHED = 17.467 / 6.656
_KEY = (
    "The timing arms run with check=none, since a replay of VGG-16 takes longer than they do. The target is "
    "the highest whole percentage that every run reaches. Times are the mean over the seeds [least, most]."
)
_FORMATS = {"step over DDP's": ".2f", "published": ".2f", **dict.fromkeys(PHASE_COLUMNS, ",.0f")}
_FORMATS |= {"largest batch": ".0f", "target": ".0%", "seconds to it": ".1f", "epochs to it": ".1f"}
_FORMATS |= {"last accuracy": ".1%"}


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    races = [run for run in runs if run["test_every"]]
    costs, claims = _costs([v for v in by_config(runs) if not v.first["test_every"] and v.timed])
    groups = group_by(races, lambda run: run.key_without("adaptive_batch", "seed"))
    rows = [row for group in groups for row in _times_to_target(group)]
    if races:
        claims.append(all_agree(races))
        adaptive = [run for run in races if run["adaptive_batch"]]
        grew = sum(max(run.steps["samples"]) > run.config.samples_per_step for run in adaptive)
        text = f"the batch grew in {grew} of {len(adaptive)} adaptive runs"
        claims.append(Claim(text, grew == len(adaptive) > 0))
        _plot(groups, folder / "adaptive_batch.png")
    named = {"statistics_cost": costs, "time_to_accuracy": rows}
    tables = {name: Table(rows, _FORMATS) for name, rows in named.items() if rows}
    return Outcome(tables, claims, [_KEY, *notes(runs)])


def _costs(variants: Sequence[Repeats]) -> tuple[Sequence[Row], list[Claim]]:
    arms = {(v.first["statistics"], bool(v.first["loader_workers"])): v for v in variants}
    if (plain := arms.get(("needed", False))) is None:
        return [], [Claim("there is a timed run without statistics", False)]
    slowdowns = {
        arm: ratio(v.values("step_seconds"), plain.values("step_seconds")) for arm, v in arms.items()
    }
    rows = [
        {
            "arm": variant.first.arm,
            "model": variant.first["model"],
            "verdict": variant.verdict,
            "step over DDP's": slowdowns[arm],
            "published": _PUBLISHED if arm[0] == "adaptdl" else None,
            **variant.phases_ms,
            "origin": variant.first.origin,
        }
        for arm, variant in arms.items()
    ]
    claims = []
    if theirs := slowdowns.pop(("adaptdl", False), None):
        others = max(slowdown.median for slowdown in slowdowns.values())
        text = f"AdaptDL's statistics cost most: a step of {theirs.median:.2f}, against at most {others:.2f}"
        claims.append(Claim(text, theirs.median > others))
    return rows, claims


def _title(group: Sequence[Run]) -> str:
    run = group[0]
    return f"{describe_workload(group)}, {run.origin}" + (f" at {run['link']}" if run["link"] else "")


def _target(group: Sequence[Run]) -> float:
    best = (max((reading.test_accuracy for reading in run.record.readings), default=0) for run in group)
    return math.floor(100 * min(best) + 1e-9) / 100


def _times_to_target(group: Sequence[Run]) -> Iterator[Row]:
    target = _target(group)
    for runs in group_by(sorted(group, key=lambda run: run["adaptive_batch"]), _batch_kind):
        reached = [reading for run in runs if (reading := run.first_reading_at(target))]
        yield {
            "work": _title(group),
            "batch": _batch_kind(runs[0]),
            "verdict": Repeats(runs).verdict,
            "largest batch": spread(run.steps["samples"].max() for run in runs),
            "target": target,
            "seconds to it": spread(reading.seconds for reading in reached),
            "epochs to it": spread(reading.epochs for reading in reached),
            "last accuracy": spread(run.record.test_accuracy for run in runs),
        }


def _batch_kind(run: Run) -> str:
    return "adaptive" if run["adaptive_batch"] else "fixed"


def _plot(groups: Sequence[Sequence[Run]], path: Path) -> None:
    with saved_figure(path, 11, 4 * len(groups)) as figure:
        for (race, sizes), group in zip(figure.subplots(len(groups), 2, squeeze=False), groups, strict=True):
            lines = {}
            for run in group:
                readings, steps = run.record.readings, run.steps
                colour = "C1" if run["adaptive_batch"] else "C0"
                points = [r.seconds for r in readings], [100 * r.test_accuracy for r in readings]
                (lines[_batch_kind(run)],) = race.plot(*points, color=colour, linewidth=1)
                full = steps[steps["timed"] == 1]
                sizes.plot(steps["seconds"].cumsum()[full.index], full["samples"], color=colour, linewidth=1)
            race.axhline(100 * _target(group), color="0.4", linewidth=0.8)
            race.set(xlabel="seconds of training", ylabel="test accuracy, %, for each seed")
            race.set_title(_title(group), loc="left", fontsize="medium")
            race.legend(list(lines.values()), list(lines))
            sizes.set(xlabel="seconds of training", ylabel="global batch", ylim=0)
