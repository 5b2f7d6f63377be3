"""Time to accuracy: how long each method takes to reach `target_accuracy`, over all its seeds.

A `Convergence` is one row of the table: one method on one workload and one link. A seed that misses the
target, or diverges, counts as infinitely slow and is never dropped. The seconds come from `clocks`.
"""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from statistics import median
from typing import Any

import numpy as np
import pandas as pd

from bench.config.fields import Fields
from bench.config.schema import BackendConfig
from bench.config.target import LINK_KEYS, PACE_KEYS, idle_keys
from bench.errors import as_typed, listed, plural
from bench.records import Status, Verdict
from bench.report.clocks import LOOPBACK, Clock, OwnClock, PacedClock, join_key, link_of
from bench.report.runs import MACHINE, Repeats, Run, by_config, group_by, varying_keys
from bench.report.statistics import Estimate, estimate, paired_speed_up
from bench.report.table import Format, Table, format_share

LEAST_SEEDS = 3  # for a rank
CURVE_COLUMNS = ("seed", "steps", "seconds", "bytes", "accuracy")
# Seeds say nothing of the clock's own noise, so a method must be ahead by this much more to outrank another.
_LEAST_LEAD = 1.05
# Rows may be set against each other if they agree in these. All else, such as the rate, is the method's.
_WORKLOAD = ("model", "dataset", "loss", "target_accuracy", "nodes", "nproc_per_node", "gpus")
_OF_THE_CLOCK = (*_WORKLOAD, "paced", "paced_speed", "device", *MACHINE, "GiB")
_NOT_OF_THE_METHOD = ("seed", *LINK_KEYS, *PACE_KEYS, "backend.settings")


@dataclass(frozen=True, eq=False)
class Convergence:
    """One method on one workload and one link, over all its seeds."""

    name: str  # short enough for a legend
    launches: Sequence[Run]  # the real trainings, with any repeats of a seed
    clock: Clock
    setting: str = ""  # what tells its workload from the others that were found with it

    @cached_property
    def trained(self) -> list[Run]:
        """Return one run for each seed. Of a seed's repeats that is the first, unless another went wrong."""
        seeds = group_by(sorted(self.launches, key=lambda run: run["seed"]), lambda run: run["seed"])
        return [max(repeats, key=lambda run: run.record.went_wrong) for repeats in seeds]

    @property
    def first(self) -> Run:
        return self.trained[0]

    @property
    def timed_by(self) -> Run:
        """Return a run whose clock gives the seconds: a paced one, or else a training."""
        return self.clock.launches.first

    @property
    def link(self) -> str:
        return link_of(self.timed_by)

    @property
    def link_rate(self) -> float | None:
        return self.timed_by.link_rate

    @property
    def target(self) -> float:
        return float(self.first["target_accuracy"])

    @cached_property
    def workload(self) -> Hashable:
        """Return a key that rows share if they may be set against each other, but for their links."""
        hardware = [key for key in _OF_THE_CLOCK if key not in (*_WORKLOAD, "launcher")]
        return self.first.key_with(*_WORKLOAD), self.timed_by.key_with(*hardware)

    @property
    def how_timed(self) -> str:
        """Return a sentence that says how accuracy and time were joined, or why there is no time."""
        return self.clock.how

    @property
    def verdict(self) -> str:
        return Repeats(self.launches).verdict

    @property
    def is_lossy(self) -> bool:
        return Repeats(self.launches).is_lossy

    @cached_property
    def curves(self) -> pd.DataFrame:
        """Return a row for each reading of each seed. Seconds and bytes are NaN where they are unknown."""
        rows = [
            (run["seed"], reading.updates, seconds, reading.bytes_sent, reading.test_accuracy)
            for run in self.trained
            for reading, seconds in zip(run.record.readings, self.clock.seconds(run), strict=True)
        ]
        types = dict(zip(CURVE_COLUMNS, (int, int, float, float, float), strict=True))
        return pd.DataFrame(rows, columns=list(CURVE_COLUMNS)).astype(types)

    @cached_property
    def arrivals(self) -> pd.DataFrame:
        """Return each seed's steps, seconds and bytes at the target, which are infinite if it missed that."""
        sound = [run["seed"] for run in self.trained if run.record.status == Status.OK]
        curves = self.curves
        reached = curves[(curves["accuracy"] >= self.target) & curves["seed"].isin(sound)]
        firsts = reached.drop_duplicates("seed").set_index("seed")[["steps", "seconds", "bytes"]]
        return firsts.astype(float).reindex([run["seed"] for run in self.trained], fill_value=math.inf)

    @property
    def reached(self) -> int:
        """Count the seeds that reached the target."""
        return int(np.isfinite(self.arrivals["steps"]).sum())

    def to_target(self, column: str) -> Estimate | None:
        """Return the median of "steps", "seconds" or "bytes", or None if that is unknown or infinite."""
        values = self.arrivals[column]
        if not self._has_ended or values.isna().any() or 2 * self.reached <= len(values):
            return None
        return estimate(values.tolist())

    @property
    def accuracy(self) -> Estimate | None:
        """Return the median of the final test accuracy, in which a seed that diverged has none right."""
        records = [run.record for run in self.trained]
        finals = [record.test_accuracy if record.status == Status.OK else 0.0 for record in records]
        return estimate([final or 0.0 for final in finals]) if self._has_ended else None

    @cached_property
    def caveat(self) -> str:
        """Return why its time may not be set against another's, or "" if it may."""
        records = [run.record for run in self.launches]
        reasons = {
            "different": any(record.is_different for record in records),
            "a run failed": any(record.status == Status.FAILED for record in records),
            "a run has not ended": not self._has_ended,
            "it took no readings": not any(record.readings or record.went_wrong for record in records),
            self.clock.caveat: self.clock.caveat,
            "unchecked": any(r.verdict == Verdict.UNCHECKED and r.status == Status.OK for r in records),
            "too few seeds reached the target": not self.to_target("seconds"),
        }
        return next((reason for reason, applies in reasons.items() if applies), "")

    def speed_up_over(self, other: "Convergence") -> Estimate | None:
        """Return the other's seconds over its own, seed by seed, or None if either has a caveat."""
        if self.caveat or other.caveat:
            return None
        theirs, own = other.arrivals["seconds"].align(self.arrivals["seconds"], join="inner")
        return paired_speed_up(theirs.tolist(), own.tolist())

    @property
    def _has_ended(self) -> bool:
        return all(run.record.is_finished for run in self.launches)


def convergences(runs: Sequence[Run]) -> list[Convergence]:
    """Return a row for each method, workload and link among the runs that have a target.

    The rows of one workload stand together, link by link from the slowest.
    """
    paced = [run for run in runs if run["paced"] and not run["script"]]
    timings = {join_key(same[0]): same for same in group_by(paced, join_key)}
    real = [run for run in runs if run["target_accuracy"] and not run["paced"]]
    methods = group_by(real, lambda run: run.key_without(*_NOT_OF_THE_METHOD, *idle_keys(run.backend_kind)))
    keys = [join_key(method[0]) for method in methods]
    strays = [same[0] for key, same in timings.items() if key not in keys]
    rows = [
        row
        for method, key in zip(methods, keys, strict=True)
        for row in _rows_of(method, timings.get(key, []), strays)
    ]
    workloads = group_by(rows, lambda row: row.workload)
    settings = _apart([_setting_of(workload[0]) for workload in workloads])
    named = []
    for workload, setting in zip(workloads, settings, strict=True):
        names = _names(workload)
        by_link = group_by(sorted(workload, key=lambda row: row.link_rate or math.inf), lambda row: row.link)
        named += [replace(row, name=names[row], setting=setting) for link in by_link for row in link]
    return named


def _rows_of(
    trainings: Sequence[Run], timings: Sequence[Run], strays: Sequence[Run]
) -> Iterator[Convergence]:
    """Yield a method's row for each link on which it was timed, or else on which it trained.

    `strays` are the paced runs that fit no training.
    """
    name, joined = _short_name(trainings[0]), set()
    for alike in group_by(timings, lambda run: (link_of(run), run.key_with(*_OF_THE_CLOCK, "pace_changes"))):
        joined |= {link_of(alike[0]), LOOPBACK}
        # A timing that was run again with more steps, or a larger time scale, replaces one that fell short.
        usable = [run for one in by_config(alike) if one.caveat in ("", "different") for run in one.runs]
        yield Convergence(name, trainings, PacedClock(Repeats(usable or alike), trainings))
    for alike in group_by(trainings, link_of):
        if link_of(alike[0]) not in joined:
            yield Convergence(name, alike, OwnClock(Repeats(alike), strays))


def _short_name(run: Run) -> str:
    backend, words = run.config.backend, [run.backend]
    if backend.name == "ddp_powersgd" and backend.powersgd_rank != BackendConfig.powersgd_rank:
        words.append(f"rank {backend.powersgd_rank}")
    if backend.compression != "none" and backend.name not in ("ddp_fp16", "custom"):
        words.append(backend.compression)
    return str(run["label"] or " ".join(words))


def _names(workload: Sequence[Convergence]) -> dict[Convergence, str]:
    """Return each row's name, with the settings that tell it from other methods of that name."""
    names: dict[Convergence, str] = {}
    for namesakes in group_by(workload, lambda row: row.name):
        runs = [row.first for row in namesakes]
        ignored = {*_NOT_OF_THE_METHOD, *idle_keys(runs[0].backend_kind)}
        facts = [run.fields | run.inputs | run.machine for run in runs]
        apart = _apart([{key: one[key] for key in one if key not in ignored} for one in facts])
        names |= {row: f"{row.name} {text}".strip() for row, text in zip(namesakes, apart, strict=True)}
    return names


def _setting_of(row: Convergence) -> Fields:
    timed = row.timed_by
    facts = row.first.fields | row.first.inputs
    found = {key: value for key, value in facts.items() if key.partition(".")[0] in _WORKLOAD}
    found |= {key: timed[key] for key in ("paced", "paced_speed")} | timed.machine
    found |= {key: timed.inputs.get(key) for key in ("paced.timeline", "device.used")}
    return {key: value for key, value in found.items() if key != "launcher"}


def _apart(configs: Sequence[Fields]) -> list[str]:
    """Return for each config the overrides in which they are not all alike. Hashes are the last resort."""
    keys = varying_keys(configs)
    typed = [key for key in keys if not key.endswith((".sha256", ".timeline"))]
    if len({repr([config.get(key) for key in typed]) for config in configs}) == len(set(map(repr, configs))):
        keys = typed

    def word(key: str, value: Any) -> str:
        return f"{key.removesuffix('.name')}={as_typed(value) if key in typed else str(value)[:8]}"

    return [" ".join(word(key, config.get(key)) for key in keys) for config in configs]


def rivals_of(row: Convergence, rows: Sequence[Convergence]) -> list[Convergence]:
    """Return the rows of the same workload and link, with the row itself."""
    return [other for other in rows if (other.workload, other.link) == (row.workload, row.link)]


def baseline_of(row: Convergence, rows: Sequence[Convergence]) -> Convergence | None:
    """Return the lossless rival that speed-ups are over: the quickest under ddp, or else the quickest."""

    def order(rival: Convergence) -> tuple[bool, float]:
        seconds = None if rival.caveat else rival.to_target("seconds")
        return rival.first["backend"] != "ddp", seconds.median if seconds else math.inf

    # The serial backend only plays the ranks, and exchanges nothing.
    lossless = (r for r in rivals_of(row, rows) if not r.is_lossy and r.first["backend"] != "serial")
    return min(lossless, key=order, default=None)


def rank_of(row: Convergence, rows: Sequence[Convergence]) -> int | None:
    """Return 1 plus the number of rivals that are detectably quicker to the target, or None if unranked."""
    if _why_unranked(row):
        return None
    rivals = [rival for rival in rivals_of(row, rows) if not _why_unranked(rival)]
    return 1 + sum(is_quicker(rival, row) for rival in rivals)


def _why_unranked(row: Convergence) -> str:
    if row.caveat:
        return row.caveat
    if row.first["backend"] == "serial":
        return "the reference"
    return f"under {LEAST_SEEDS} seeds, so no rank" if len(row.trained) < LEAST_SEEDS else ""


def is_quicker(fast: Convergence, slow: Convergence) -> bool:
    """Return whether the speed-up's whole interval is beyond what the noise of the clocks could give."""
    gain = fast.speed_up_over(slow)
    if not gain or len(fast.arrivals.index.intersection(slow.arrivals.index)) < LEAST_SEEDS:
        return False
    paced = [row.clock.launches.speeds for row in (fast, slow) if isinstance(row.clock, PacedClock)]
    return gain.low > max([_LEAST_LEAD, *(max(speeds) / min(speeds) for speeds in paced)])


def _significant(value: Any) -> str:
    """Format an estimate to three digits, or to a whole number. A seed that missed reads as "never"."""

    def text(number: float) -> str:
        if math.isinf(number):
            return "never"
        return f"{number:,.0f}" if number >= 99.95 or number == round(number) else f"{number:#.3g}"

    interval = f" [{text(value.low)}, {text(value.high)}]" if value.low != value.high else ""
    return text(value.median) + interval


_FORMATS: dict[str, Format] = {
    **dict.fromkeys(("seconds", "steps", "MB"), _significant),
    **dict.fromkeys(("gradient error", "drift"), format_share),
    "accuracy": ".2%",
    "speed-up": ".2f",
    "target": lambda share: f"{100 * share:g}%",
}


def convergence_table(rows: Sequence[Convergence]) -> Table:
    """Return the table of time to accuracy. It has every column, also those in which no row has a value."""
    return Table((_cells(row, rows) for row in rows), _FORMATS)


def _cells(row: Convergence, rows: Sequence[Convergence]) -> dict[str, Any]:
    baseline, sent = baseline_of(row, rows), row.to_target("bytes")
    bases = [run.record.basis for run in row.trained if run.record.basis]
    errors = [basis.gradient_error for basis in bases if basis.gradient_error is not None]
    return {
        "workload": row.setting or None,
        "method": row.name,
        "link": row.link,
        "target": row.target,
        "seeds": len(row.trained),
        "reached": f"{row.reached} of {len(row.trained)}",
        "seconds": row.to_target("seconds"),
        "speed-up": row.speed_up_over(baseline) if baseline else None,
        "rank": rank_of(row, rows),
        "steps": row.to_target("steps"),
        "MB": sent and Estimate(sent.median / 1e6, sent.low / 1e6, sent.high / 1e6, sent.confidence),
        "accuracy": row.accuracy,
        "verdict": row.verdict,
        "gradient error": median(errors) if errors and row.is_lossy else None,
        "drift": max((basis.drift for basis in bases if basis.drift is not None), default=None),
        "origin": row.timed_by.origin,
        "caution": _why_unranked(row) or None,
    }


def convergence_notes(rows: Sequence[Convergence]) -> list[str]:
    """Return the sentences that belong under the table of these rows."""
    return list(dict.fromkeys([*_on_the_figures(rows), *_on_the_clocks(rows)])) if rows else []


def _on_the_figures(rows: Sequence[Convergence]) -> Iterator[str]:
    targets = listed(f"{100 * target:g}%" for target in sorted({row.target for row in rows}))
    gaps = pd.concat([row.curves.groupby("seed")["steps"].diff() for row in rows]).dropna()
    apart = f" Readings were at most {plural(int(gaps.max()), 'step')} apart." if len(gaps) else ""
    yield (
        f"Seconds, steps and MB (sent by all ranks) are to the first reading of at least {targets} test "
        f"accuracy. The accuracy is the final one.{apart}"
    )
    counts = sorted({len(row.trained) for row in rows} - {1})
    if counts:
        levels = listed(f"{estimate(range(count)).confidence:.0%} for {count} seeds" for count in counts)
        yield f"Each figure is the median over seeds, and its [interval] has a confidence of {levels}."
    else:
        yield "Each figure is of one seed. Add seed=1,2,3,4,5 for intervals and a rank."
    if any(row.reached < len(row.trained) for row in rows):
        yield "A seed that missed the target counts as infinitely slow. If half do, there is no median."
    if any(run.record.status == Status.DIVERGED for row in rows for run in row.trained):
        yield "A seed that diverged has missed the target, and its final accuracy counts as 0."
    found = (baseline_of(row, rows) for row in rows)
    baselines = dict.fromkeys(base.name for base in found if base and not base.caveat)
    if baselines:
        yield f"The speed-up is over {' or '.join(baselines)} on the same link, seed by seed."
    if any(rank_of(row, rows) for row in rows):
        yield "Methods share a rank unless one is quicker over the whole interval, by more than 5%."


def _on_the_clocks(rows: Sequence[Convergence]) -> Iterator[str]:
    joined = [row for row in rows if isinstance(row.clock, PacedClock)]
    refused = [row for row in joined if row.clock.caveat]
    yield from (row.how_timed for row in rows if row not in refused)
    for alike in group_by(refused, lambda row: row.how_timed):
        yield f"{listed(f'{row.name} on {row.link}' for row in alike)}: {alike[0].how_timed}"
    if any(row.clock.launches.caveat for row in refused):
        yield "A paced run can be made again by itself, and `report` on both folders then joins it."
    if any(row.timed_by.record.origin == "emulated" for row in rows):
        yield "The times are emulated on one machine, and not measured on a cluster."
    timed = [row for row in joined if row not in refused]
    if timed and any(len(row.trained) > 1 for row in timed):
        yield "One timing serves all seeds, so the intervals do not include its own noise."
    factors = sorted({run.record.time_scale for row in timed for run in row.clock.launches.runs} - {1})
    if factors:
        yield (
            f"Pace and links were slowed by time_scale={listed(f'{factor:g}' for factor in factors)}, and "
            "the times scaled back. That also divides a method's own arithmetic, such as top-k's selection."
        )
