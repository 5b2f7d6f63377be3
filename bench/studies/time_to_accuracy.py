"""A fixed and an adaptive batch race to one test accuracy, on each link and with several seeds."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from bench.records.claims import Claim
from bench.report.plots import saved_figure
from bench.report.runs import Repeats, Run, group_by
from bench.report.statistics import Spread, spread
from bench.report.summary import describe_workload
from bench.report.table import Table

_FORMATS = {"largest batch": ".0f", "target": ".0%", "seconds to it": ".1f", "epochs to it": ".1f"}
_FORMATS |= {"last accuracy": ".1%", "over fixed": ".2f"}
_BATCHES = {False: "fixed", True: "adaptive"}


@dataclass(frozen=True)
class Race:
    runs: Sequence[Run]  # on one link
    target: float

    @property
    def link(self) -> str:
        return str(self.runs[0]["link"] or "loopback")

    def seconds(self, is_adaptive: bool) -> dict[int, float]:
        """To the target, by seed."""
        own = (run for run in self.runs if run["adaptive_batch"] == is_adaptive)
        return {run["seed"]: at.seconds for run in own if (at := run.first_reading_at(self.target))}

    @property
    def over_fixed(self) -> Spread | None:
        fixed, adaptive = self.seconds(False), self.seconds(True)
        return spread(adaptive[seed] / fixed[seed] for seed in adaptive if seed in fixed)

    @property
    def pays(self) -> bool:
        return bool(self.over_fixed and max(self.over_fixed.values) < 1)


def races(runs: Sequence[Run]) -> list[Race]:
    """The fastest link first. The target is the highest whole percentage that all runs reach."""
    found = []
    for work in group_by(runs, lambda run: describe_workload([run])):
        best = (max((reading.test_accuracy for reading in run.record.readings), default=0) for run in work)
        target = math.floor(100 * min(best) + 1e-9) / 100
        work.sort(key=lambda run: -min((link.bits_per_second for link in run.record.links), default=math.inf))
        found += [
            Race(one, target) for one in group_by(work, lambda r: r.key_without("adaptive_batch", "seed"))
        ]
    return found


def table(races: Sequence[Race]) -> Table:
    rows = []
    for race in races:
        for runs in group_by(sorted(race.runs, key=_is_adaptive), _is_adaptive):
            reached = [reading for run in runs if (reading := run.first_reading_at(race.target))]
            rows.append(
                {
                    "work": describe_workload(runs),
                    "link": race.link,
                    "batch": _BATCHES[_is_adaptive(runs[0])],
                    "verdict": Repeats(runs).verdict,
                    "largest batch": spread(run.steps["samples"].max() for run in runs),
                    "target": race.target,
                    "seconds to it": spread(reading.seconds for reading in reached),
                    "over fixed": race.over_fixed if _is_adaptive(runs[0]) else None,
                    "epochs to it": spread(reading.epochs for reading in reached),
                    "last accuracy": spread(run.record.test_accuracy for run in runs),
                    "origin": runs[0].origin,
                }
            )
    return Table(rows, _FORMATS)


def claims(races: Sequence[Race]) -> Iterator[Claim]:
    adaptive = [run for race in races for run in race.runs if _is_adaptive(run)]
    grew = sum(max(run.steps["samples"]) > run.config.samples_per_step for run in adaptive)
    yield Claim(f"the batch grew in {grew} of {len(adaptive)} adaptive runs", grew == len(adaptive) > 0)
    for work in group_by(races, lambda race: describe_workload(race.runs)):
        if len(work) < 2 or not all(race.over_fixed for race in work):
            continue
        means = [float(race.over_fixed or 0) for race in work]
        text = f"the slower the link, the less of the fixed batch's time adapting takes: {means[0]:.2f} on"
        yield Claim(
            f"{text} {work[0].link}, {means[-1]:.2f} on {work[-1].link}",
            all(a > b for a, b in pairwise(means)),
        )
        first = next((race for n, race in enumerate(work) if all(r.pays for r in work[n:])), work[-1])
        yield Claim(f"adapting is sooner for every seed on {first.link} and all slower links", first.pays)


def plot(races: Sequence[Race], path: Path) -> None:
    with saved_figure(path, max(7, 2.4 * len(races)), 6) as figure:
        grid = figure.subplots(2, len(races), squeeze=False, sharex=True, sharey="row")
        lines = {}
        for (accuracy, sizes), race in zip(grid.T, races, strict=True):
            for run in race.runs:
                readings, steps = run.record.readings, run.steps
                style = {"color": f"C{int(_is_adaptive(run))}", "linewidth": 1}
                points = [r.seconds for r in readings], [100 * r.test_accuracy for r in readings]
                (lines[f"{_BATCHES[_is_adaptive(run)]} batch"],) = accuracy.plot(*points, **style)
                full = steps[steps["timed"] == 1]
                sizes.plot(steps["seconds"].cumsum()[full.index], full["samples"], **style)
            lines["the target"] = accuracy.axhline(100 * race.target, color="0.4", linewidth=0.8)
            accuracy.set_title(f"{race.link} ({race.runs[0].origin})", fontsize="medium")
            sizes.set(xlabel="seconds of training")
        grid[0, 0].set(ylabel="test accuracy, %, for each seed")
        grid[1, 0].set(ylabel="global batch", ylim=0)
        figure.legend(list(lines.values()), list(lines), loc="outside upper center", ncols=3, frameon=False)


def _is_adaptive(run: Run) -> bool:
    return bool(run["adaptive_batch"])
