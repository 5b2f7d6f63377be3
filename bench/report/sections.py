"""A report's tables. A row is the launches of one config on one kind of machine."""

from collections.abc import Iterator, Sequence

from bench.records import READ_ERRORS, Status
from bench.report import bandwidth, check_tables, memory, predictions, sweeps
from bench.report.collect import Collection
from bench.report.efficiency import efficiencies
from bench.report.lines import describe_failure, without_paths
from bench.report.ranking import by_workload, places
from bench.report.runs import PHASE_COLUMNS, Repeats, Run, conflicts, group_by
from bench.report.settings import Settings
from bench.report.table import Row, Table

TITLES = {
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
_FORMATS = {
    **sweeps.FORMATS,
    **bandwidth.FORMATS,
    **memory.FORMATS,
    **check_tables.FORMATS,
    **dict.fromkeys(["step ms", *PHASE_COLUMNS], ",.1f"),
    "accuracy": ".1%",
    "efficiency": ".2f",
    "off one batch by": ".2%",
    "cores": "d",
    "GiB": "d",
}
_MODEL_NAME = "model name"  # for people: a custom model's is its factory
_HEADINGS = {_MODEL_NAME: "model", "work": "workload", "place": "rank by speed"}


class Sections:
    def __init__(self, found: Collection) -> None:
        self.found = found
        self.checks = check_tables.worst_first(found.checks)
        configs = group_by(found.runs, Run.key_without)
        self.variants = [variant for runs in configs for variant in _split_by_outcome(runs)]
        self.efficiencies = [
            efficiency
            for efficiency in efficiencies(self.variants)
            if efficiency.baseline and efficiency.run["backend"] != "serial"
        ]
        self.bandwidths: list[bandwidth.Bandwidth] = []
        for variant in self.variants:
            try:
                self.bandwidths += filter(None, [bandwidth.Bandwidth.of(variant)])
            except READ_ERRORS as error:
                found.lacks_steps(variant.first, error)
        self._machines = group_by(found.runs, lambda run: repr(run.machine))
        self._machine_of = {run.folder: n for n, runs in enumerate(self._machines, 1) for run in runs}
        self.settings = Settings(found.runs)
        self.places = [places(variants) for variants in by_workload(self.variants)]

    def tables(self) -> dict[str, Table]:
        """Those that have any rows, by name."""
        rows = {
            "checks": check_tables.overview(self.checks, self.found.names),
            "check_notes": check_tables.notes(self.checks),
            "check_tensors": check_tables.tensors(self.checks),
            "runs": self._runs(),
            "findings": self._findings(),
            "conflicts": self._conflicts(),
            "scaling": self._scaling(),
            "predictions": (
                {"file": name, **predictions.cells(row)}
                for name, rows in self.found.predictions.items()
                for row in rows
            ),
            "split": self._split(),
            "memory": self._memory(),
            "bandwidth": self._bandwidth(),
            "failed": self._failed(),
            "unreadable": ({"folder": name, "why": why} for name, why in self.found.unreadable.items()),
            "machines": self._environments(),
        }
        return {name: t.without(_MODEL_NAME) for name in TITLES if (t := Table(rows[name], _FORMATS)).rows}

    def _row(self, variant: Repeats, cells: Row) -> Row:
        run = variant.first
        return {
            "label": run["label"],
            "backend": run.backend,
            "model": run["model"],
            _MODEL_NAME: run.name_of("model"),
            "ranks": run.ranks,
            "hosts": run.hosts,
            "settings": self.settings.of(run) or None,
            "verdict": variant.verdict,
            **cells,
            "launches": len(variant.runs),
            "origin": run.origin,
            "study": run.study or None,
            "machine": self._machine_of[run.folder],
            "command": self.settings.variables(run) + variant.command,
        }

    def _runs(self) -> Iterator[Row]:
        for number, workload in enumerate(self.places, 1):
            for place in workload:
                variant = place.variant
                cells: dict[str, object] = {"step ms": variant.estimate("step_seconds", 1000)}
                cells |= sweeps.metrics(variant, "samples/s", "sustained", "loss", "accuracy")
                whole = variant.first.record.whole_batch
                cells["off one batch by"] = whole.error if whole and whole.reason else None
                cells |= {"work": number, "place": str(place), "dataset": variant.first["dataset"]}
                yield self._row(variant, cells)

    def _findings(self) -> Iterator[Row]:
        different = (run for run in self.found.runs if run.record.finding)
        for runs in group_by(sorted(different, key=lambda run: run.has_injected_mistake), Run.key_without):
            if finding := runs[0].record.finding:
                cells = {"cause": str(finding.cause), "step": finding.step, "finding": str(finding.message)}
                yield self._row(Repeats(runs), cells)

    def _conflicts(self) -> Iterator[Row]:
        for run in (run for runs in conflicts(self.found.runs) for run in runs):
            weights = str(run.record.weights_sha256)[:12]
            yield self._row(Repeats([run]), {"folder": self.found.names[run.folder], "weights": weights})

    def _scaling(self) -> Iterator[Row]:
        for point in self.efficiencies:
            cells = {"scaling": point.kind, "efficiency": point.value, "none because": point.caveat or None}
            yield self._row(point.variant, cells)

    def _split(self) -> Iterator[Row]:
        for variant in self.variants:
            if step := variant.estimate("step_seconds", 1000):
                cells = {"step ms": step, **variant.phases_ms, "caution": variant.caveat or None}
                yield self._row(variant, cells)

    def _memory(self) -> Iterator[Row]:
        for variant in self.variants:
            if variant.first.record.memory:
                yield self._row(
                    variant, {**sweeps.metrics(variant, "samples/s", "sustained"), **memory.cells(variant)}
                )

    def _bandwidth(self) -> Iterator[Row]:
        for point in self.bandwidths:
            yield self._row(point.variant, {"MB": point.run["model.mb"], **point.cells})

    def _failed(self) -> Iterator[Row]:
        for run in self.found.runs:
            if run.record.status != Status.OK:
                folder, why = self.found.names[run.folder], describe_failure(run.record)
                yield self._row(Repeats([run]), {"what happened": without_paths(why), "folder": folder})

    def _environments(self) -> Iterator[Row]:
        keys = ("cpu", "cores", "GiB", "python", "torch", "launcher", "gpus", "lockstep", "commit")
        for number, runs in enumerate(self._machines, 1):
            facts = runs[0].machine | {"gpus": ", ".join(map(str, runs[0].machine["gpus"] or ())) or None}
            cells = {key: facts[key] and str(facts[key]) for key in keys}
            yield {"machine": number, **cells, "runs": len(runs)}


def for_people(table: Table) -> Table:
    """Programs get every column, under names that never change, so that they can rely on them."""
    rows = ({_HEADINGS.get(name, name): cell for name, cell in row.items()} for row in table.rows)
    columns = [_HEADINGS.get(name, name) for name in table.columns]
    return Table(rows, table.formats, columns).without_empty_columns()


def _split_by_outcome(runs: Sequence[Run]) -> list[Repeats]:
    """A launch that went wrong is not averaged with those that did not, and costs them their rank."""
    records = [run.record for run in runs]
    failures = sum(r.is_different or r.status in (Status.FAILED, Status.DIVERGED) for r in records)
    finished = [run for run in runs if run.record.status == Status.OK]
    groups = group_by(finished, lambda run: run.record.is_different)
    return [Repeats(group, 0 if group[0].record.is_different else failures) for group in groups]
