"""What the gradient statistics cost a step, and how soon an adaptive batch reaches an accuracy."""

from collections.abc import Sequence
from pathlib import Path

from bench.records.claims import Claim
from bench.report.runs import PHASE_COLUMNS, Repeats, Run, by_config
from bench.report.statistics import ratio
from bench.report.summary import notes
from bench.report.table import Row, Table
from bench.studies import time_to_accuracy
from bench.studies.outcome import Outcome, all_agree

# The report's iterations a second, on one A100: DDP's over AdaptDL's.
_PUBLISHED = 17.467 / 6.656
_KEY = (
    "The timing arms run with check=none, since a replay of VGG-16 takes longer than they do. The target is "
    "the highest whole percentage that every run reaches. Times are the mean over the seeds [least, most]."
)
_FORMATS = {"step over DDP's": ".2f", "published": ".2f", **dict.fromkeys(PHASE_COLUMNS, ",.0f")}


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    costs, claims = _costs([v for v in by_config(runs) if not v.first["test_every"] and v.timed])
    tables = {"statistics_cost": Table(costs, _FORMATS)} if costs else {}
    if racing := [run for run in runs if run["test_every"]]:
        races = time_to_accuracy.races(racing)
        tables["time_to_accuracy"] = time_to_accuracy.table(races)
        claims += [all_agree(racing), *time_to_accuracy.claims(races)]
        time_to_accuracy.plot(races, folder / "adaptive_batch.png")
    return Outcome(tables, claims, [_KEY, *notes(runs)])


def _costs(variants: Sequence[Repeats]) -> tuple[Sequence[Row], list[Claim]]:
    arms = {(v.first["statistics"], bool(v.first["loader_workers"])): v for v in variants}
    if (plain := arms.get(("needed", False))) is None:
        return [], [Claim("there is a timed run without statistics", False)]
    slowdowns = {arm: ratio(plain.speeds, v.speeds) for arm, v in arms.items()}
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
