"""This study holds each run with an injected fault against a control: the same run without the fault.

The control is under `serial`, if there is such a run. A loss curve shows the mistake from the first step at
which it is further from the control's than a tolerance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from bench.errors import plural
from bench.harness.faults.catalogue import FAULTS
from bench.records import Cause, Status
from bench.report.plots import saved_figure
from bench.report.runs import Run, group_by
from bench.report.table import Row, Table
from bench.studies.outcome import Outcome, true_of_all, true_of_none

_TOLERANCES = {"curve at 1%": 0.01, "curve at 10%": 0.10}
_KEY = "A curve notices at the first step whose loss is that far from the same run's without the fault."
_STYLES = (
    {"marker": "o", "color": "black"},
    {"marker": "^", "color": "0.4", "fillstyle": "none"},
    {"marker": "x", "color": "0.4"},
)


@dataclass(frozen=True)
class Deviation:
    """The step at which a loss curve first leaves that of its control, or None if it never does."""

    step: int | None

    def __str__(self) -> str:
        return "silent" if self.step is None else f"at step {self.step}"


@dataclass(frozen=True)
class _Injection:
    """A run with a fault, or with none, and the run whose loss curve it is held against."""

    run: Run
    control: Run | None

    @property
    def cause(self) -> Cause | None:
        """The cause that must be named, or None if the run is harmless."""
        return FAULTS[self.run["fault"]].cause if self.run["fault"] in FAULTS else None

    @property
    def is_right(self) -> bool:
        record = self.run.record
        if self.cause is None:
            return record.agrees
        return record.finding is not None and record.finding.cause == self.cause

    @cached_property
    def curves(self) -> dict[str, Deviation]:
        control = self.control
        return {name: _deviation(self.run, control, bound) for name, bound in _TOLERANCES.items() if control}

    @property
    def row(self) -> Row:
        run, finding = self.run, self.run.record.finding
        diverged = " (diverged)" if run.record.status == Status.DIVERGED else ""
        return (
            {"fault": run["fault"], "backend": run["backend"], "verdict": run.record.verdict + diverged}
            | {"cause": finding and finding.cause, "step": finding and finding.step}
            | {name: self.curves.get(name, "no control") for name in _TOLERANCES}
        )


def faults(runs: Sequence[Run], folder: Path) -> Outcome:
    """Known mistakes, injected on purpose: whether each is named, and whether a loss curve would show it."""
    controls: dict[str, Run] = {}
    for run in sorted(runs, key=lambda run: run["backend"] != "serial"):
        if run["fault"] == "none":
            controls.setdefault(run.key_without("fault", "backend"), run)
    cases = [_Injection(run, controls.get(run.key_without("fault", "backend"))) for run in runs]
    caught = [case.is_right for case in cases if case.cause]
    alarms = [not case.is_right for case in cases if not case.cause]
    claims = [
        true_of_all("runs with a fault name its cause", caught),
        true_of_none("correct runs raise an alarm", alarms),
    ]
    listed = [case for case in cases if not (case.run is case.control and case.is_right)]
    by_fault = group_by(listed, lambda case: case.run["fault"])
    # Each fault is shown under DDP, where it was tried there.
    examples = [min(alike, key=lambda case: case.run["backend"] != "ddp") for alike in by_fault]
    harmful = [case for case in examples if case.cause]
    if harmful and all(case.control for case in harmful):
        _plot(harmful, folder / "faults.png")
    tables = {"faults": Table(case.row for case in listed)}
    if len(examples) < len(listed):
        tables["by_fault"] = Table(
            {**case.row, "right in": f"{sum(one.is_right for one in alike)} of {plural(len(alike), 'run')}"}
            for case, alike in zip(examples, by_fault, strict=True)
        )
    return Outcome(tables, claims, [_KEY])


def _deviation(run: Run, control: Run, tolerance: float) -> Deviation:
    loss, expected = run.steps["loss"].align(control.steps["loss"], join="inner")
    beyond = ~((loss - expected).abs() <= tolerance * expected.abs())
    return Deviation(int(beyond.index[beyond][0]) if beyond.any() else None)


def _plot(cases: Sequence[_Injection], path: Path) -> None:
    """Draw for each fault the step at which Lockstep names it, and those at which its curve shows it."""
    runs = [case.run for case in cases]
    rows = [{"Lockstep": c.row["step"]} | {name: at.step for name, at in c.curves.items()} for c in cases]
    last = max(run.record.steps for run in runs)
    steps = pd.DataFrame(rows, dtype=float)
    missed = 1.15 * last  # where a mistake is drawn that never shows
    with saved_figure(path, 8, 1.3 + 0.19 * len(steps)) as figure:
        axes = figure.subplots()
        axes.axvspan(1.05 * last, 1.25 * last, color="0.93")
        for number, (name, style) in enumerate(zip(map(str, steps), _STYLES, strict=True)):
            where = steps[name].fillna(missed + 0.04 * last * (number - 1.5))
            label = f"loss is off by {_TOLERANCES[name]:.0%}" if name in _TOLERANCES else name
            axes.plot(where, steps.index, linestyle="", label=label, **style)
        ticks = range(0, last + 1, max(1, last // 4))
        axes.set_xticks([*ticks, missed], [*map(str, ticks), "missed"])
        axes.set_yticks(steps.index, [run["fault"] for run in runs], fontsize="small")
        backends = ", ".join(dict.fromkeys(run["backend"] for run in runs))
        xlabel = f"first step that shows the mistake ({backends}, {runs[0].ranks} ranks)"
        axes.set(xlabel=xlabel, xlim=(-0.03 * last, 1.25 * last), ylim=(len(steps) - 0.4, -0.6))
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
