"""Each fault's verdict, beside what comparing loss curves would have made of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from bench.faults.catalogue import FAULTS
from bench.records import Status
from bench.report.plots import saved_figure
from bench.report.runs import Run
from bench.report.table import Table
from bench.studies.outcome import Claim, Outcome

TOLERANCES = {"curve at 1%": 0.01, "curve at 10%": 0.10}
_KEY = "A curve notices at the first step whose loss is that far from the same run's without the fault."
_STYLES = (
    {"marker": "o", "color": "black"},
    {"marker": "^", "color": "0.4", "fillstyle": "none"},
    {"marker": "x", "color": "0.4"},
)


@dataclass(frozen=True)
class Deviation:
    """Where a loss curve first leaves that of its control."""

    step: int | None

    def __str__(self) -> str:
        return "silent" if self.step is None else f"at step {self.step}"


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    controls: dict[str, Run] = {}
    for run in sorted(runs, key=lambda run: run["backend"] != "serial"):
        if run["fault"] == "none":
            controls.setdefault(_control_key(run), run)
    rows, caught, alarms = [], [], []
    first_steps: dict[str, tuple[Run, dict[str, int | None]]] = {}  # on the first backend that has the fault
    for run in runs:
        control = controls.get(_control_key(run))
        finding, cause = run.record.finding, FAULTS[run["fault"]].cause if run["fault"] in FAULTS else None
        curves = {name: _deviation(run, control, bound) for name, bound in TOLERANCES.items() if control}
        if cause:
            caught.append(finding is not None and finding.cause == cause)
            steps = {"Lockstep": finding.step if finding else None} | {k: v.step for k, v in curves.items()}
            first_steps.setdefault(run["fault"], (run, steps))
        else:
            alarms.append(not run.record.agrees)
            if run is control and run.record.agrees:
                continue
        diverged = " (diverged)" if run.record.status == Status.DIVERGED else ""
        rows.append(
            {"fault": run["fault"], "backend": run["backend"], "verdict": run.record.verdict + diverged}
            | {"cause": finding and finding.cause, "step": finding and finding.step}
            | {name: curves.get(name, "no control") for name in TOLERANCES}
        )
    all_caught = bool(caught) and all(caught)
    claims = [
        Claim(f"{sum(caught)} of {len(caught)} faults are caught with their cause", all_caught),
        Claim(f"{sum(alarms)} of {len(alarms)} correct runs raise an alarm", not any(alarms)),
    ]
    if first_steps and all(_control_key(run) in controls for run, _ in first_steps.values()):
        _plot(first_steps, folder / "faults.png")
    return Outcome({"faults": Table(rows)}, claims, [_KEY])


def _control_key(run: Run) -> str:
    return run.key_without("fault", "backend")


def _deviation(run: Run, control: Run, tolerance: float) -> Deviation:
    loss, expected = run.steps["loss"].align(control.steps["loss"], join="inner")
    beyond = ~((loss - expected).abs() <= tolerance * expected.abs())
    return Deviation(int(beyond.index[beyond][0]) if beyond.any() else None)


def _plot(first_steps: Mapping[str, tuple[Run, Mapping[str, int | None]]], path: Path) -> None:
    runs = [run for run, _ in first_steps.values()]
    last = max(run.record.steps for run in runs)
    steps, missed = pd.DataFrame([row for _, row in first_steps.values()], dtype=float), 1.15 * last
    with saved_figure(path, 8, 1.3 + 0.19 * len(steps)) as figure:
        axes = figure.subplots()
        axes.axvspan(1.05 * last, 1.25 * last, color="0.93")
        for number, (name, style) in enumerate(zip(map(str, steps), _STYLES, strict=True)):
            where = steps[name].fillna(missed + 0.04 * last * (number - 1.5))
            label = f"loss is off by {TOLERANCES[name]:.0%}" if name in TOLERANCES else name
            axes.plot(where, steps.index, linestyle="", label=label, **style)
        ticks = range(0, last + 1, max(1, last // 4))
        axes.set_xticks([*ticks, missed], [*map(str, ticks), "missed"])
        axes.set_yticks(steps.index, list(first_steps), fontsize="small")
        backends = ", ".join(dict.fromkeys(run["backend"] for run in runs))
        xlabel = f"first step that shows the mistake ({backends}, {runs[0].ranks} ranks)"
        axes.set(xlabel=xlabel, xlim=(-0.03 * last, 1.25 * last), ylim=(len(steps) - 0.4, -0.6))
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
