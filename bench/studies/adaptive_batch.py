"""What the gradient statistics cost a step, and how soon an adaptive batch reaches an accuracy."""

import math
from collections.abc import Sequence
from pathlib import Path

import pandas as pd

from bench.report.plots import figure_at
from bench.report.runs import Launches, Run, by_config, grouped
from bench.report.statistics import ratio
from bench.report.summary import remarks, spread, trained_on
from bench.studies.outcome import Claim, Outcome, all_agree

# The report's iterations a second, on one A100: DDP's over AdaptDL's.
_PUBLISHED = 17.467 / 6.656
_KEY = (
    "The timing arms run with check=none, since a replay of VGG-16 takes longer than they do. The target is "
    "the highest whole percentage that every run reaches. Times are the mean over the seeds [least, most]."
)


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    races = [run for run in runs if run["test_every"]]
    costs, claims = _costs([v for v in by_config(runs) if not v.first["test_every"] and v.timed])
    groups = grouped(races, lambda run: run.work_but("adaptive_batch", "seed"))
    rows = [row for group in groups for row in _times_to_target(group)]
    if races:
        claims.append(all_agree(races))
        adaptive = [run for run in races if run["adaptive_batch"]]
        grew = sum(max(run.steps["samples"]) > run.config.samples_per_step for run in adaptive)
        claims.append(
            Claim(f"the batch grew in {grew} of {len(adaptive)} adaptive runs", grew == len(adaptive) > 0)
        )
        _plot(groups, folder / "adaptive_batch.png")
    tables = {"statistics_cost": costs, "time_to_accuracy": pd.DataFrame(rows)}
    return Outcome(
        {name: table for name, table in tables.items() if len(table)}, claims, [_KEY, *remarks(runs)]
    )


def _costs(variants: Sequence[Launches]) -> tuple[pd.DataFrame, list[Claim]]:
    arms = {(v.first["statistics"], bool(v.first["loader_workers"])): v for v in variants}
    if (plain := arms.get(("needed", False))) is None:
        return pd.DataFrame(), [Claim("there is a timed run without statistics", False)]
    slowdowns = {
        arm: ratio(v.figures("step_seconds"), plain.figures("step_seconds")) for arm, v in arms.items()
    }
    rows = [
        {
            "arm": variant.first.arm,
            "model": variant.first["model"],
            "verdict": variant.verdict,
            "step over DDP's": f"{slowdowns[arm]:.2f}",
            "published": f"{_PUBLISHED:.2f}" if arm[0] == "adaptdl" else "-",
            **{f"{phase} ms": f"{1000 * seconds:,.0f}" for phase, seconds in variant.phases.items()},
            "origin": variant.first.origin,
        }
        for arm, variant in arms.items()
    ]
    claims = []
    if theirs := slowdowns.pop(("adaptdl", False), None):
        others = max(slowdown.median for slowdown in slowdowns.values())
        text = f"AdaptDL's statistics cost most: a step of {theirs.median:.2f}, against at most {others:.2f}"
        claims.append(Claim(text, theirs.median > others))
    return pd.DataFrame(rows), claims


def _title(group: Sequence[Run]) -> str:
    run = group[0]
    return f"{trained_on(group)}, {run.origin}" + (f" at {run['link']}" if run["link"] else "")


def _target(group: Sequence[Run]) -> float:
    best = (max((reading.test_accuracy for reading in run.record.readings), default=0) for run in group)
    return math.floor(100 * min(best) + 1e-9) / 100


def _times_to_target(group: Sequence[Run]) -> list[dict[str, str]]:
    target, rows = _target(group), []
    for adaptive in (False, True):
        if own := [run for run in group if run["adaptive_batch"] == adaptive]:
            reached = [
                next((r for r in run.record.readings if r.test_accuracy >= target), None) for run in own
            ]
            rows.append(
                {
                    "work": _title(group),
                    "batch": "adaptive" if adaptive else "fixed",
                    "verdict": Launches(own).verdict,
                    "largest batch": spread([run.steps["samples"].max() for run in own], ".0f"),
                    "target": f"{target:.0%}",
                    "seconds to it": spread([reading.seconds for reading in reached if reading], ".1f"),
                    "epochs to it": spread([reading.epochs for reading in reached if reading], ".1f"),
                    "last accuracy": spread([run.record.test_accuracy for run in own]),
                }
            )
    return rows


def _plot(groups: Sequence[Sequence[Run]], path: Path) -> None:
    with figure_at(path, 11, 4 * len(groups)) as figure:
        for (race, sizes), group in zip(figure.subplots(len(groups), 2, squeeze=False), groups, strict=True):
            lines = {}
            for run in group:
                readings, steps = run.record.readings, run.steps
                name, colour = ("adaptive", "C1") if run["adaptive_batch"] else ("fixed", "C0")
                points = [r.seconds for r in readings], [100 * r.test_accuracy for r in readings]
                (lines[name],) = race.plot(*points, color=colour, linewidth=1)
                full = steps[steps["timed"] == 1]
                sizes.plot(steps["seconds"].cumsum()[full.index], full["samples"], color=colour, linewidth=1)
            race.axhline(100 * _target(group), color="0.4", linewidth=0.8)
            race.set(xlabel="seconds of training", ylabel="test accuracy, %, for each seed")
            race.set_title(_title(group), loc="left", fontsize="medium")
            race.legend(list(lines.values()), list(lines))
            sizes.set(xlabel="seconds of training", ylabel="global batch", ylim=0)
