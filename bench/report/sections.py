"""A report's tables. A row is the launches of one config on one kind of machine."""

import re
import shlex
from bisect import bisect_right
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from bench.errors import format_error
from bench.records import DAMAGE, LOGS, PHASES, Status, Verdict
from bench.report import summary
from bench.report.bandwidth import Bandwidth
from bench.report.collect import Collection
from bench.report.efficiency import Efficiency, efficiencies
from bench.report.formats import Row, Table, speed_form
from bench.report.runs import Launches, Run, grouped, varying
from bench.report.statistics import Estimate, estimate

_LEAST_LAUNCHES_RANKED = 3
RIVALS = ("backend", "servers", "label")


class Sections:
    def __init__(self, found: Collection) -> None:
        self.found = found
        self.variants = [own for runs in grouped(found.runs, Run.work_but) for own in _sorted_out(runs)]
        self._machines = grouped(found.runs, lambda run: repr(run.machine))
        self._machine_of = {run.folder: n for n, runs in enumerate(self._machines, 1) for run in runs}

    @cached_property
    def _variables(self) -> dict[Path, str]:
        """For each run, the tuning variables that tell it from others with its command."""
        found = {}
        for runs in grouped(self.found.runs, lambda run: run.command):
            given = [run.record.environment["settings"] for run in runs]
            names = varying(given)
            for run, own in zip(runs, given, strict=True):
                found[run.folder] = "".join(
                    f"{name}={shlex.quote(own[name])} " for name in names if name in own
                )
        return found

    @cached_property
    def efficiencies(self) -> list[Efficiency]:
        return [
            own
            for own in efficiencies(self.variants)
            if own.baseline and own.variant.first["backend"] != "serial"
        ]

    @cached_property
    def bandwidths(self) -> list[Bandwidth]:
        found: list[Bandwidth] = []
        for variant in self.variants:
            try:
                found += filter(None, [Bandwidth.of(variant)])
            except DAMAGE as error:
                self.lacks_steps(variant.first, error)
        return found

    def lacks_steps(self, run: Run, error: Exception) -> None:
        why = getattr(error, "strerror", None) or format_error(error)
        self.found.unreadable[self.found.names[run.folder]] = (
            f"steps.csv cannot be read ({why}). Its record is used."
        )

    def tables(self) -> list[Table]:
        every = [
            self._runs(),
            self._findings(),
            self._conflicts(),
            self._scaling(),
            self._split(),
            self._bandwidth(),
            self._failed(),
        ]
        unreadable = [{"folder": name, "why": why} for name, why in self.found.unreadable.items()]
        every += [Table("unreadable", "What could not be read", unreadable), self._environments()]
        return [table for table in every if table.rows]

    def _row(self, variant: Launches, figures: Row) -> Row:
        run = variant.first
        return {
            "label": run["label"],
            "backend": run["backend"],
            "model": run["model"],
            "ranks": run.record.world_size,
            "hosts": run.hosts,
            "verdict": variant.verdict,
            **figures,
            "launches": len(variant.runs),
            "origin": run.origin,
            "machine": self._machine_of[run.folder],
            "command": self._variables[run.folder] + variant.command,
        }

    def _runs(self) -> Table:
        rows = []
        for work, rivals in enumerate(grouped(self.variants, lambda own: own.first.work_but(*RIVALS)), 1):
            for variant, place in zip(rivals, _places(rivals), strict=True):
                figures: Row = {"step ms": _estimate(variant, "step_seconds", 1000)}
                figures |= {name: _estimate(variant, field) for name, field in _FIELDS.items()}
                figures |= {"work": work, "place": place, "dataset": variant.first["dataset"]}
                rows.append(self._row(variant, figures))
        forms = {"step ms": ",.1f", "loss": ".4f", "accuracy": ".1%"}
        return Table("runs", "Runs", rows, {**forms, "samples/s": speed_form, "sustained": speed_form})

    def _findings(self) -> Table:
        wrong = grouped((run for run in self.found.runs if run.record.finding), Run.work_but)
        rows = [
            self._row(
                Launches(runs), {"cause": str(found.cause), "step": found.step, "finding": str(found.message)}
            )
            for runs in wrong
            if (found := runs[0].record.finding)
        ]
        return Table("findings", "Runs that trained another model", rows)

    def _conflicts(self) -> Table:
        rows = [
            self._row(
                Launches([run]),
                {"folder": self.found.names[run.folder], "weights": str(run.record.weights_sha256)[:12]},
            )
            for conflict in summary.conflicts(self.found.runs)
            for run in conflict
        ]
        return Table("conflicts", "Identical runs of one work whose weights differ: trust none of them", rows)

    def _scaling(self) -> Table:
        rows = [
            self._row(
                own.variant,
                {"scaling": own.kind, "efficiency": own.value} | {"none because": own.obstacle or None},
            )
            for own in self.efficiencies
        ]
        return Table("scaling", "Scaling efficiency", rows, {"efficiency": ".2f"})

    def _split(self) -> Table:
        rows = [
            self._row(
                variant,
                {"step ms": _estimate(variant, "step_seconds", 1000)}
                | {f"{phase} ms": 1000 * seconds for phase, seconds in variant.phases.items()}
                | {"caution": variant.obstacle or None},
            )
            for variant in self.variants
            if variant.timed
        ]
        return Table(
            "split", "The split of a step", rows, {f"{name} ms": ",.1f" for name in ("step", *PHASES)}
        )

    def _bandwidth(self) -> Table:
        rows = [
            self._row(
                own.variant,
                {"MB": own.variant.first["model.mb"], "latency ms": own.latency_ms, "algbw MB/s": own.algbw}
                | {"busbw MB/s": own.busbw, "of the limit": own.share_of_limit},
            )
            for own in self.bandwidths
        ]
        forms = {
            "MB": "g",
            "latency ms": ",.1f",
            "algbw MB/s": ".2f",
            "busbw MB/s": ".2f",
            "of the limit": ".0%",
        }
        return Table("bandwidth", "Bandwidth by message size", rows, forms)

    def _failed(self) -> Table:
        rows = [
            self._row(
                Launches([run]),
                {
                    "folder": self.found.names[run.folder],
                    "what happened": _without_paths(summary.trouble(run.record)),
                },
            )
            for run in self.found.runs
            if run.record.status != Status.OK
        ]
        return Table("failed", "Runs that failed, diverged or did not end", rows)

    def _environments(self) -> Table:
        rows = []
        for number, runs in enumerate(self._machines, 1):
            facts = runs[0].machine
            row = {
                key: facts[key] and str(facts[key])
                for key in ("cpu", "cores", "GiB", "python", "torch", "launcher")
            }
            row |= {
                "gpus": ", ".join(map(str, facts["gpus"] or ())) or None,
                "lockstep": str(facts["lockstep"]),
            }
            rows.append(
                {
                    "machine": number,
                    **row,
                    "commit": facts["commit"] and str(facts["commit"]),
                    "runs": len(runs),
                }
            )
        return Table("machines", "Machines", rows)


_FIELDS = {
    "samples/s": "samples_per_second",
    "sustained": "sustained_samples_per_second",
    "loss": "loss",
    "accuracy": "test_accuracy",
}


def _without_paths(trouble: str) -> str:
    return re.sub(rf"(Its log is |The logs are in ).*/(?={LOGS}\b)", r"\1", trouble)


def _sorted_out(runs: Sequence[Run]) -> list[Launches]:
    """A launch that went wrong is not averaged with those that did not, and costs them their place."""
    wrong = sum(
        run.record.is_different or run.record.status in (Status.FAILED, Status.DIVERGED) for run in runs
    )
    finished = grouped(
        (run for run in runs if run.record.status == Status.OK), lambda run: run.record.is_different
    )
    return [Launches(own, 0 if own[0].record.is_different else wrong) for own in finished]


def _estimate(variant: Launches, field: str, unit: float = 1) -> Estimate | None:
    return estimate([unit * value for value in values]) if (values := variant.figures(field)) else None


def _places(rivals: Sequence[Launches]) -> list[str]:
    """Among runs of one work: 1, plus the number whose interval lies wholly above its own."""

    def why_not(variant: Launches) -> str:
        verdicts = {run.record.verdict for run in variant.runs}
        reasons = {
            "the reference": variant.first["backend"] == "serial",
            **{str(verdict): verdict in verdicts for verdict in (Verdict.APPROXIMATE, Verdict.UNCHECKED)},
            f"under {_LEAST_LAUNCHES_RANKED} launches": len(variant.runs) < _LEAST_LAUNCHES_RANKED,
        }
        return variant.obstacle or next((reason for reason, applies in reasons.items() if applies), "")

    speeds = [why_not(variant) or estimate(variant.figures("samples_per_second")) for variant in rivals]
    lows = sorted(speed.low for speed in speeds if isinstance(speed, Estimate))
    return [
        f"none: {speed}"
        if isinstance(speed, str)
        else f"{1 + len(lows) - bisect_right(lows, speed.high)} of {len(lows)}"
        for speed in speeds
    ]
