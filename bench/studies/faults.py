"""This study holds each run with an injected fault against a control: the same run without the fault.

The control is under `serial`, if there is such a run. A loss curve shows the mistake from the first step at
which it is further from the control's than a tolerance.
"""

from collections.abc import Sequence
from dataclasses import dataclass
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


def faults(runs: Sequence[Run], folder: Path) -> Outcome:
    """Known mistakes, injected on purpose: whether each is named, and whether a loss curve would show it."""
    controls: dict[str, Run] = {}
    for run in sorted(runs, key=lambda run: run["backend"] != "serial"):
        if run["fault"] == "none":
            controls.setdefault(run.key_without("fault", "backend"), run)
    caught = [_is_right(run) for run in runs if _cause(run)]
    alarms = [not _is_right(run) for run in runs if not _cause(run)]
    claims = [
        true_of_all("runs with a fault name its cause", caught),
        true_of_none("correct runs raise an alarm", alarms),
    ]
    control_of = {run.folder: controls.get(run.key_without("fault", "backend")) for run in runs}
    listed = [run for run in runs if not (run is control_of[run.folder] and _is_right(run))]
    rows = {run.folder: _row(run, control_of[run.folder]) for run in listed}
    tables = {"faults": Table(rows.values())}

    by_fault = group_by(listed, lambda run: run["fault"])
    # Each fault is shown under DDP, where it was tried there.
    examples = [min(alike, key=lambda run: run["backend"] != "ddp") for alike in by_fault]
    if len(examples) < len(listed):
        tables["by_fault"] = Table(
            {**rows[run.folder], "right in": f"{sum(map(_is_right, alike))} of {plural(len(alike), 'run')}"}
            for run, alike in zip(examples, by_fault, strict=True)
        )
    harmful = [run for run in examples if _cause(run)]
    if harmful and all(control_of[run.folder] for run in harmful):
        _plot(harmful, [rows[run.folder] for run in harmful], folder / "faults.png")
    return Outcome(tables, claims, [_KEY])


def _cause(run: Run) -> Cause | None:
    """Return the cause that must be named, or None if the run is harmless."""
    return FAULTS[run["fault"]].cause if run["fault"] in FAULTS else None


def _is_right(run: Run) -> bool:
    finding = run.record.finding
    return bool(finding and finding.cause == _cause(run)) if _cause(run) else run.record.agrees


def _row(run: Run, control: Run | None) -> Row:
    finding = run.record.finding
    diverged = " (diverged)" if run.record.status == Status.DIVERGED else ""
    row = {"fault": run["fault"], "backend": run["backend"], "verdict": run.record.verdict + diverged}
    row |= {"cause": finding and finding.cause, "step": finding and finding.step}
    for name, tolerance in _TOLERANCES.items():
        row[name] = _deviation(run, control, tolerance) if control else "no control"
    return row


def _deviation(run: Run, control: Run, tolerance: float) -> Deviation:
    loss, expected = run.steps["loss"].align(control.steps["loss"], join="inner")
    beyond = ~((loss - expected).abs() <= tolerance * expected.abs())
    return Deviation(int(beyond.index[beyond][0]) if beyond.any() else None)


def _plot(runs: Sequence[Run], rows: Sequence[Row], path: Path) -> None:
    """Draw for each fault the step at which Lockstep names it, and those at which its curve shows it."""
    shown = [{"Lockstep": row["step"]} | {name: row[name].step for name in _TOLERANCES} for row in rows]
    last = max(run.record.steps for run in runs)
    steps = pd.DataFrame(shown, dtype=float)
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
