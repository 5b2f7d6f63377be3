"""The plot of a check: its error at each step, against the bound."""

from pathlib import Path

import numpy as np

from bench.report.checks import Check
from bench.report.plots.figure import plain_ticks, saved_figure

_LOG_AXIS_RANGE = (1e-30, 1e30)  # it overflows long before a float does
_FLOAT32_ROUNDING = 1e-7


def errors_by_step(check: Check, path: Path) -> None:
    """Draw a check's error at each step against its bound, on a log axis."""
    steps, errors, bounds = np.array([(one.step, one.error, one.bound) for one in check.script.steps]).T
    shown = [value for value in (*errors, *bounds) if value > 0] or [_FLOAT32_ROUNDING]
    # A log axis has no zero, so zeros lie on a line of their own, below all else.
    floor, top = np.clip([min(shown), max(shown)], *_LOG_AXIS_RANGE) * [0.1, 1]
    heights, findings = errors.clip(floor, top), check.record.findings
    kinds = [
        ("error", (errors > 0) & (errors <= bounds), "o", "C0"),
        ("error past the bound", errors > bounds, "X", "C3"),
        ("error of exactly 0", errors == 0, "v", "C2"),
    ]
    with saved_figure(path, 8, 2.8) as figure:
        axes = figure.subplots()
        edges = np.add.outer(steps, [-0.5, 0.5]).ravel()  # so that a single step has a line too
        axes.plot(edges, bounds.clip(floor, top).repeat(2), color="0.3", label="bound")
        for label, chosen, marker, colour in kinds:
            if chosen.any():
                axes.plot(steps[chosen], heights[chosen], marker, color=colour, markersize=5, label=label)
        for number, finding in enumerate(findings):
            axes.axvline(
                finding.step, color=f"C{3 + number}", linestyle=":", zorder=1, label=str(finding.cause)
            )
        last = max([steps.max(), *(finding.step for finding in findings)])
        margin = 0.5 + last / 50
        axes.set(xlim=(-margin, last + margin), xlabel="step")
        axes.set(yscale="log", ylim=(floor / 2, 10 * top), ylabel="relative gradient error")
        axes.locator_params("x", integer=True, min_n_ticks=1)
        plain_ticks(axes.yaxis)
        axes.yaxis.set_major_formatter("{x:.0e}")
        figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize="small")
