"""In this public case a fixed and an adaptive batch race to one test accuracy, on each link and seed.

The runs without `test_every` are in no race: they are the arms that time the gradient statistics.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from bench.records.schema import Claim
from bench.report.columns import PHASE_COLUMNS, cells
from bench.report.plots import saved_figure
from bench.report.runs import Repeats, Run, by_config, group_by
from bench.report.statistics import Spread, ratio, spread
from bench.report.summary import describe_workload, notes
from bench.report.table import Row, Table
from bench.studies.outcome import Outcome, all_agree

# The report's iterations a second, on one A100: DDP's over AdaptDL's.
_PUBLISHED = 17.467 / 6.656
_KEY = (
    "The timing arms run with check=none, since a replay of VGG-16 takes longer than they do. The target is "
    "the highest whole percentage that every run reaches. Times are the mean over the seeds [least, most]."
)
_FORMATS = {"step over DDP's": ".2f", "published": ".2f", **dict.fromkeys(PHASE_COLUMNS, ",.0f")}
_FORMATS |= {"largest batch": ".0f", "target": ".0%", "seconds to it": ".1f", "epochs to it": ".1f"}
_FORMATS |= {"last accuracy": ".1%", "over fixed": ".2f"}


@dataclass(frozen=True)
class _Race:
    """The fixed and the adaptive runs on one link, and the accuracy that they race to."""

    runs: Sequence[Run]
    target: float

    @property
    def link(self) -> str:
        return str(self.runs[0]["link"] or "loopback")

    @property
    def over_fixed(self) -> Spread | None:
        """The adaptive batch's seconds to the target over the fixed one's, seed by seed."""
        reached = {(_batch(run), run["seed"]): run.first_reading_at(self.target) for run in self.runs}
        seeds = [seed for batch, seed in reached if batch == "adaptive"]
        pairs = ((reached["adaptive", seed], reached.get(("fixed", seed))) for seed in seeds)
        return spread(adaptive.seconds / fixed.seconds for adaptive, fixed in pairs if adaptive and fixed)

    @property
    def pays(self) -> bool:
        return bool(self.over_fixed and max(self.over_fixed.values) < 1)


def adaptive_batch(runs: Sequence[Run], folder: Path) -> Outcome:
    """What the gradient statistics cost a step, and how soon an adaptive batch reaches an accuracy."""
    costs, claims = _costs([v for v in by_config(runs) if not v.first["test_every"] and v.timed])
    tables = {"statistics_cost": Table(costs, _FORMATS)} if costs else {}
    racing = [run for run in runs if run["test_every"]]
    if racing:
        races = list(_races(racing))
        tables["time_to_accuracy"] = Table((row for race in races for row in _rows(race)), _FORMATS)
        claims += [all_agree(racing), *_claims(races)]
        _plot(races, folder / "adaptive_batch.png")
    return Outcome(tables, claims, [_KEY, *notes(runs)])


def _costs(variants: Sequence[Repeats]) -> tuple[Sequence[Row], list[Claim]]:
    """Set each timing arm's step against that of the arm with neither statistics nor a loader process."""
    arms = {(v.first["statistics"], bool(v.first["loader_workers"])): v for v in variants}
    plain = arms.get(("needed", False))
    if plain is None:
        return [], [Claim("there is a timed run without statistics", False)]
    slowdowns = {arm: ratio(plain.speeds, variant.speeds) for arm, variant in arms.items()}
    rows = [
        {"arm": variant.first.arm, **cells(variant, "model", "verdict"), "step over DDP's": slowdowns[arm]}
        | {"published": _PUBLISHED if arm[0] == "adaptdl" else None}
        | cells(variant, *PHASE_COLUMNS, "origin")
        for arm, variant in arms.items()
    ]
    theirs = slowdowns.pop(("adaptdl", False), None)
    if theirs is None:
        return rows, []
    others = max(slowdown.median for slowdown in slowdowns.values())
    text = f"AdaptDL's statistics cost most: a step of {theirs.median:.2f}, against at most {others:.2f}"
    return rows, [Claim(text, theirs.median > others)]


def _races(runs: Sequence[Run]) -> Iterator[_Race]:
    """Yield the fastest link's race first. The target is the highest whole percentage that all runs reach."""
    for work in group_by(runs, lambda run: describe_workload([run])):
        best = (max((reading.test_accuracy for reading in run.record.readings), default=0) for run in work)
        target = math.floor(100 * min(best) + 1e-9) / 100
        work.sort(key=lambda run: -min((link.bits_per_second for link in run.record.links), default=math.inf))
        for on_one_link in group_by(work, lambda run: run.key_without("adaptive_batch", "seed")):
            yield _Race(on_one_link, target)


def _rows(race: _Race) -> Iterator[Row]:
    for runs in group_by(sorted(race.runs, key=lambda run: run["adaptive_batch"]), _batch):
        reached = list(filter(None, (run.first_reading_at(race.target) for run in runs)))
        yield {
            "work": describe_workload(runs),
            "link": race.link,
            "batch": _batch(runs[0]),
            "verdict": Repeats(runs).verdict,
            "largest batch": spread(run.steps["samples"].max() for run in runs),
            "target": race.target,
            "seconds to it": spread(reading.seconds for reading in reached),
            "over fixed": race.over_fixed if runs[0]["adaptive_batch"] else None,
            "epochs to it": spread(reading.epochs for reading in reached),
            "last accuracy": spread(run.record.test_accuracy for run in runs),
            "origin": runs[0].origin,
        }


def _claims(races: Sequence[_Race]) -> Iterator[Claim]:
    adaptive = [run for race in races for run in race.runs if run["adaptive_batch"]]
    grew = sum(max(run.steps["samples"]) > run.config.samples_per_step for run in adaptive)
    yield Claim(f"the batch grew in {grew} of {len(adaptive)} adaptive runs", grew == len(adaptive) > 0)
    for work in group_by(races, lambda race: describe_workload(race.runs)):
        if len(work) < 2 or not all(race.over_fixed for race in work):
            continue
        means = [float(race.over_fixed or 0) for race in work]
        ends = f"{means[0]:.2f} on {work[0].link}, {means[-1]:.2f} on {work[-1].link}"
        text = f"the slower the link, the less of the fixed batch's time adapting takes: {ends}"
        yield Claim(text, all(a > b for a, b in pairwise(means)))
        first = next((race for n, race in enumerate(work) if all(r.pays for r in work[n:])), work[-1])
        yield Claim(f"adapting is sooner for every seed on {first.link} and all slower links", first.pays)


def _plot(races: Sequence[_Race], path: Path) -> None:
    """Draw a column for each link, with the test accuracy above the global batch."""
    with saved_figure(path, max(7, 2.4 * len(races)), 6) as figure:
        grid = figure.subplots(2, len(races), squeeze=False, sharex=True, sharey="row")
        lines = {}
        for (accuracy, sizes), race in zip(grid.T, races, strict=True):
            for run in race.runs:
                readings, steps = run.record.readings, run.steps
                style = {"color": "C1" if run["adaptive_batch"] else "C0", "linewidth": 1}
                points = [r.seconds for r in readings], [100 * r.test_accuracy for r in readings]
                (lines[f"{_batch(run)} batch"],) = accuracy.plot(*points, **style)
                full = steps[steps["timed"] == 1]
                sizes.plot(steps["seconds"].cumsum()[full.index], full["samples"], **style)
            lines["the target"] = accuracy.axhline(100 * race.target, color="0.4", linewidth=0.8)
            accuracy.set_title(f"{race.link} ({race.runs[0].origin})", fontsize="medium")
            sizes.set(xlabel="seconds of training")
        grid[0, 0].set(ylabel="test accuracy, %, for each seed")
        grid[1, 0].set(ylabel="global batch", ylim=0)
        figure.legend(list(lines.values()), list(lines), loc="outside upper center", ncols=3, frameon=False)


def _batch(run: Run) -> str:
    return "adaptive" if run["adaptive_batch"] else "fixed"
