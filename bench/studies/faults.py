"""Each fault's verdict, beside what comparing loss curves would have made of it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from bench.faults.catalogue import FAULTS
from bench.records import Status
from bench.report.plots import figure_at
from bench.report.runs import Run
from bench.studies.outcome import Claim, Outcome

TOLERANCES = (0.01, 0.10)
_STYLES = (
    {"marker": "o", "color": "black"},
    {"marker": "^", "color": "0.4", "fillstyle": "none"},
    {"marker": "x", "color": "0.4"},
)


def analyse(runs: Sequence[Run], folder: Path) -> Outcome:
    controls: dict[str, Run] = {}
    for run in sorted(runs, key=lambda run: run["backend"] != "serial"):
        if run["fault"] == "none":
            controls.setdefault(run.work_but("fault", "backend"), run)
    rows, missed, false_alarms = [], [], []
    first_steps: dict[str, tuple[Run, dict[str, int | None]]] = {}  # on the first backend that has the fault
    for run in runs:
        control = controls.get(run.work_but("fault", "backend"))
        finding, cause = run.record.finding, FAULTS[run["fault"]].cause if run["fault"] in FAULTS else None
        noticed = {f"curve at {bound:.0%}": _noticed(run, control, bound) for bound in TOLERANCES}
        if cause:
            missed.append(finding is None or finding.cause != cause)
            first_steps.setdefault(
                run["fault"], (run, {"Lockstep": finding.step if finding else None} | noticed)
            )
        else:
            false_alarms.append(not run.record.agrees)
            if run is control and not false_alarms[-1]:
                continue
        rows.append(
            {
                "fault": run["fault"],
                "backend": run["backend"],
                "verdict": run.record.verdict
                + (" (diverged)" if run.record.status == Status.DIVERGED else ""),
                "cause": finding.cause if finding else "-",
                "step": finding.step if finding else "-",
                **{name: _said(step, control) for name, step in noticed.items()},
            }
        )
    claims = [
        Claim(
            f"{missed.count(False)} of {len(missed)} faults are caught with their cause",
            bool(missed) and not any(missed),
        ),
        Claim(
            f"{sum(false_alarms)} of {len(false_alarms)} correct runs raise an alarm", not any(false_alarms)
        ),
    ]
    if first_steps and all(controls.get(run.work_but("fault", "backend")) for run, _ in first_steps.values()):
        _plot(first_steps, folder / "faults.png")
    remark = "A curve notices at the first step whose loss is that far from the same run's without the fault."
    return Outcome({"faults": pd.DataFrame(rows)}, claims, [remark])


def _noticed(run: Run, control: Run | None, tolerance: float) -> int | None:
    if control is None:
        return None
    loss, right = run.steps["loss"].align(control.steps["loss"], join="inner")
    beyond = ~((loss - right).abs() <= tolerance * right.abs())
    return int(beyond.index[beyond][0]) if beyond.any() else None


def _said(step: int | None, control: Run | None) -> str:
    return "no control" if control is None else "silent" if step is None else f"at step {step}"


def _plot(first_steps: Mapping[str, tuple[Run, Mapping[str, int | None]]], path: Path) -> None:
    runs = [run for run, _ in first_steps.values()]
    last = max(run.record.steps for run in runs)
    steps, missed = pd.DataFrame([own for _, own in first_steps.values()], dtype=float), 1.15 * last
    with figure_at(path, 8, 1.3 + 0.19 * len(steps)) as figure:
        axes = figure.subplots()
        axes.axvspan(1.05 * last, 1.25 * last, color="0.93")
        for number, (name, style) in enumerate(zip(map(str, steps), _STYLES, strict=True)):
            where = steps[name].fillna(missed + 0.04 * last * (number - 1.5))
            axes.plot(
                where, steps.index, linestyle="", label=name.replace("curve at", "loss is off by"), **style
            )
        ticks = range(0, last + 1, max(1, last // 4))
        axes.set_xticks([*ticks, missed], [*map(str, ticks), "missed"])
        axes.set_yticks(steps.index, list(first_steps), fontsize="small")
        backends = ", ".join(dict.fromkeys(run["backend"] for run in runs))
        along = f"first step that shows the mistake ({backends}, {runs[0].record.world_size} ranks)"
        axes.set(xlabel=along, xlim=(-0.03 * last, 1.25 * last), ylim=(len(steps) - 0.4, -0.6))
        figure.legend(loc="outside upper center", ncols=3, frameon=False)
