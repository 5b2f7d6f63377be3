"""A report's tables, and the analysis that they share with its page and its plots.

In a table of runs, a row is the launches of one config on one kind of machine. The tables of checks are
joined by the column `check`, which numbers them from the worst to the best.
"""

import math
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from bench.records import LOGS, READ_ERRORS, Comparison, Status
from bench.report import predictions
from bench.report.checks import describe_failure
from bench.report.collect import Collection
from bench.report.columns import FORMATS, MEMORY_COLUMNS, PHASE_COLUMNS, cells
from bench.report.convergence import convergence_table, convergences
from bench.report.ranking import by_workload, standings
from bench.report.runs import Repeats, Run, conflicts, group_by, varying_keys, verdict_or_status
from bench.report.scaling import Bandwidth, efficiencies
from bench.report.table import Row, Table

TITLES = {
    "time_to_accuracy": "Time to accuracy",
    "checks": "Checks of scripts",
    "check_notes": "Verdict, notes, and what was and was not checked",
    "check_tensors": "The tensors nearest their bounds, or furthest past",
    "runs": "Runs",
    "findings": "Runs that trained a different model, with any injected mistakes last",
    "conflicts": "Identical runs of one workload whose weights differ: trust none of them",
    "scaling": "Scaling efficiency",
    "predictions": "Predictions: nothing here was measured",
    "split": "Where the median step's time goes",
    "memory": "Memory on the fullest rank, and bytes sent by all in a step",
    "bandwidth": "Bandwidth by message size",
    "failed": "Runs that failed, diverged or did not end",
    "unreadable": "What could not be read",
    "machines": "Machines: each combination of hardware, software and launcher",
}
_FORMATS = FORMATS | {"accuracy": ".1%", "cores": "d", "GiB": "d"}
_FORMATS |= {"error": ".1e", "bound": ".1e", "error/bound": ".3g"}
_MODEL_NAME = "model name"  # only for people: a custom model's is its factory
_HEADINGS = {_MODEL_NAME: "model", "work": "workload", "place": "rank by speed"}
_FIRST_COLUMNS = ("label", "backend", "model", _MODEL_NAME, "ranks", "hosts", "settings", "verdict")
_LAST_COLUMNS = ("launches", "origin", "study", "machine", "command")
_IN_OTHER_COLUMNS = ("backend", "backend.stage", "backend.shard", "model", "nodes", "label", "launcher")


class SettingsColumn:
    """What tells apart the runs of one model in one study, as the overrides that a user would type."""

    def __init__(self, runs: Sequence[Run]) -> None:
        self._words: dict[Path, list[str]] = {}
        self.variables: dict[Path, list[str]] = {}  # what must stand before each run's command
        # Runs with one command may still differ in their tuning variables, their data or the user's code.
        for alike in group_by(runs, lambda run: run.command):
            names = varying_keys([run.inputs["backend.settings"] for run in alike])
            inputs = varying_keys([run.inputs for run in alike], "backend.settings")
            for run in alike:
                given = run.inputs["backend.settings"]
                self.variables[run.folder] = [f"{n}={shlex.quote(given[n])}" for n in names if n in given]
                self._words[run.folder] = [
                    *(word for word in run.overrides if word.partition("=")[0] not in _IN_OTHER_COLUMNS),
                    *self.variables[run.folder],
                    *(f"({key} {str(run.inputs.get(key))[:8]})" for key in inputs),
                    *([shlex.join(["--", *run["script"]])] if run["script"] else []),
                ]
        families = group_by(runs, lambda run: (run.study, run["model"]))
        self._shared = {(runs[0].study, runs[0]["model"]): self._common(runs) for runs in families}

    def shared(self) -> list[tuple[str, str, str]]:
        """Return each study and model whose runs share any settings, with those."""
        return [(*family, " ".join(words)) for family, words in self._shared.items() if words]

    def of(self, run: Run) -> str:
        """Return the run's settings beyond the shared ones."""
        shared = self._shared[run.study, run["model"]]
        return " ".join(word for word in self._words[run.folder] if word not in shared)

    def of_groups(self, groups: Sequence[Sequence[Run]]) -> list[str]:
        """Return what each group's runs have in common, without what all of several groups have."""
        everywhere = self._common([run for runs in groups for run in runs]) if len(groups) > 1 else []
        return [" ".join(word for word in self._common(runs) if word not in everywhere) for runs in groups]

    def _common(self, runs: Sequence[Run]) -> list[str]:
        first, *others = (self._words[run.folder] for run in runs)
        return [word for word in first if all(word in words for words in others)]


class Sections:
    """The analysis of all that was found, from which `tables` makes a report's tables."""

    def __init__(self, found: Collection) -> None:
        self.found = found
        # First those that are different, then those that did not end, and then the unchecked.
        self.checks = sorted(
            found.checks,
            key=lambda c: (not c.record.is_different, c.record.status == Status.OK, c.record.agrees),
        )
        self.variants = [v for runs in group_by(found.runs, Run.key_without) for v in _split_by_outcome(runs)]
        self.standings = [standings(workload) for workload in by_workload(self.variants)]
        points = efficiencies(self.variants)
        self.efficiencies = [point for point in points if point.baseline and point.run["backend"] != "serial"]
        self.bandwidths: list[Bandwidth] = []
        for variant in self.variants:
            try:
                self.bandwidths += filter(None, [Bandwidth.of(variant)])
            except READ_ERRORS as error:
                found.lacks_steps(variant.first, error)
        self.convergences = convergences(found.runs)
        self.settings = SettingsColumn(found.runs)
        self._machines = group_by(found.runs, lambda run: repr(run.machine))
        self._machine_of = {run.folder: n for n, runs in enumerate(self._machines, 1) for run in runs}

    def tables(self) -> dict[str, Table]:
        """Return the tables that have any rows, by name, in the order of `TITLES`."""
        rows: dict[str, list[Row]] = {name: [] for name in TITLES}
        for name, row in (*self._of_checks(), *self._of_configs(), *self._of_mishaps(), *self._of_the_rest()):
            rows[name].append(row)
        tables = {name: Table(own, _FORMATS).without(_MODEL_NAME) for name, own in rows.items()}
        tables["time_to_accuracy"] = convergence_table(self.convergences)
        return {name: table for name, table in tables.items() if table.rows}

    def machine_of(self, run: Run) -> int:
        """Return the number that a run's kind of machine has in the table `machines`."""
        return self._machine_of[run.folder]

    def _row(self, variant: Repeats, *columns: str, **more: object) -> Row:
        """Return a config's row with these columns, between those that every table of runs has."""
        run, launches = variant.first, len(variant.runs)
        command = run.command_with(f"repeats={launches}") if launches > 1 else run.command
        row = cells(variant) | more
        row[_MODEL_NAME] = run.name_of("model")
        row["settings"] = self.settings.of(run) or None
        row["machine"] = self.machine_of(run)
        row["command"] = " ".join([*self.settings.variables[run.folder], command])
        return {column: row[column] for column in (*_FIRST_COLUMNS, *columns, *more, *_LAST_COLUMNS)}

    # Each of the following yields rows, each with the name of its table.

    def _of_configs(self) -> Iterator[tuple[str, Row]]:
        figures = ("step ms", "samples/s", "sustained", "loss", "accuracy", "off one batch by")
        for number, workload in enumerate(self.standings, 1):
            for standing in workload:
                more = {"work": number, "place": str(standing), "dataset": standing.variant.first["dataset"]}
                yield "runs", self._row(standing.variant, *figures, **more)
        for variant in self.variants:
            if variant.timed:
                yield "split", self._row(variant, "step ms", *PHASE_COLUMNS, "caution")
            if variant.first.record.memory:
                yield "memory", self._row(variant, "samples/s", "sustained", *MEMORY_COLUMNS)
        for point in self.efficiencies:
            more = {"scaling": point.kind, "efficiency": point.value, "none because": point.caveat or None}
            yield "scaling", self._row(point.variant, **more)
        for rate in self.bandwidths:
            yield "bandwidth", self._row(rate.variant, MB=rate.run["model.mb"], **rate.cells)

    def _of_mishaps(self) -> Iterator[tuple[str, Row]]:
        runs, names = self.found.runs, self.found.names
        different = sorted((r for r in runs if r.record.finding), key=lambda run: run.has_injected_mistake)
        for alike in group_by(different, Run.key_without):
            finding = alike[0].record.finding
            assert finding
            more = {"cause": str(finding.cause), "step": finding.step, "finding": str(finding.message)}
            yield "findings", self._row(Repeats(alike), **more)
        for run in (run for group in conflicts(runs) for run in group):
            weights = str(run.record.weights_sha256)[:12]
            yield "conflicts", self._row(Repeats([run]), folder=names[run.folder], weights=weights)
        for run in (run for run in runs if run.record.status != Status.OK):
            what = _without_paths(describe_failure(run.record))
            more = {"what happened": what, "folder": names[run.folder]}
            yield "failed", self._row(Repeats([run]), **more)
        for name, why in self.found.unreadable.items():
            yield "unreadable", {"folder": name, "why": why}

    def _of_checks(self) -> Iterator[tuple[str, Row]]:
        for number, check in enumerate(self.checks, 1):
            script, finding = check.script, check.record.finding
            row = {
                "check": number,
                "label": check.label,
                "script": shlex.join(script.command),
                "ranks": check.record.world_size,
                "verdict": "different" if finding else verdict_or_status(check.record),
                "provisos": script.joined_provisos or None,
                "cause": check.causes,
                "step": finding and finding.step,
                "ran": check.arrangement or None,
                "compared": len(script.steps),
                "error/bound": _worst_share_of_bound(script.steps),
                "folder": self.found.names[check.folder],
                "command": check.command,
            }
            yield "checks", row
            for kind, text in check.lines:
                kind = "stand-in" if text in script.stand_ins else kind
                yield "check_notes", {"check": number, "kind": kind, "text": _without_paths(text)}
            for tensor in script.tensors:
                row = {name: getattr(tensor, name) for name in ("tensor", "step", "error", "bound")}
                row["error/bound"] = _worst_share_of_bound([tensor])
                yield "check_tensors", {"check": number, **row}

    def _of_the_rest(self) -> Iterator[tuple[str, Row]]:
        for name, rows in self.found.predictions.items():
            yield from (("predictions", {"file": name, **predictions.cells(row)}) for row in rows)
        keys = ("cpu", "cores", "GiB", "python", "torch", "launcher", "gpus", "lockstep", "commit")
        for number, runs in enumerate(self._machines, 1):
            facts = runs[0].machine | {"gpus": ", ".join(map(str, runs[0].machine["gpus"] or ())) or None}
            described = {key: facts[key] and str(facts[key]) for key in keys}
            yield "machines", {"machine": number, **described, "runs": len(runs)}


def for_people(table: Table) -> Table:
    """Return the table with plainer headings and no empty column. Programs rely on the unchanged one."""
    rows = ({_HEADINGS.get(name, name): cell for name, cell in row.items()} for row in table.rows)
    columns = [_HEADINGS.get(name, name) for name in table.columns]
    return Table(rows, table.formats, columns).without_empty_columns()


def _split_by_outcome(runs: Sequence[Run]) -> list[Repeats]:
    """Part a config's sound launches from its different ones. Any that went wrong costs them their rank."""
    records = [run.record for run in runs]
    failures = sum(r.is_different or r.status in (Status.FAILED, Status.DIVERGED) for r in records)
    finished = [run for run in runs if run.record.status == Status.OK]
    groups = group_by(finished, lambda run: run.record.is_different)
    return [Repeats(group, 0 if group[0].record.is_different else failures) for group in groups]


def _worst_share_of_bound(compared: Sequence[Comparison]) -> float | None:
    """Return the largest error over its bound, or None if there is no finite one. JSON has no infinity."""
    shares = (one.error and (one.error / one.bound if one.bound else math.inf) for one in compared)
    worst = max(shares, default=math.inf)
    return worst if math.isfinite(worst) else None


def _without_paths(error: str) -> str:
    """Cut the path to the logs out of an error, since it may name a user."""
    return re.sub(rf"(Its log is |The logs are in ).*/(?={LOGS}\b)", r"\1", error)
