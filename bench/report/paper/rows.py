"""The rows of a paper's table, with all that they could show.

If any run has a target, they are the rows of time to accuracy. Otherwise each config has a row, with all its
seeds. Either kind says in its own words what its figures and intervals mean.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bench.config.fields import Fields, non_default
from bench.config.target import LINK_KEYS, PACE_KEYS, idle_keys
from bench.errors import as_typed, listed
from bench.records import Status, Verdict
from bench.report.clocks import link_of
from bench.report.columns import FORMATS, PHASE_COLUMNS, cells
from bench.report.convergence import Convergence, baseline_of, convergence_table
from bench.report.runs import Repeats, Run, group_by, varying_keys
from bench.report.statistics import estimate
from bench.report.table import Format

_SPEEDS = ("sustained", "samples/s", "step ms", *PHASE_COLUMNS)
# The columns whose figures come from a clock, and so need their origin beside them.
TIMED = ("seconds", "speed-up", "rank", *_SPEEDS)
_LEARNT = ("loss", "accuracy")
# A backend's name already tells these.
_IN_ITS_NAME = tuple(
    f"backend.{key}" for key in ("name", "factory", "hook", "stage", "shard", "ratio", "period")
)


@dataclass(frozen=True)
class PaperRow:
    """A row's cells by column, and the runs behind it."""

    cells: Mapping[str, Any]
    runs: Sequence[Run]
    timed_by: Run
    caveat: str  # why its times may not be set against another row's, or ""

    def values_of(self, key: str) -> list[Any]:
        """Return the values that a config key has in its runs, or none if its backend does not read it."""
        if key in idle_keys(self.runs[0].backend_kind):
            return []
        runs = [self.timed_by] if key in (*LINK_KEYS, *PACE_KEYS) else self.runs
        return [same[0][key] for same in group_by(runs, lambda run: repr(run[key]))]


class TimesToAccuracy:
    """A row for each method, workload and link."""

    usual: Sequence[str] = ("method", "link", "seconds", "steps", "MB", "accuracy")

    def __init__(self, convergences: Sequence[Convergence]) -> None:
        table = convergence_table(convergences)
        self._convergences = convergences
        self.formats: Mapping[str, Format] = table.formats
        self.rows = [
            PaperRow(
                {**row, **_workload(one.first), "method": _without_folders(one)},
                one.trained,
                one.timed_by,
                _beyond_verdict(one.caveat),
            )
            for row, one in zip(table.rows, convergences, strict=True)
        ]
        targets = listed(f"{100 * target:g}%" for target in sorted({one.target for one in convergences}))
        self.subject = f"Time to {targets} test accuracy"

    def explain(self, shown: Collection[str]) -> Iterator[str]:
        """Yield the caption's sentences on these columns."""
        rows = self._convergences
        yield _on_intervals("Figures are", (len(row.trained) for row in rows), "seed")
        meanings = {"MB": "MB are those sent by all ranks.", "accuracy": "The accuracy is the final one."}
        yield from (text for column, text in meanings.items() if column in shown)
        if any(row.reached < len(row.trained) for row in rows):
            yield "A seed that never reached the target counts as infinitely slow."
        if "accuracy" in shown and any("diverged" in row.verdict for row in rows):
            yield "One that diverged has an accuracy of 0."
        baselines = dict.fromkeys(base.name for row in rows for base in [baseline_of(row, rows)] if base)
        if "speed-up" in shown and baselines:
            yield f"The speed-up is over {' or '.join(baselines)} on the same link."
        if set(shown) & set(TIMED):
            yield from dict.fromkeys(row.how_timed for row in rows if not row.clock.caveat)


class Configs:
    """A row for each config, with its seeds merged."""

    usual: Sequence[str] = ("method", "verdict", "sustained", "loss", "accuracy")
    subject = "Training"
    formats: Mapping[str, Format] = FORMATS

    def __init__(self, runs: Sequence[Run]) -> None:
        groups = group_by(runs, lambda run: run.key_without("seed", *idle_keys(run.backend_kind)))
        options = varying_keys([_options(group[0]) for group in groups])
        self.rows = [_config_row(group, options) for group in groups]

    def explain(self, shown: Collection[str]) -> Iterator[str]:
        """Yield the caption's sentences on these columns."""
        if "sustained" in shown:
            yield "The sustained speed is in samples a second."
        if set(shown) & set(_SPEEDS):
            yield _on_intervals("Speeds are", (row.cells["launches"] for row in self.rows), "launch")
        learnt = [column for column in _LEARNT if column in shown]
        if learnt:
            subject = f"The final {listed(learnt)} {'are' if learnt[1:] else 'is'}"
            yield _on_intervals(subject, (row.cells["seeds"] for row in self.rows), "seed")


def _config_row(runs: Sequence[Run], options: Sequence[str]) -> PaperRow:
    """Return a config's row. Its figures are of the launches that ended well, and its verdict is of all."""
    run, ended = runs[0], [run for run in runs if run.record.status == Status.OK]
    # A seed's repeats learn the same, and would make the interval look surer than it is.
    seeds = [same[0] for same in group_by(ended, lambda run: run["seed"])]
    row = cells(Repeats(ended or runs))
    if not ended:
        row |= dict.fromkeys(_SPEEDS)
    row |= cells(Repeats(seeds), *_LEARNT) if seeds and seeds[0].has_curve else dict.fromkeys(_LEARNT)
    own = (
        f"{key.partition('.')[2]}={as_typed(value)}" for key, value in _options(run).items() if key in options
    )
    row |= {"method": run["label"] or " ".join([run.backend, *own]), "link": link_of(run)}
    row |= _workload(run)
    row |= {"seeds": len(seeds), "launches": len(ended), "verdict": Repeats(runs).verdict}
    return PaperRow(row, runs, run, _beyond_verdict(Repeats(ended).caveat if ended else ""))


def _workload(run: Run) -> dict[str, Any]:
    return {"model": run.name_of("model"), "dataset": run.name_of("dataset"), "ranks": run.ranks}


def _without_folders(row: Convergence) -> str:
    """Return a method's name, with the paths in its settings cut to their files. A label stays as typed."""
    label = row.first["label"] or ""
    return label + re.sub(r"(?<==)[^\s=]*/", "", row.name.removeprefix(label))


def _options(run: Run) -> Fields:
    """Return the settings of a run's backend that it reads, and that its name does not tell."""
    told = (*_IN_ITS_NAME, "backend.args", "backend.lossy", *idle_keys(run.backend_kind))
    return {k: v for k, v in non_default(run.fields).items() if k.startswith("backend.") and k not in told}


def _beyond_verdict(caveat: str) -> str:
    return "" if caveat in (Verdict.DIFFERENT, Verdict.UNCHECKED) else caveat


def _on_intervals(subject: str, counts: Iterable[int], noun: str) -> str:
    """Return a sentence such as "Figures are medians over 5 seeds, with [94% confidence intervals]."."""
    found = sorted(set(counts) - {0})
    levels = [f"{estimate(range(count)).confidence:.0%}" for count in found if count > 1]
    if not levels:
        return f"{subject} of one {noun}."
    nouns = f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    medians = "medians" if subject.endswith("are") else "the median"
    over = f"{medians} over {' or '.join(map(str, found))} {nouns}"
    return f"{subject} {over}, with {' or '.join(levels)} confidence intervals in brackets."
